"""Runner: what moves a run forward. It decides which processes collect, which learn, and which wait."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.config.run import RunSettings
from minitensor.config.settings import Settings
from minitensor.envs.changes import EnvChange
from minitensor.envs.factory import EnvFactory
from minitensor.envs.outcome import Tally
from minitensor.processes.ranks import Ranks
from minitensor.rl.agent import Agent
from minitensor.rl.replay.dealing import unpack
from minitensor.rl.runners import resharding
from minitensor.rl.shard import Shard
from minitensor.runs.metrics import ACTIVITIES, Metrics


class Stopwatch:
    """Seconds for each activity, and "all" of them."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("all", *ACTIVITIES), 0.0)
        self.skip()

    def skip(self) -> None:
        """Leave out the time since the last lap."""
        self._began = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Count the time since the last lap towards the activity."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._began
        self.seconds["all"] += now - self._began
        self._began = now

    def take_from(self, activity: str | None, spent: dict[str, float]) -> None:
        """Empty `spent` into the totals. It was part of `activity`, or with None, in the background."""
        for name, seconds in spent.items():
            self.seconds[name] += seconds
            spent[name] = 0
            if activity:
                self.seconds[activity] -= seconds


class Layout(NamedTuple):
    """A run's processes, settled before its agent is built."""

    ranks: Ranks  # all that the launcher started
    workers: int | None  # None leaves their number to the runner
    cores: int  # that this rank may use
    values: dict[str, Any]  # the settings, with at least one environment for each process that collects
    metric_names: tuple[str, ...]  # that the runner adds to the agent's


class Runner(ABC):
    """Between calls of `advance`, `checkpoint` gives all that `restore` needs to go on."""

    setting_groups: ClassVar[tuple[type[Settings], ...]] = ()
    metric_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout) -> None:
        self.agent = agent
        self.factory = factory
        self.layout = layout
        self.settings = RunSettings.among(layout.values)
        self.ranks = agent.shard.ranks  # those that call this runner's methods together
        self.workers = layout.workers or 0
        self.step = 0
        self.first_step = 0  # at which the present episodes' seeds and the rounds of updates began
        self.step_in_progress = 0  # which an error belongs to
        self.is_between_steps = True  # so nothing is half stored or half learnt; false during `advance`
        self.is_collecting = False  # whether it is waiting for steps, with nothing half stored or learnt
        self.waits_for_episode_end = False  # before an evaluation
        self.signal = 0  # that another process has had, and which asks the run to stop
        self.keeps_infos = False  # for `take_infos`. Set it before `running`
        self.clock = Stopwatch()
        self._updates = 0  # of this run; an agent that was loaded from another has had more
        self._earlier_episodes = 0  # that ended before the present collectors began
        self._losses: Metrics = dict.fromkeys((*agent.metric_names, *layout.metric_names))

    @classmethod
    def shard_of(cls, layout: Layout) -> Shard:
        """The part of the run that this process's agent is built for."""
        return Shard(layout.ranks, layout.values["envs"])

    @abstractmethod
    def running(self) -> AbstractContextManager[object]:
        """In the block, its environments and processes exist."""

    @abstractmethod
    def busy_workers(self) -> int:
        """How many workers need a core while the learner is using its own."""

    @abstractmethod
    def advance(self, stop: int, report_at: int) -> None:
        """Collect and learn for a short while, no further than `stop`.

        If it can, it also returns at `report_at`, so that a row of metrics falls on that very step.
        """

    @abstractmethod
    def pause(self, must: bool, eval_every: int) -> bool:
        """Make way for an evaluation, if this is a time for one or it `must`. Returns whether it did."""

    @abstractmethod
    def change(self, settings: Mapping[str, float], envs: Iterable[EnvChange]) -> None:
        """Retune the agent and change the environments, in every process that this one leads."""

    @abstractmethod
    def recent(self) -> tuple[Tally, Metrics, dict[str, float]]:
        """The episodes since the last call, the latest losses, and the seconds of each activity."""

    @abstractmethod
    def info_sums(self) -> Array:
        """The `InfoTally.sums` of all the collectors together."""

    def take_infos(self) -> list[Mapping[str, Any]]:
        """Those of this process's steps since the last call, if it `keeps_infos`."""
        return []

    @abstractmethod
    def _collected_episodes(self) -> int:
        """How many the present collectors have counted."""

    def episodes(self) -> int:
        return self._earlier_episodes + self._collected_episodes()

    def resume_clock(self) -> None:
        """The time since the last step was not training."""
        self.clock.skip()
        self.ranks.seconds = 0

    def finish(self) -> None:
        """After the last checkpoint. From then on no rank waits for another."""
        self.layout.ranks.finish()

    # Saving

    @abstractmethod
    def checkpoint(self) -> state.StateDict:
        """Only rank 0 gets it."""

    @abstractmethod
    def restore(self, arrays: state.StateDict) -> None:
        """Only rank 0's arrays count."""

    def _counters(self, ranks: int, envs: int) -> state.StateDict:
        """A runner with the same `ranks` and `envs` can take up the episodes in progress."""
        counters = {
            "step": self.step,
            "origin": self.first_step,
            "updates": self._updates,
            "episodes": self.episodes(),
            "layout": [ranks, envs],
            "losses": np.array(list(self._losses.values()), np.float64),  # None becomes NaN
            "seconds": list(self.clock.seconds.values()),
        }
        return {f"loop.{name}": np.array(value) for name, value in counters.items()}

    def _restore_counters(self, arrays: state.StateDict) -> None:
        counters = state.under("loop", arrays)
        self.step = int(counters["step"])
        self._updates = int(counters["updates"])
        self._earlier_episodes = int(counters["episodes"]) - self._collected_episodes()
        self._losses = named_or_none(self._losses, counters["losses"].tolist())
        self.clock.seconds = dict(zip(self.clock.seconds, counters["seconds"].tolist(), strict=True))

    def _check_is_new(self, what: str) -> None:
        """Steps that are dealt out anew cannot take the place of those already stored."""
        if self.step:
            raise ValueError(f"{what} can be loaded only into a run that is still at step 0")

    def _adopt(self, arrays: state.StateDict) -> None:
        """Take the agent's state and any steps that were dealt out, but keep its own random streams."""
        own = state.prefixed("agent", self.agent.state_dict())
        streams = {name: own[name] for name in resharding.STREAMS}
        self.agent.load_state_dict(state.under("agent", arrays | streams))
        if (steps := resharding.dealt_steps(arrays, self.agent.schema)) is not None:
            for part in unpack(steps, state.under("dealt", arrays)):
                self.agent.inherit(part)


def named_or_none(names: Iterable[str], values: list[float]) -> Metrics:
    return {name: None if math.isnan(value) else value for name, value in zip(names, values, strict=True)}
