"""What the members of a group have done, and what the leader allows. Each row has one writer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minitensor.processes.group import ProcessGroup, Table
from minitensor.rl.collect.collector import Collector
from minitensor.rl.runners.runner import Stopwatch
from minitensor.runs.metrics import ACTIVITIES


class Totals(NamedTuple):
    collected: float = 0  # steps, less those dropped
    consumed: float = 0  # steps that a learner has taken
    dropped: float = 0
    updates: float = 0
    lag: float = 0  # in updates, summed over `lag_samples`
    lag_samples: float = 0
    ended: float = 0  # episodes, with those cut short
    signals: float = 0
    changes: float = 0  # that members have applied
    # The fields of a Tally.
    episodes: float = 0
    returns: float = 0
    successes: float = 0
    judged: float = 0
    # Seconds of each activity.
    simulation: float = 0
    inference: float = 0
    learning: float = 0
    communication: float = 0
    waiting: float = 0


class Command(NamedTuple):
    start: float = 0  # the run's step when the group began
    epsilon: float = 0  # the actors' chance of a random action
    changes: float = 0  # how many the leader has announced
    active: float = 0  # the last member that may collect
    allowed: float = 0  # steps that the group may collect since `start`, or STOP


STOP = -1


class Counters:
    """A shared table: a row of totals for each member or thread, and the leader's command in the last."""

    def __init__(self, group: ProcessGroup, rows: int) -> None:
        self._table = group.table(rows + 1, len(Totals._fields), np.float64)
        self._command_row = rows

    def command(self, command: Command) -> None:
        """`allowed` is written last, so whoever sees a new allowance sees the rest that goes with it."""
        values = np.array(command, np.float64)
        self._table.write(self._command_row, values[:-1])
        self._table.write(self._command_row, values)

    def read(self) -> tuple[Command, Totals]:
        rows = self._table.read(slice(None))
        command = Command._make(rows[-1, : len(Command._fields)].tolist())
        return command, Totals._make(rows[:-1].sum(axis=0).tolist())

    def row(self, number: int) -> OwnCounters:
        return OwnCounters(self._table, number)


class OwnCounters:
    """One member's totals, or one thread's. The others see them after `post`."""

    def __init__(self, table: Table, row: int) -> None:
        self._table = table
        self._row = row
        # It goes on from what is there, since a member may take the place of one that failed.
        self.totals = Totals._make(table.read(slice(row, row + 1))[0].tolist())._asdict()
        self.clock = Stopwatch()
        self.clock.seconds.update((name, self.totals[name]) for name in ACTIVITIES)
        self._earlier_episodes = self.totals["ended"]

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.totals[name] += amount

    def add_collected(self, collector: Collector, steps: int) -> None:
        self.add(collected=steps, **collector.recent()._asdict())
        self.totals["ended"] = self._earlier_episodes + collector.episodes()
        self.clock.lap("simulation")
        self.clock.take_from("simulation", collector.seconds)

    def post(self) -> None:
        self.totals.update((name, self.clock.seconds[name]) for name in ACTIVITIES)
        self._table.write(self._row, np.array([*self.totals.values()], np.float64))
