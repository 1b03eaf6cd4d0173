"""Finding the other steps of a stored step's episode, when several environments take turns."""

from __future__ import annotations

import math
from typing import TypeVar

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.functions import empty, maximum, minimum, zeros
from minitensor.random import randint
from minitensor.tensor import Tensor

Count = TypeVar("Count", Array, Tensor)


class EpisodeIndex:
    """Each copy of the environment counts its own steps (its turns) and its own episodes.

    Both are kept in rings with a cell for each copy in each row. A copy misses at most every other turn, to
    reset, so a ring of twice its share of the buffer is never too short.
    """

    BYTES = 64  # for each transition

    def __init__(self, capacity: int, copies: int) -> None:
        self._capacity, self._copies, self._depth = capacity, copies, 2 * math.ceil(capacity / copies) + 4
        self._entry_and_turn = empty((capacity, 2), "int64")  # by the buffer's slot
        self._slot_of_turn = zeros(self._depth * copies, "int64")
        self._first_and_last = zeros((self._depth * copies, 2), "int64")  # turns, by the episode's entry
        self._oldest_turn = zeros(copies, "int64")  # that is not yet overwritten
        self._counters = np.zeros((3, copies), np.int64)
        self._turns, self._episodes, self._first_turn = self._counters
        self._episodes -= 1  # the latest one's number, and `_first_turn` is where it began

    def _cell(self, count: Count, copy: Count) -> Count:
        cell: Count = count % self._depth * self._copies + copy
        return cell

    def store(self, slots: Array, copies: Array, begins: Array) -> None:
        """Write down the steps that went into `slots`: whose they are, and whether each begins an episode."""
        if (beyond := int(self._turns.sum()) + len(slots) - self._capacity) > 0:
            lost = self._entry_and_turn[slots[-beyond:]]
            self._oldest_turn[lost[:, 0] % self._copies] = lost[:, 1] + 1
        by_copy = np.argsort(copies, kind="stable")
        slots, copies, begins = slots[by_copy], copies[by_copy], begins[by_copy]
        at, own_start, begun = np.arange(len(slots)), np.searchsorted(copies, copies), np.cumsum(begins)
        turns = self._turns[copies] + at - own_start
        episodes = self._episodes[copies] + begun - (begun - begins)[own_start]
        beginning = np.maximum.accumulate(np.where(begins, at, -1))
        first_turns = np.where(beginning >= own_start, turns[beginning], self._first_turn[copies])

        entries = self._cell(episodes, copies)
        self._entry_and_turn[slots] = np.stack([entries, turns], axis=1)
        self._slot_of_turn[self._cell(turns, copies)] = slots
        latest = np.append(entries[1:] != entries[:-1], True)  # of each episode
        self._first_and_last[entries[latest]] = np.stack([first_turns, turns], axis=1)[latest]
        latest = np.append(copies[1:] != copies[:-1], True)  # of each copy
        self._counters[:, copies[latest]] = np.stack([turns + 1, episodes, first_turns])[:, latest]

    def following(self, slots: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The slots of that many steps from each one on, (steps, count), and which of them exist.

        Past the episode's end, its last step stands in.
        """
        own = self._entry_and_turn[slots]
        turns, last = own[:, 1] + np.arange(steps)[:, None], self._first_and_last[own[:, 0]][:, 1]
        return self._slot_of_turn[self._cell(minimum(turns, last), own[:, 0] % self._copies)], turns <= last

    def draw(self, strategy: str, slots: Tensor) -> Tensor:
        """For each slot, that of a step in the same episode. It can be recorded."""
        own = self._entry_and_turn[slots]
        span, copy = self._first_and_last[own[:, 0]], own[:, 0] % self._copies
        first, last = maximum(span[:, 0], self._oldest_turn[copy]), span[:, 1]
        earliest = {"future": own[:, 1], "final": last, "episode": first}[strategy]
        return self._slot_of_turn[self._cell(randint(earliest, last + 1), copy)]

    def filled(self) -> dict[str, Tensor]:
        return {
            "entry_and_turn": self._entry_and_turn[: int(self._turns.sum())],
            "slot_of_turn": self._slot_of_turn[: int(self._turns.max()) * self._copies],
            "first_and_last": self._first_and_last[: (int(self._episodes.max()) + 1) * self._copies],
            "oldest_turn": self._oldest_turn,
        }

    def counters(self) -> state.StateDict:
        return {"turns": self._counters.copy()}

    def restore_counters(self, arrays: state.StateDict) -> None:
        self._counters[...] = arrays["turns"].reshape(self._counters.shape)
