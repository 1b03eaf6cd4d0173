"""A bounded queue of short runs of steps, from many actors to whoever learns."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.rl.parallel.crew import Crew


class Piece(NamedTuple):
    rows: Array  # (steps, width)
    updates: int  # that the policy which took them had had


class PieceQueue:
    """Each actor has a ring of `depth` slots. It counts what it puts in, and the learner what it takes."""

    def __init__(self, crew: Crew, depth: int, most_rows: int, width: int) -> None:
        self._depth, self._width, self._members = depth, width, crew.size
        self._slots = crew.table(crew.size * depth, most_rows * width, np.float32)
        self._labels = crew.table(crew.size * depth, 2, np.int64)  # a slot's rows and updates
        self._put, self._taken = (crew.table(crew.size, 1, np.int64) for _ in range(2))
        self._own_counts = np.zeros(crew.size, np.int64)  # what this process has put, or taken
        self._taking, self._turn = threading.Lock(), 0

    def offer(self, member: int, piece: Piece) -> bool:
        """Whether there was room."""
        count = self._own_counts[member : member + 1]
        if count[0] - self._taken.read(slice(member, member + 1))[0, 0] >= self._depth:
            return False
        slot = member * self._depth + int(count[0]) % self._depth
        self._slots.write(slot, piece.rows.ravel())
        self._labels.write(slot, np.array([len(piece.rows), piece.updates]))
        count += 1
        self._put.write(member, count)
        return True

    def take(self) -> Piece | None:
        """From the actors in turn."""
        with self._taking:
            waiting = np.flatnonzero(self._put.read(slice(None))[:, 0] > self._own_counts)
            if not len(waiting):
                return None
            member = self._turn = int(waiting[np.searchsorted(waiting, self._turn + 1) % len(waiting)])
            count = self._own_counts[member : member + 1]
            slot = member * self._depth + int(count[0]) % self._depth
            ((rows, updates),) = self._labels.read(slice(slot, slot + 1)).tolist()
            content = self._slots.read(slice(slot, slot + 1)).reshape(-1, self._width)[:rows]
            count += 1
            self._taken.write(member, count)
        return Piece(content, updates)
