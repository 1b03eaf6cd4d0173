"""The replay buffer: a ring of transitions, sampled evenly or by priority, over one step or several."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.backends.limits import available_memory
from minitensor.capture import Captured
from minitensor.checks import real_number, whole_number
from minitensor.envs.steps import Columns, Steps, StepWriter
from minitensor.functions import empty, maximum, ones, zeros
from minitensor.random import drawing_from, new_stream, randint
from minitensor.rl.replay.batch import Batch
from minitensor.rl.replay.episode_index import EpisodeIndex
from minitensor.rl.replay.priorities import Priorities
from minitensor.rl.replay.sum_tree import SumTree
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

_MOST_PENDING = 256  # rows that wait on the host, so that a step costs no write to the backend
_REPLAY_STREAM = 1  # keeps its draws apart from those of an agent with the same seed


class Replay:
    """Keeps the latest `capacity` transitions. Number t, counting from 0, lies in slot t % capacity.

    A sample spans `n_step` steps, or as many as its episode has left. If `prioritized`, a transition comes
    in proportion to its last error to the power `priority_alpha`, and its weight undoes the share
    `priority_beta` of that bias. `envs` is for `train`, whose copies of an environment take turns.
    """

    _RELABELS = False

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        capacity: int = 1_000_000,
        n_step: int = 1,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.5,
        seed: int | None = None,
        envs: int = 1,
    ) -> None:
        self.capacity, self.n_step = whole_number("capacity", capacity), whole_number("n_step", n_step)
        self._observations, self._actions = Observations.of(observation_space), actions_of(action_space)
        self._columns = Columns(self._observations, self._actions)
        self._backend, self._writer = selection.current(), StepWriter(self._columns)
        indexed = self._RELABELS or n_step > 1
        extras = EpisodeIndex.BYTES * indexed + SumTree.BYTES * bool(prioritized) + 16 * self._RELABELS
        size = self.capacity * (4 * self._columns.width + extras)
        needs = f"a replay buffer of {capacity:,} transitions needs {size / 2**30:,.1f} GiB"
        # The system would grant it, and kill the process hours later, as it filled.
        if self._backend.is_host and size > (free := available_memory()):
            raise MemoryError(f"{needs}, and {free / 2**30:,.1f} GiB is free: use a smaller buffer_size")
        try:
            self._table = empty((self.capacity, self._columns.width))
        except MemoryError as error:
            raise MemoryError(f"{needs}: {error}") from None
        self._episodes = EpisodeIndex(self.capacity, whole_number("envs", envs)) if indexed else None
        self._priorities = Priorities(self.capacity, priority_alpha, priority_beta) if prioritized else None
        self._added = self._written = 0
        self._pending: list[Array] = []
        self._stored = zeros((), "int64")  # `_written`, for a recorded step to read
        self._stream = new_stream(seed, _REPLAY_STREAM)
        self._draw = Captured(self._draw_chains, self._backend)

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Store a copy of one step, as the environment gave it. A step that raises is not stored."""
        self._extend(self._writer(observation, action, reward, next_observation, terminated, truncated, info))

    def end_episode(self) -> None:
        """Say that the last step stored was its episode's last, though it was not marked so."""
        self._writer.begins = True

    def sample(self, count: int, gamma: float = 1.0) -> Batch:
        """`count` transitions, drawn with replacement. `gamma` discounts their rewards and what follows."""
        count, gamma = whole_number("count", count), real_number("gamma", gamma, "[0, 1]")
        if not self._added:
            raise RuntimeError("the replay buffer is empty: give it a transition before sampling or updating")
        self._flush()
        with selection.using(self._backend), drawing_from(self._stream):
            # Only now, since the largest priority must not depend on when the rows happened to be written.
            if self._priorities and (admitted := self._priorities.admitted.item()) < self._added:
                self._priorities.admit(Tensor(self._slots_since(admitted)))
                self._priorities.admitted[...] = self._added
            chains, exists, slots, weights, *relabelled = self._draw(count)
            self._label(chains, *relabelled)
            return Batch(chains, exists, slots, weights, self._columns, gamma)

    def prioritize(self, slots: Tensor, errors: Tensor) -> None:
        """Give sampled transitions their new errors, if the buffer is prioritised. It can be recorded."""
        if self._priorities:
            self._priorities.update(slots.reshape(-1), errors.reshape(slots.size))

    # Storing

    def _extend(self, steps: Steps) -> None:
        for start in range(0, len(steps.rows), self.capacity):
            part = steps.part(slice(start, start + self.capacity))
            if isinstance(part.rows, Tensor) or self._added + len(part.rows) > self._written + self.capacity:
                self._flush()
            self._note(part)
            self._added += len(part.rows)
            if isinstance(part.rows, Tensor):
                self._write(part.rows)
            else:
                self._pending.append(part.rows)
        if self._added - self._written >= _MOST_PENDING:
            self._flush()

    def _note(self, steps: Steps) -> None:
        """See steps that are about to be stored, with their infos."""

    def _flush(self) -> None:
        if self._pending:
            self._write(np.concatenate(self._pending))
            self._pending.clear()

    def _write(self, rows: Array | Tensor) -> None:
        first = self._written % self.capacity
        room = min(self.capacity - first, len(rows))
        self._table[first : first + room] = rows[:room]
        if room < len(rows):
            self._table[: len(rows) - room] = rows[room:]
        if self._episodes:
            begins, copies = np.asarray(rows[:, self._columns.begins :]).T.astype(np.int64)
            self._episodes.store(self._slots_since(self._written), copies, begins)
        self._stored[...] = self._written = self._added

    def _slots_since(self, number: int) -> Array:
        """Of the transitions from `number` on that are still kept."""
        return np.arange(max(number, self._added - self.capacity), self._added) % self.capacity

    def _states_since(self, number: int) -> Tensor:
        self._flush()
        return self._table[self._slots_since(number), self._columns.state]

    # Sampling: a recorded draw, and then whatever needs the host

    def _draw_chains(self, count: int) -> tuple[Tensor, ...]:
        """Rows (n_step, count, width) and the rest of a `Batch`; then what `_label` needs."""
        if self._priorities:
            slots, weights = self._priorities.draw(count)
        else:
            slots = randint(maximum(self._stored - self.capacity, 0), self._stored, count) % self.capacity
            weights = ones(count)
        chain_slots, exists = slots[None], ones((1, count), "bool")
        if self._episodes and self.n_step > 1:
            chain_slots, exists = self._episodes.following(slots, self.n_step)
        chains = self._table[chain_slots]
        return chains, exists, slots, weights, *self._relabel(chains, chain_slots)

    def _relabel(self, chains: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        return ()

    def _label(self, chains: Tensor, *relabelled: Tensor) -> None:
        """Give relabelled rows their rewards and endings."""

    # Saving

    def _filled(self) -> dict[str, Tensor]:
        """The parts that hold something. They fit any buffer that has room for them without wrapping."""
        parts = {"table": self._table[: len(self)], "random": self._stream}
        parts |= self._episodes.filled() if self._episodes else {}
        return parts | (self._priorities.filled(len(self)) if self._priorities else {})

    def _checkpoint(self) -> state.StateDict:
        """To be written at once: on the host, the arrays are the buffer's own memory."""
        self._flush()
        as_array = np.from_dlpack if self._backend.is_host else Tensor.numpy
        arrays = {name: as_array(part) for name, part in self._filled().items()}
        return (
            arrays | {"added": np.array(self._added)} | (self._episodes.counters() if self._episodes else {})
        )

    def _steps_in(self, arrays: state.StateDict) -> Steps:
        """Those in another buffer's checkpoint, oldest first."""
        slots = np.roll(np.arange(len(arrays["table"])), -int(arrays["added"]))
        return Steps(
            arrays["table"].reshape(len(slots), self._columns.width)[slots], self._infos_in(arrays, slots)
        )

    def _infos_in(self, arrays: state.StateDict, slots: Array) -> list[dict[str, Any]] | None:
        return None

    def _restore(self, arrays: state.StateDict) -> None:
        self._stored[...] = self._added = self._written = int(arrays["added"])
        if self._episodes:
            self._episodes.restore_counters(arrays)
        state.restore(filled := self._filled(), {name: arrays[name] for name in filled})
        if self._priorities:
            self._priorities.tree.rebuild()
