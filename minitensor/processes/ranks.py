"""The processes that a launcher started together, and the messages between them. Usually there is one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.state import StateDict


def share_of(total: int, member: int, members: int) -> range:
    """One member's part of range(total). The parts differ in length by one at most."""
    return range(total * member // members, total * (member + 1) // members)


def seed_of(seed: int, member: int, purpose: int = 0) -> int:
    """One member's seed. It is hashed, so that runs with neighbouring seeds share no stream."""
    if not (member or purpose):
        return seed
    return int(np.random.SeedSequence(seed, spawn_key=(member, purpose)).generate_state(1, np.uint64)[0])


class Ranks:
    """A process on its own; `MpiRanks` is many. Every rank must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.neighbours = 1  # the ranks that run on this one's cores, itself included
        self.seconds = 0.0  # spent on messages since the caller last set it to 0

    def add_up(self, array: Array) -> None:
        """Sum over the ranks, in place. Every rank gets the same bits."""

    def take_largest(self, array: Array) -> None:
        """The maximum over the ranks, in place."""

    def scatter(self, parts: Sequence[StateDict]) -> StateDict:
        """Rank 0 gives a part for each rank, and each gets its own."""
        return parts[0]

    def gather(self, own: StateDict) -> list[StateDict]:
        """Rank 0 gets every rank's arrays, and the others get nothing."""
        return [own]

    def finish(self) -> None:
        """After this no rank waits for another, so one may raise without ending the rest."""

    def broadcast(self, value: Any) -> Any:
        """Every rank gets rank 0's value, which is plain data."""
        if self.size == 1:
            return value
        return from_bytes(self.scatter([{"value": to_bytes(value)}] * self.size)["value"])

    def total(self, values: Sequence[float | None]) -> list[float]:
        array = np.array(values, np.float64)  # None becomes NaN
        self.add_up(array)
        totals: list[float] = array.tolist()
        return totals

    def largest_of_each(self, *values: int) -> Sequence[int]:
        if self.size == 1:
            return values
        array = np.array(values, np.int64)
        self.take_largest(array)
        largest: list[int] = array.tolist()
        return largest

    def largest(self, value: int) -> int:
        return self.largest_of_each(value)[0]

    def barrier(self) -> None:
        self.largest(0)
