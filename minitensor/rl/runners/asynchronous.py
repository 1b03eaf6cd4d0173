"""What the asynchronous runners share: a group of processes that run freely, and a leader that follows."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.config.live import changed
from minitensor.config.run import RunSettings
from minitensor.envs.changes import EnvChange
from minitensor.envs.factory import EnvFactory
from minitensor.envs.outcome import Tally
from minitensor.processes.group import ProcessGroup
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.ranks import Ranks, seed_of, share_of
from minitensor.rl.agent import Agent
from minitensor.rl.collect.collector import Collector
from minitensor.rl.runners import resharding
from minitensor.rl.runners.counters import STOP, Command, Counters, OwnCounters, Totals
from minitensor.rl.runners.runner import Layout, Runner
from minitensor.rl.shard import Shard
from minitensor.runs.metrics import ACTIVITIES, Metrics

NAP_SECONDS = 0.0003  # of a process that has nothing to do
LONG_NAP_SECONDS = 0.01  # of one that only watches, or has been set aside
LONGEST_CHANGE = 2**16  # bytes of JSON

Heartbeat = Callable[[], None]


def _message(settings: Mapping[str, float], changes: Iterable[EnvChange]) -> Array:
    message = to_bytes([dict(settings), [list(change) for change in changes]])
    if len(message) > LONGEST_CHANGE:
        raise ValueError(f"a change may take {LONGEST_CHANGE:,} bytes as JSON, got {len(message):,}")
    return np.pad(message, (0, LONGEST_CHANGE - len(message)))


class AsyncRunner(Runner):
    """The group stops only for an evaluation or a checkpoint. Timing decides its steps, so a seed does not.

    Member 0 leads: it is the process that the user called. Any group can go on from a checkpoint, with
    new episodes.
    """

    metric_names: ClassVar[tuple[str, ...]] = ("lag",)
    suits_replay: ClassVar[bool] = False  # whether an agent with a replay buffer can use it
    needs_replay: ClassVar[bool] = False  # whether only such an agent can
    replaces_members: ClassVar[bool] = False  # if not, a member that fails ends the run
    runs_over_mpi: ClassVar[bool] = True

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout, threads: int = 0) -> None:
        super().__init__(agent, factory, layout)
        self._first_collector = 0 if self.leader_collects(layout.ranks) else 1
        if layout.ranks.size > 1:
            from minitensor.processes.mpi import MpiRanks
            from minitensor.processes.mpi_group import MpiGroup

            self._group: ProcessGroup = MpiGroup(cast(MpiRanks, layout.ranks))
        else:
            self._group = ProcessGroup(self.workers + self._first_collector, self.settings.worker_timeout)
        self.is_leader = self._group.member == 0
        self._shared = Counters(self._group, self._group.size + threads)
        self._own = self._shared.row(0)  # the leader's
        self._change_table = self._group.table(1, LONGEST_CHANGE, np.uint8)
        info_width = 2 * len(self.settings.log_info)
        self._info_table = self._group.table(self._group.size, info_width, np.float64) if info_width else None
        self._collector = Collector(agent.schema)  # this process's, if it collects
        self._command = Command(active=self._group.size)
        self._totals = Totals()
        self._reported = Totals()  # as of the last row of metrics
        self._reported_seconds = 0.0
        self._forked_settings = agent.settings  # as the members' agents have them
        self._has_begun = False
        self._env_changes: list[EnvChange] = []  # so far, for a member that takes another's place
        self._changes_made = 0  # of the announcements that this process has made or received

    @classmethod
    def shard_of(cls, layout: Layout) -> Shard:
        """Each learner is on its own, and gets its steps as if from one copy."""
        return Shard(Ranks(), 1)

    # What a kind of runner defines

    @classmethod
    def leader_collects(cls, ranks: Ranks) -> bool:
        return False

    @classmethod
    @abstractmethod
    def count_workers(
        cls, asked: int | None, cores: int, factory: EnvFactory, values: Mapping[str, Any]
    ) -> int:
        """How many processes collect, on one machine. With 0, the run is synchronous."""

    @abstractmethod
    def _member(self, member: int, heartbeat: Heartbeat) -> contextlib.AbstractContextManager[Heartbeat]:
        """Opens what a member other than the leader needs, and gives a function that does all its work."""

    @abstractmethod
    def _publish(self) -> None:
        """Hand the agent's weights to the group."""

    @abstractmethod
    def _lead(self) -> bool:
        """The leader's work, for a moment. Returns whether it learnt."""

    def _fetch(self) -> None:
        """Bring the leader's agent up to date, if others learn."""

    def _retune_member(self, settings: Mapping[str, float]) -> None:
        """A member that only acts gets its settings with its weights."""

    def _allowed_until(self, stop: int) -> int:
        """The step up to which the members may collect now."""
        return stop

    def _own_metrics(self, recent: Totals) -> Metrics:
        return {"lag": recent.lag / recent.lag_samples if recent.lag_samples else None}

    # The members' side

    def _own_settings(self, member: int) -> RunSettings:
        """With this member's copies and seed."""
        first = self._first_collector
        envs = len(share_of(self.settings.envs, member - first, self._group.size - first))
        return dataclasses.replace(self.settings, envs=envs, seed=seed_of(self.settings.seed, member))

    def _actor_seed(self, member: int) -> int:
        return seed_of(self.settings.seed, member, purpose=1)

    def _turns(self, member: int, own: OwnCounters, heartbeat: Heartbeat) -> Iterator[Totals]:
        """Gives the group's totals for as long as this member may collect, and waits while it may not."""
        is_first = True
        for change in self._env_changes:
            self._collector.change_envs(change)
        own.totals["changes"] = self._changes_made
        while True:
            self._command, totals = self._shared.read()
            if self._command.allowed == STOP:
                return
            heartbeat()
            own.totals["signals"] = len(self._group.signals)
            if own.totals["changes"] < self._command.changes:
                self._receive_change()
                own.add(changes=1)

            is_active = member <= self._command.active
            if is_active and totals.collected < self._command.allowed:
                if is_first:
                    self._collector.skip_episodes(int(self._command.start + own.totals["collected"]))
                    is_first = False
                own.clock.lap("communication")
                yield totals
                self._post_info_sums(member)
                own.post()
            else:
                own.post()
                time.sleep(NAP_SECONDS if is_active else LONG_NAP_SECONDS)
                own.clock.skip()

    def _post_info_sums(self, member: int) -> None:
        if self._info_table is not None and self._collector.infos.sums.size:
            self._info_table.write(member, self._collector.infos.sums.ravel())

    def _receive_change(self) -> None:
        message = self._change_table.read(slice(1))[0]
        settings, changes = from_bytes(np.trim_zeros(message, "b"))
        self._retune_member(settings)
        for change in changes:
            self._collector.change_envs(EnvChange(*change))
        self._remember([EnvChange(*change) for change in changes])

    def _remember(self, changes: Iterable[EnvChange]) -> None:
        self._changes_made += 1
        if self.replaces_members:
            self._env_changes += changes

    # The leader's side

    def busy_workers(self) -> int:
        return self.workers

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """An MPI rank that is not the leader does all its work before this yields."""
        if self.keeps_infos:
            raise ValueError(
                "a callback's on_steps needs the infos, which an asynchronous runner's workers do not send: "
                "set workers=0, or name the keys in log_info and read them in on_row"
            )
        self.agent.own_backend.load_kernels()  # once, and not in each worker
        try:
            self._group.start(self._member, self.replaces_members)
            yield
        finally:
            self._stop_members()
            self._group.close()

    def _stop_members(self) -> None:
        if self.is_leader:
            self._order(allowed=STOP)

    def _order(self, **changes: float) -> None:
        command = self._command._replace(**changes)
        if command != self._command:
            self._command = command
            self._shared.command(command)

    def _begin(self) -> None:
        self._has_begun = True
        if retuned := changed(self._forked_settings, self.agent.settings):  # by a state that was loaded
            self._announce(_message(retuned, []), [])
        self._publish()
        self._order(start=self.step)

    def advance(self, stop: int, report_at: int) -> None:
        self.agent.steps = self.step
        if not self._has_begun:
            self._begin()
        start = int(self._command.start)
        self._order(
            allowed=max(self._allowed_until(stop) - start, 0), epsilon=self.agent.random_action_chance() or 0
        )
        self._own.clock.lap("waiting")
        agents_updates = self.agent.updates
        has_learnt = self._lead()
        self._own.post()
        earlier_updates = self._totals.updates
        _, self._totals = self._shared.read()
        self._fetch()
        self._own.clock.lap("communication" if has_learnt else "waiting")

        self.step = self.agent.steps = min(start + int(self._totals.consumed), stop)
        new_updates = int(self._totals.updates - earlier_updates)
        self.agent.updates = agents_updates + new_updates
        self._updates += new_updates
        self.signal = signal.SIGTERM if self._totals.signals else 0
        self.clock.lap("waiting")
        self.is_collecting = True
        self._group.check()
        self.is_collecting = False

    def _watch(self) -> None:
        """For a leader that has no work of its own. Its time does not count as the group's."""
        time.sleep(LONG_NAP_SECONDS)
        self._own.clock.skip()

    def pause(self, must: bool, eval_every: int) -> bool:
        self._collector.pause(must=True)
        return True

    def resume_clock(self) -> None:
        super().resume_clock()
        self._own.clock.skip()

    def change(self, settings: Mapping[str, float], envs: Iterable[EnvChange]) -> None:
        changes = list(envs)
        message = _message(settings, changes)
        self.agent.retune(**settings)
        for change in changes:
            if not self._collector.shares_env:
                change.apply([self.factory.env])
            self._collector.change_envs(change)
        self._announce(message, changes)

    def _announce(self, message: Array, changes: Iterable[EnvChange]) -> None:
        """It returns when every member has applied the change."""
        self._change_table.write(0, message)
        self._remember(changes)
        self._order(changes=self._command.changes + 1)
        while self._shared.read()[1].changes < self._command.changes * (self._group.size - 1):
            self._group.check()
            self._group.sleep(NAP_SECONDS)

    def info_sums(self) -> Array:
        if self._info_table is None:
            return np.zeros((2, 0))
        self._post_info_sums(0)
        sums: Array = self._info_table.read(slice(None)).sum(axis=0)
        return sums.reshape(2, -1)

    def _collected_episodes(self) -> int:
        return int(self._totals.ended)

    def recent(self) -> tuple[Tally, Metrics, dict[str, float]]:
        recent = Totals._make(now - then for now, then in zip(self._totals, self._reported, strict=True))
        self._reported = self._totals

        # The time since the last row is divided among the activities as the whole group's was.
        elapsed = self.clock.seconds["all"] - self._reported_seconds
        self._reported_seconds = self.clock.seconds["all"]
        spent = {name: getattr(recent, name) for name in ACTIVITIES}
        if total := sum(spent.values()):
            self.clock.take_from("waiting", {name: elapsed * part / total for name, part in spent.items()})

        tally = Tally._make(getattr(recent, name) for name in Tally._fields)
        return tally, self._losses | self._own_metrics(recent), self.clock.seconds

    def finish(self) -> None:
        """Every rank ends with the leader's agent."""
        self._stop_members()
        ranks = self.layout.ranks
        if ranks.size > 1:
            self.agent.load_state_dict(ranks.scatter([self.agent.state_dict()] * ranks.size))
            self.step = ranks.broadcast(self.step)
        self._group.free_tables()
        super().finish()

    def checkpoint(self) -> state.StateDict:
        return self._counters(ranks=0, envs=0) | self.agent.checkpoint_arrays()

    def restore(self, arrays: state.StateDict) -> None:
        self._check_is_new("with an asynchronous runner, a state")
        self._adopt(resharding.dealt_parts(arrays, self.agent)[0])
        self._restore_counters(arrays)
        self.first_step = self.step
        self._reported_seconds = self.clock.seconds["all"]
