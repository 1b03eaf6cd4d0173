"""GA3C's runner: simulator processes with no model, and predictor and trainer threads in the leader."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from minitensor.backends import selection
from minitensor.config.settings import Settings, setting
from minitensor.envs.factory import EnvFactory
from minitensor.rl.agent import Agent
from minitensor.rl.collect.choose import collecting
from minitensor.rl.overrides import actor_of
from minitensor.rl.runners.asynchronous import LONG_NAP_SECONDS, NAP_SECONDS, AsyncRunner, Heartbeat
from minitensor.rl.runners.counters import STOP, OwnCounters, Totals
from minitensor.rl.runners.predictions import Predictions
from minitensor.rl.runners.runner import Layout
from minitensor.rl.runners.shared_model import Replica, shared_table
from minitensor.rl.runners.trajectories import (
    Consumer,
    QueueSettings,
    Trajectory,
    TrajectoryQueue,
    end_to_end,
    play,
)
from minitensor.rl.runners.tuner import Tuner
from minitensor.runs.metrics import Metrics

_SIMULATORS_A_CORE = 4  # they spend much of their time waiting for an action
_MOST_SIMULATORS = 32  # unless more are asked for; the predictors share one interpreter
_MOST_THREADS = 4  # of each kind that the tuner may start, unless more are asked for


@dataclass(frozen=True)
class TunerSettings(Settings):
    predictors: int = setting(1, "threads that choose the simulators' actions, at first", 1)
    trainers: int = setting(1, "threads that learn, at first", 1)
    tune_every: float = setting(0.5, "seconds between the tuner's changes; 0 turns it off", "[0, inf)")


class BatchedRunner(AsyncRunner):
    """A simulator that finds the training queue full waits. Trainers share weights as A3C's workers do."""

    setting_groups = (QueueSettings, TunerSettings)
    metric_names = ("lag", "simulators", "predictors", "trainers")
    runs_over_mpi = False

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout) -> None:
        tuning = TunerSettings.among(layout.values)
        self._tune_every = tuning.tune_every
        threads = {"predictors": tuning.predictors, "trainers": tuning.trainers}
        self._most_threads = dict(threads)
        if self._tune_every:
            self._most_threads = {kind: max(count, _MOST_THREADS) for kind, count in threads.items()}
        super().__init__(agent, factory, layout, threads=sum(self._most_threads.values()))

        first_simulators = math.ceil(self.workers / 2) if self._tune_every else self.workers
        most = {"simulators": self.workers, **self._most_threads}
        self._tuner = Tuner({"simulators": first_simulators, **threads}, most)
        self._period_began = (0.0, 0.0)  # the seconds, and the consumed steps

        queue = QueueSettings.among(layout.values)
        self._unroll = queue.unroll
        self._most_copies = math.ceil(self.settings.envs / self.workers)
        self._queue = TrajectoryQueue(
            self._group, agent.schema, queue.queue_size, queue.unroll * self._most_copies
        )

        agent.is_lagged = True
        self._weights_table = shared_table(self._group, agent)
        self._replica = Replica(self._weights_table, agent, keeps_statistics=False)
        self._blank_agent = copy.deepcopy(agent)  # it never records, so it can be copied at any time
        self._threads: dict[str, list[threading.Thread]] = {kind: [] for kind in threads}
        self._failures: list[BaseException] = []
        self._pushes = 0  # by any trainer; it tells the predictors that there are new weights

    @classmethod
    def count_workers(
        cls, asked: int | None, cores: int, factory: EnvFactory, values: Mapping[str, Any]
    ) -> int:
        return min(_SIMULATORS_A_CORE * cores, _MOST_SIMULATORS) if asked is None else asked

    # A simulator's side

    @contextlib.contextmanager
    def _member(self, member: int, heartbeat: Heartbeat) -> Iterator[Heartbeat]:
        settings = self._own_settings(member)
        self._predictions.become_simulator()

        def work() -> None:
            own = self._shared.row(member)
            for totals in self._turns(member, own, heartbeat):
                steps = end_to_end(play(self._collector, settings.envs * self._unroll))
                own.add_collected(self._collector, len(steps))
                # Its "inference" was a wait for a predictor.
                own.clock.take_from("inference", {"communication": own.clock.seconds["inference"]})
                trajectory = Trajectory(steps, int(totals.updates))
                while not self._queue.offer(member, trajectory) and self._shared.read()[0].allowed != STOP:
                    heartbeat()
                    time.sleep(NAP_SECONDS)
                    own.clock.lap("waiting")

        ask = functools.partial(self._predictions.ask, member)
        round_steps = self._unroll * settings.envs
        opened = collecting(ask, self.agent.schema, self.factory, settings, round_steps, heartbeat=heartbeat)
        with selection.using(selection.named("cpu")), opened as self._collector:
            yield work

    # The threads' side

    def _is_wanted(self, kind: str, number: int, own: OwnCounters) -> bool:
        """It waits while the tuner has no use for this thread. The first predictor serves to the end."""
        while number >= self._tuner.counts[kind] and self._command.allowed != STOP:
            time.sleep(LONG_NAP_SECONDS)
            own.clock.skip()
        return self._command.allowed != STOP or (kind == "predictors" and number == 0)

    def _pull(self, agent: Agent, replica: Replica) -> None:
        replica.pull()
        if agent.settings is not self.agent.settings:
            agent.settings = self.agent.settings

    def _predict(self, number: int, agent: Agent, replica: Replica, own: OwnCounters) -> None:
        actor = actor_of(agent)
        pushes = -1
        while self._is_wanted("predictors", number, own):
            members = self._predictions.waiting()
            if not len(members):
                return
            own.clock.lap("waiting")
            if pushes != self._pushes:
                pushes = self._pushes
                self._pull(agent, replica)
                own.post()
                own.clock.lap("communication")
            self._predictions.answer(members, actor)
            own.clock.lap("inference")
            self._predictions.wake(members)
            own.clock.lap("communication")

    def _train(self, number: int, agent: Agent, replica: Replica, own: OwnCounters) -> None:
        """A trainer that is set aside first uses up its trajectory, or the run would wait for those steps."""
        consumer = Consumer(self._queue, agent, own)
        while consumer.unfinished or self._is_wanted("trainers", number, own):
            if consumer.fill():
                self._pull(agent, replica)
                own.clock.lap("communication")
                agent.steps = self.step
                self._losses.update(consumer.learn(self.step, self._updates, self._shared.read()[1].updates))
                replica.push()
                self._pushes += 1
                own.post()
            else:
                own.post()
                time.sleep(3 * NAP_SECONDS)
                own.clock.lap("waiting")

    # The leader's side

    def _start_thread(self, kind: str) -> None:
        number = len(self._threads[kind])
        is_trainer = kind == "trainers"
        row = self._group.size + number + (self._most_threads["predictors"] if is_trainer else 0)
        agent = copy.deepcopy(self._blank_agent)
        agent.behavior.reseed(self._actor_seed(row))
        replica = Replica(self._weights_table, agent, keeps_statistics=is_trainer and number == 0)
        job = self._train if is_trainer else self._predict

        def work() -> None:
            try:
                with selection.using(agent.own_backend):
                    job(number, agent, replica, self._shared.row(row))
            except BaseException as failure:
                self._failures.append(failure)

        thread = threading.Thread(target=work, name=f"{kind}-{number}", daemon=True)
        self._threads[kind].append(thread)
        thread.start()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._predictions = Predictions(self._group.size, self._most_copies, self.agent.schema)
        try:
            with super().running():
                yield
        finally:
            self._predictions.shut()
            for threads in self._threads.values():
                for thread in threads:
                    thread.join()
            self._predictions.close()

    def _publish(self) -> None:
        self._replica.publish()
        self._period_began = (self.clock.seconds["all"], 0.0)

    def _lead(self) -> bool:
        self._tune()
        for kind, threads in self._threads.items():
            while len(threads) < self._tuner.counts[kind]:
                self._start_thread(kind)
        self._order(active=self._tuner.counts["simulators"])
        self._watch()
        if self._failures:
            raise self._failures[0]
        return False

    def _tune(self) -> None:
        began, consumed_before = self._period_began
        now = self.clock.seconds["all"]
        if self._tune_every and now - began >= self._tune_every:
            self._tuner.end_period((self._totals.consumed - consumed_before) / (now - began))
            self._period_began = (now, self._totals.consumed)

    def _fetch(self) -> None:
        self._replica.pull()

    def _own_metrics(self, recent: Totals) -> Metrics:
        return super()._own_metrics(recent) | dict(self._tuner.counts)
