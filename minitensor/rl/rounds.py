"""Collecting a round of steps with the agent's policy: in this process, or in workers while it learns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.envs.collector import NO_STEP, Collector, Place
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import training_seed
from minitensor.envs.origin import construction_seeds
from minitensor.envs.steps import Columns, Steps
from minitensor.processes.workers import Workers, shared_array
from minitensor.rl.agents.agent import Agent

OpenCopies = Callable[[int, Sequence[int]], AbstractContextManager[Copies]]  # from how many, and their seeds
_LONGEST_SECONDS = 0.1  # so that Ctrl-C is heard soon, however slow the environment


class Round(NamedTuple):
    steps: Steps
    simulation_seconds: float  # with workers, the average one's
    inference_seconds: float


class Rounds(Protocol):
    in_background: bool
    can_go_back: bool  # to an earlier place, by playing episodes again
    most_ticks: int

    def start(self, places: Sequence[Place] | None, ticks: int) -> None:
        """Begin `ticks` steps of each copy, with the agent's present weights; first go to any `places`."""

    def finish(self) -> Round: ...


class Chooser(Protocol):
    """As much of an agent as collecting needs."""

    _columns: Columns

    def _explore(self, states: Array) -> Array: ...

    def _needs_infos(self) -> bool: ...


class LocalRounds:
    """If it `may_end_early`, a round ends after a moment or before an error, which the next one raises."""

    in_background = False

    def __init__(
        self,
        agent: Chooser,
        copies: Copies,
        share: range,
        most_ticks: int,
        seed: int,
        may_end_early: bool = False,
        on_tick: Callable[[], object] = int,
    ) -> None:
        self._agent, self._copies, self._share, self.most_ticks = agent, copies, share, most_ticks
        self._seed_of, self._on_tick = functools.partial(training_seed, seed), on_tick
        self.can_go_back, self._may_end_early = copies.seeds_each_episode, may_end_early
        self._keeps_infos = agent._needs_infos()
        self._failure: Exception | None = None

    def start(self, places: Sequence[Place] | None, ticks: int) -> None:
        if self._failure:
            raise self._failure
        began, columns = time.perf_counter(), self._agent._columns
        infos: list[Mapping[str, Any]] = []
        if places is not None:
            self._collector = Collector(
                self._copies, self._share, places, columns, self._seed_of, self._on_tick
            )
        self._collector.inference_seconds = 0
        block, done = np.empty((ticks, len(self._share), columns.width), np.float32), 0
        deadline = began + _LONGEST_SECONDS if self._may_end_early else math.inf
        try:
            while done < ticks and not (done and time.perf_counter() > deadline):
                infos += self._collector.tick(self._agent._explore, block[done])
                done += 1
        except Exception as failure:
            if not (done and self._may_end_early):
                raise
            self._failure = failure
        rows, inference = block[:done].reshape(-1, columns.width), self._collector.inference_seconds
        rows = rows if len(infos) == len(rows) else rows[rows[:, columns.copy] != NO_STEP]
        steps = Steps(rows, infos if self._keeps_infos else None)
        self._round = Round(steps, time.perf_counter() - began - inference, inference)

    def finish(self) -> Round:
        return self._round


class WorkerRounds:
    """Each worker acts for its share of the copies. Weights and steps pass through shared memory.

    The steps are the same as `LocalRounds` would give, whatever the number of workers.
    """

    in_background = can_go_back = True

    def __init__(
        self,
        agent: Agent,
        open_copies: OpenCopies,
        *,
        envs: int,
        workers: int,
        most_ticks: int,
        seed: int,
        timeout: float,
    ) -> None:
        self._agent, self._open_copies, self.most_ticks, self._seed = agent, open_copies, most_ticks, seed
        self._twin = agent._acting_twin()
        edges = [envs * number // workers for number in range(workers + 1)]
        self._shares = list(map(range, edges, edges[1:]))
        self._block = shared_array((most_ticks, envs, agent._columns.width), np.float32)
        self._weights = [shared_array(tensor.shape, tensor.dtype) for tensor in agent._acting_weights()]
        self._updates_sent = -1
        self._workers = Workers(workers, self._service, timeout)

    def start(self, places: Sequence[Place] | None, ticks: int) -> None:
        agent, self._ticks = self._agent, ticks
        if changed := self._updates_sent != agent.updates:
            for shared, tensor in zip(self._weights, agent._acting_weights(), strict=True):
                shared[...] = tensor.numpy()
        self._updates_sent = agent.updates
        plain = None if places is None else [dataclasses.astuple(place) for place in places]
        counters = {name: getattr(agent, name) for name in agent._COUNTERS}
        self._workers.ask([plain, ticks, changed, counters, agent._acting_stream.numpy()])

    @contextlib.contextmanager
    def _service(self, number: int, beat: Callable[[], None]) -> Iterator[Callable[[Any], Any]]:
        """The worker's side."""
        twin, share = self._twin, self._shares[number]
        selection.named("cpu").configure(threads=1)
        # Or an environment that draws from NumPy's global stream would draw alike in every worker.
        np.random.seed(training_seed(self._seed, share.start))  # noqa: NPY002

        def answer(request: Any) -> Any:
            places, ticks, changed, counters, twin._acting_stream[...] = request
            vars(twin).update(counters)
            for shared, tensor in zip(self._weights, twin._acting_weights(), strict=True) if changed else ():
                tensor[...] = shared
            rounds.start(places and [Place(*fields) for fields in places], ticks)
            steps, *seconds = rounds.finish()
            self._block[:ticks, share.start : share.stop] = steps.rows.reshape(ticks, len(share), -1)
            return steps.infos, seconds, twin._acting_stream.numpy()

        seeds = construction_seeds(self._seed, self._shares[-1].stop)[share.start : share.stop]
        with selection.using(twin._backend), self._open_copies(len(share), seeds) as copies:
            rounds = LocalRounds(twin, copies, share, self.most_ticks, self._seed, on_tick=beat)
            yield answer

    def finish(self) -> Round:
        infos, seconds, streams = zip(*self._workers.answers(), strict=True)
        self._agent._acting_stream[...] = streams[0]  # they all draw alike
        in_order: list[dict[str, Any]] = []
        for tick, (share, own) in itertools.product(
            range(self._ticks if infos[0] else 0), zip(self._shares, infos, strict=True)
        ):
            in_order += own[tick * len(share) : (tick + 1) * len(share)]
        rows = self._block[: self._ticks].reshape(-1, self._block.shape[2]).copy()
        return Round(Steps(rows, in_order or None), *np.mean(seconds, axis=0).tolist())

    def close(self) -> None:
        self._workers.close()
