"""Finding the other steps of a stored step's episode, when several environments' steps are interleaved."""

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
    """Maps a replay buffer's slots to episodes and back.

    Each environment numbers its own steps (its turns) and its own episodes. Both are kept in ring buffers of
    (depth, envs), flattened; an episode's place in its ring is its entry. An environment misses at most every
    other vector step, to reset, so a depth of twice its share of the buffer is always enough.
    """

    BYTES = 64  # for each transition

    def __init__(self, capacity: int, envs: int) -> None:
        self._capacity = capacity
        self._envs = envs
        self._depth = 2 * math.ceil(capacity / envs) + 4
        self._entry_and_turn = empty((capacity, 2), "int64")  # by the buffer's slot
        self._slot_of_turn = zeros(self._depth * envs, "int64")
        self._first_and_last = zeros((self._depth * envs, 2), "int64")  # an episode's turns, by its entry
        self._oldest_turn = zeros(envs, "int64")  # the oldest that the buffer still holds
        # By environment: its count of turns, its latest episode's number, and that episode's first turn.
        self._counters = np.zeros((3, envs), np.int64)
        self._turns, self._episodes, self._first_turn = self._counters
        self._episodes -= 1  # so that the first episode is number 0

    def _ring_index(self, count: Count, env: Count) -> Count:
        """Where an environment's turn or episode of that number lies in a flattened ring."""
        index: Count = count % self._depth * self._envs + env
        return index

    def store(self, slots: Array, envs: Array, begins: Array) -> None:
        """Index the steps that went into `slots`, given their environments and which begin an episode."""
        overflow = int(self._turns.sum()) + len(slots) - self._capacity
        if overflow > 0:
            overwritten = self._entry_and_turn[slots[-overflow:]]
            self._oldest_turn[overwritten[:, 0] % self._envs] = overwritten[:, 1] + 1

        # Group the steps by environment, keeping their order within each group.
        order = np.argsort(envs, kind="stable")
        slots = slots[order]
        envs = envs[order]
        begins = begins[order]
        position = np.arange(len(slots))
        group_start = np.searchsorted(envs, envs)

        # Each step's turn, its episode's number, and that episode's first turn.
        turns = self._turns[envs] + position - group_start
        begun = np.cumsum(begins)
        begun_before_group = (begun - begins)[group_start]
        episodes = self._episodes[envs] + begun - begun_before_group
        episode_start = np.maximum.accumulate(np.where(begins, position, -1))
        first_turns = np.where(episode_start >= group_start, turns[episode_start], self._first_turn[envs])

        entries = self._ring_index(episodes, envs)
        self._entry_and_turn[slots] = np.stack([entries, turns], axis=1)
        self._slot_of_turn[self._ring_index(turns, envs)] = slots
        last_of_episode = np.append(entries[1:] != entries[:-1], True)
        spans = np.stack([first_turns, turns], axis=1)
        self._first_and_last[entries[last_of_episode]] = spans[last_of_episode]
        last_of_env = np.append(envs[1:] != envs[:-1], True)
        self._counters[:, envs[last_of_env]] = np.stack([turns + 1, episodes, first_turns])[:, last_of_env]

    def following(self, slots: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The slots of `steps` consecutive steps from each slot on, (steps, count), and which of them exist.

        Past the episode's end, its last step is repeated.
        """
        entry, turn = self._locate(slots)
        turns = turn + np.arange(steps)[:, None]
        last = self._first_and_last[entry][:, 1]
        indices = self._ring_index(minimum(turns, last), entry % self._envs)
        return self._slot_of_turn[indices], turns <= last

    def draw(self, strategy: str, slots: Tensor) -> Tensor:
        """For each slot, the slot of a step in the same episode, by one of HER's strategies."""
        entry, turn = self._locate(slots)
        span = self._first_and_last[entry]
        env = entry % self._envs
        first = maximum(span[:, 0], self._oldest_turn[env])
        last = span[:, 1]
        earliest = {"future": turn, "final": last, "episode": first}[strategy]
        return self._slot_of_turn[self._ring_index(randint(earliest, last + 1), env)]

    def _locate(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The episode's entry and the turn of the step in each slot."""
        pairs = self._entry_and_turn[slots]
        return pairs[:, 0], pairs[:, 1]

    def filled(self) -> dict[str, Tensor]:
        """The parts in use, for a checkpoint."""
        return {
            "entry_and_turn": self._entry_and_turn[: int(self._turns.sum())],
            "slot_of_turn": self._slot_of_turn[: int(self._turns.max()) * self._envs],
            "first_and_last": self._first_and_last[: (int(self._episodes.max()) + 1) * self._envs],
            "oldest_turn": self._oldest_turn,
        }

    def counters(self) -> state.StateDict:
        return {"turns": self._counters.copy()}

    def restore_counters(self, arrays: state.StateDict) -> None:
        self._counters[...] = arrays["turns"].reshape(self._counters.shape)
