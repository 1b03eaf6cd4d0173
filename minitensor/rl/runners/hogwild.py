"""A3C's runner: every worker collects a rollout, learns from it, and adds the change to shared weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from minitensor.backends import selection
from minitensor.envs.factory import EnvFactory
from minitensor.processes.ranks import Ranks
from minitensor.rl.agent import Agent
from minitensor.rl.collect.choose import collecting
from minitensor.rl.overrides import actor_of, hand_over, needs_infos
from minitensor.rl.runners.asynchronous import AsyncRunner, Heartbeat
from minitensor.rl.runners.counters import OwnCounters, Totals
from minitensor.rl.runners.runner import Layout
from minitensor.rl.runners.shared_model import Replica, shared_table


class HogwildRunner(AsyncRunner):
    """The first worker alone moves the normalisers, and reports the losses."""

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout) -> None:
        super().__init__(agent, factory, layout)
        self._weights_table = shared_table(self._group, agent)
        self._losses_table = self._group.table(1, len(agent.metric_names), np.float64)
        self._replica = Replica(self._weights_table, agent, keeps_statistics=False)
        self._updates_seen: float | None = None  # the group's, as this worker's last rollout began

    @classmethod
    def leader_collects(cls, ranks: Ranks) -> bool:
        """Usually it only watches, so that it notices any worker that hangs. A fork cannot use a GPU."""
        return ranks.size > 1 or not selection.current().is_host

    @classmethod
    def count_workers(
        cls, asked: int | None, cores: int, factory: EnvFactory, values: Mapping[str, Any]
    ) -> int:
        if selection.current().is_host:
            return cores if asked is None else asked
        if asked is not None and asked > 1:
            raise ValueError(
                f"each of these {asked} workers learns, and a forked process cannot use a GPU: use the cpu "
                "backend, mpiexec, or ga3c"
            )
        return 1

    # A worker's side

    @contextlib.contextmanager
    def _working(self, member: int, heartbeat: Heartbeat) -> Iterator[None]:
        agent = self.agent
        self._is_first = member == self._first_collector
        self._replica = Replica(self._weights_table, agent, keeps_statistics=self._is_first)
        self._actor = actor_of(agent)
        self._actor.reseed(self._actor_seed(member))
        with collecting(
            self._actor,
            agent.schema,
            self.factory,
            self._own_settings(member),
            agent.steps_between_updates,
            keeps_infos=needs_infos(agent),
            heartbeat=heartbeat,
        ) as self._collector:
            yield

    def _retune_member(self, settings: Mapping[str, float]) -> None:
        self.agent.retune(**settings)

    def _collect_and_learn(self, own: OwnCounters, totals: Totals) -> None:
        agent = self.agent
        if self._updates_seen is None:
            self._replica.pull()
        else:  # the others' updates, which this worker's last one did not know of
            own.add(lag=totals.updates - self._updates_seen - 1, lag_samples=1)
        self._updates_seen = totals.updates

        left = agent.steps_between_updates
        while left:
            steps = self._collector.take(left)
            hand_over(agent, steps)
            left -= len(steps)
        own.add_collected(self._collector, agent.steps_between_updates)

        agent.steps = int(self._command.start + totals.consumed)  # for the learning rates
        losses = agent.update()
        own.add(consumed=agent.steps_between_updates, updates=1)
        own.clock.lap("learning")

        if self._is_first and losses:
            self._losses_table.write(0, np.array([losses[name] for name in agent.metric_names]))
        self._replica.push()
        self._replica.pull()
        own.clock.lap("communication")

    @contextlib.contextmanager
    def _member(self, member: int, heartbeat: Heartbeat) -> Iterator[Heartbeat]:
        def work() -> None:
            own = self._shared.row(member)
            for totals in self._turns(member, own, heartbeat):
                self._collect_and_learn(own, totals)

        with self._working(member, heartbeat):
            yield work

    # The leader's side

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), contextlib.ExitStack() as stack:
            if self.is_leader and self._first_collector == 0:
                stack.enter_context(self._working(0, self._group.make_progress))
            yield

    def _publish(self) -> None:
        self._collector.skip_episodes(self.step)
        self._replica.publish()
        self._order(active=self._first_collector)

    def _lead(self) -> bool:
        if self._first_collector:
            self._watch()
            return False
        may_collect = self._totals.collected < self._command.allowed
        if may_collect:
            self._collect_and_learn(self._own, self._totals)
        return may_collect

    def _fetch(self) -> None:
        if not self._totals.updates:
            return
        self._order(active=self._group.size)  # only now do the others find statistics to normalise by
        if self._first_collector:
            self._replica.pull()
        losses = self._losses_table.read(slice(1))[0].tolist()
        self._losses.update(zip(self.agent.metric_names, losses, strict=True))
