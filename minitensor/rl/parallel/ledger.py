"""What a crew has done, and what its leader allows it to do. Each row has one writer, so sums are exact."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minitensor.rl.feed import Feed
from minitensor.rl.loop import Stopwatch
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.recorded_feed import RecordedFeed
from minitensor.runs.metrics import ACTIVITIES


class Sums(NamedTuple):
    collected: float = 0  # steps, less those dropped
    settled: float = 0  # those that have been handed to a learner
    dropped: float = 0
    updates: float = 0
    lag: float = 0  # in updates, summed over `lagged` samples
    lagged: float = 0
    ended: float = 0  # episodes, with those cut short
    signals: float = 0
    episodes: float = 0  # a Tally
    returns: float = 0
    successes: float = 0
    judged: float = 0
    simulation: float = 0  # seconds of each activity
    inference: float = 0
    learning: float = 0
    communication: float = 0
    waiting: float = 0


class Orders(NamedTuple):
    start: int = 0  # the run's step when the crew began
    allowed: int = 0  # steps that the crew may collect since then, or OVER
    active: int = 0  # the last member that may collect


OVER = -1


class Ledger:
    def __init__(self, crew: Crew, accounts: int) -> None:
        self._table, self._last = crew.table(accounts + 1, len(Sums._fields), np.float64), accounts

    def order(self, orders: Orders) -> None:
        """Whoever sees a new allowance has the start that goes with it."""
        self._table.write(self._last, np.array(orders[:1], np.float64))
        self._table.write(self._last, np.array(orders, np.float64))

    def read(self) -> tuple[Orders, Sums]:
        rows = self._table.read(slice(None))
        orders = Orders._make(map(int, rows[-1, : len(Orders._fields)].tolist()))
        return orders, Sums._make(rows[:-1].sum(axis=0).tolist())


class Account:
    """One member's row, or one thread's."""

    def __init__(self, ledger: Ledger, row: int) -> None:
        self._table, self._row = ledger._table, row
        self.counts, self.clock = Sums()._asdict(), Stopwatch()

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.counts[name] += amount

    def add_collected(self, feed: Feed | RecordedFeed, steps: int) -> None:
        self.add(collected=steps, **feed.recent()._asdict())
        self.counts["ended"] = feed.episodes
        self.clock.lap("simulation")
        self.clock.take_from("simulation", feed.seconds)

    def post(self) -> None:
        self.counts.update((name, self.clock.seconds[name]) for name in ACTIVITIES)
        self._table.write(self._row, np.array([*self.counts.values()], np.float64))
