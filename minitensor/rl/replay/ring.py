"""The replay buffer: a ring of transitions, sampled uniformly or by priority, over one step or several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.backends.limits import available_memory
from minitensor.capture import Captured
from minitensor.checks import real_number, whole_number
from minitensor.envs.steps import StepWriter
from minitensor.envs.symmetries import Symmetry
from minitensor.functions import arange, empty, maximum, minimum, ones, zeros
from minitensor.random import drawing_from, new_stream, randint
from minitensor.rl.replay.budget import FrameBudget
from minitensor.rl.replay.episode_index import EpisodeIndex
from minitensor.rl.replay.frames import FrameStore
from minitensor.rl.replay.priorities import Priorities
from minitensor.rl.replay.sample import Sample
from minitensor.rl.replay.sum_tree import SumTree
from minitensor.rl.replay.symmetries import check_symmetries, mirror
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import NO_ADDITIONS, Additions, Observations
from minitensor.spaces.schema import Schema, Steps, concatenate
from minitensor.tensor import Tensor

_MOST_PENDING = 256  # steps that wait on the host, so that storing one costs no write to the backend
_REPLAY_STREAM = 1  # keeps the buffer's draws apart from those of an agent with the same seed
_LABEL_BYTES = 16  # that hindsight keeps for each transition
PIXEL_TABLE = "uint8"  # of a schema whose images are all bytes


class Replay:
    """Keeps the latest `capacity` transitions. Number t, counting from 0, lies in slot t % capacity.

    A sample spans `n_step` steps, or as many as its episode has left. If `prioritized`, a transition is
    drawn in proportion to its last error to the power `priority_alpha`, and its weight undoes the share
    `priority_beta` of that bias. `envs` is for `train`, whose copies of an environment take turns.
    `extras` and `info_keys` are those of an agent that has any. Each of the `symmetries` mirrors a random
    half of every sample.

    `images` is the setting that says which arrays are images. If they are bytes, each frame is kept once,
    compressed without loss, in the host's memory. Without `compress_frames`, they stay whole on the backend.
    """

    relabels = False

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
        extras: Mapping[str, int] | None = None,
        info_keys: Sequence[str] = (),
        images: str = "auto",
        symmetries: Sequence[Symmetry] = (),
        compress_frames: bool = True,
    ) -> None:
        self.capacity = whole_number("capacity", capacity)
        self.n_step = whole_number("n_step", n_step)
        self.prioritized = bool(prioritized)
        self.backend = selection.current()
        self._observation_space = observation_space
        self._envs = whole_number("envs", envs)
        actions = actions_of(action_space)
        has_masks = Observations.of(observation_space).own_mask_width == actions.mask_width
        observations = Observations.of(
            observation_space, images, Additions(actions.mask_width if has_masks else 0)
        )
        self.schema = Schema(observations, actions, extras, info_keys, self.relabels)
        self._symmetries = symmetries
        self._compresses = compress_frames
        self._follows_episodes = self.relabels or n_step > 1
        self._make_storage()
        self._episodes = EpisodeIndex(self.capacity, self._envs) if self._follows_episodes else None
        self._priorities = Priorities(self.capacity, priority_alpha, priority_beta) if prioritized else None

        self.added = 0  # transitions, ever
        self._written = 0  # how many of those have reached the backend
        self._written_tensor = zeros((), "int64")  # the same, for a recording to read
        self._pending: list[Steps] = []
        self.stream = new_stream(seed, _REPLAY_STREAM)
        self._recorded_draw = Captured(self._draw, self.backend)

    def _make_storage(self) -> None:
        """All that depends on the schema. Frames have their own store, which grows as they come."""
        check_symmetries(self._symmetries, self.schema)
        self.writer = StepWriter(self.schema)
        self._widths = dict(self.schema.widths)
        self.frames = None
        if self._compresses and PIXEL_TABLE in self._widths:
            del self._widths[PIXEL_TABLE]
            self.frames = FrameStore(self.schema.observations.images, self._envs)

        step_bytes = sum(width * np.dtype(dtype).itemsize for dtype, width in self._widths.items())
        step_bytes += EpisodeIndex.BYTES if self._follows_episodes else 0
        step_bytes += SumTree.BYTES if self.prioritized else 0
        step_bytes += _LABEL_BYTES if self.relabels else 0
        size = self.capacity * step_bytes
        on_host = size if self.backend.is_host else 0
        for_frames = self.capacity * self.frames.least_step_bytes if self.frames else 0
        needs = (
            f"a replay buffer of {self.capacity:,} transitions needs {(size + for_frames) / 2**30:,.1f} GiB"
        )
        # The system would grant the memory, and kill the process hours later, as the buffer filled.
        free = available_memory()
        if on_host + for_frames > free:
            raise MemoryError(f"{needs}, and {free / 2**30:,.1f} GiB is free: use a smaller buffer_size")
        self._budget = FrameBudget(self.capacity, free - on_host)
        try:
            tables = {dtype: empty((self.capacity, width), dtype) for dtype, width in self._widths.items()}
        except MemoryError as error:
            raise MemoryError(f"{needs}: {error}") from None
        self._steps = Steps(self.schema, tables)

    def lay_out(self, images: str, additions: Additions = NO_ADDITIONS) -> None:
        """Encode observations as an agent does, if the buffer is still empty."""
        observations = Observations.of(self._observation_space, images, additions)
        schema = self.schema
        present = schema.observations
        if self.added or (observations.leaves, additions) == (present.leaves, present.additions):
            return
        self.schema = Schema(observations, schema.actions, schema.extras, schema.info_keys, self.relabels)
        with selection.using(self.backend):
            self._make_storage()

    def __len__(self) -> int:
        """How many transitions it holds now."""
        return min(self.added, self.capacity)

    # Storing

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
        self.extend(self.writer(observation, action, reward, next_observation, terminated, truncated, info))

    def end_episode(self) -> None:
        """Say that the last step stored was its episode's last, though it was not marked so."""
        self.writer.begins = True

    def extend(self, steps: Steps) -> None:
        """Store steps that are already encoded."""
        for start in range(0, len(steps), self.capacity):
            part = steps.select(slice(start, start + self.capacity))
            is_on_backend = isinstance(part.tables["float32"], Tensor)
            if is_on_backend or self.added + len(part) > self._written + self.capacity:
                self._flush()
            self._note(part)
            if self.frames:
                part = self._store_frames(self.frames, part)
            self.added += len(part)
            if is_on_backend:
                self._write(part)
            else:
                self._pending.append(part)
        if self.added - self._written >= _MOST_PENDING:
            self._flush()

    def _note(self, steps: Steps) -> None:
        """A subclass sees the steps that are about to be stored, with their infos."""

    def _store_frames(self, frames: FrameStore, steps: Steps) -> Steps:
        """Returns the steps without their pixels."""
        self._budget.check(frames.nbytes, len(self))
        frames.extend(np.asarray(steps.tables[PIXEL_TABLE]))
        if (oldest := self.added + len(steps) - self.capacity) > 0:
            frames.drop_before(oldest)
        return Steps(self.schema, {dtype: steps.tables[dtype] for dtype in self._widths})

    def _flush(self) -> None:
        if self._pending:
            self._write(concatenate(self._pending))
            self._pending.clear()

    def _write(self, steps: Steps) -> None:
        first = self._written % self.capacity
        room = min(self.capacity - first, len(steps))
        self._steps.assign(slice(first, first + room), steps.select(slice(room)))
        if room < len(steps):  # the rest wrap around
            self._steps.assign(slice(len(steps) - room), steps.select(slice(room, None)))
        if self._episodes:
            begins, copies = np.asarray(steps.together(("begins", "copy"))).T.astype(np.int64)
            self._episodes.store(self._slots_since(self._written), copies, begins)
        self._written = self.added
        self._written_tensor[...] = self.added

    def _slots_since(self, number: int) -> Array:
        """The slots of the transitions from `number` on, as far as they are still kept."""
        return np.arange(max(number, self.added - self.capacity), self.added) % self.capacity

    def observations_since(self, number: int) -> Tensor:
        """The encoded observations of the transitions from `number` on, for a normaliser."""
        self._flush()
        observations: Tensor = self._steps["observation"][self._slots_since(number)]
        return observations

    # Sampling

    def sample(self, count: int, gamma: float = 1.0, length: int = 1) -> Sample:
        """`count` transitions, drawn with replacement. `gamma` discounts their rewards and what follows.

        They come in sequences of `length`, which one copy of the environment took one after another.
        """
        count = whole_number("count", count)
        gamma = real_number("gamma", gamma, "[0, 1]")
        if count % whole_number("length", length) or (length > 1 and self.prioritized):
            raise ValueError(
                f"sequences of {length} need a count that is a multiple of it, and no priorities"
            )
        if not self.added:
            raise RuntimeError("the replay buffer is empty: give it a transition before sampling or updating")
        self._flush()
        with selection.using(self.backend), drawing_from(self.stream):
            self._give_first_priorities()
            tables, exists, slots, weights, relabelled = self._recorded_draw(count, length)
            chains = Steps(self.schema, tables)
            if relabelled is not None:
                self._label(chains, relabelled)
            if self._symmetries:
                mirror(chains, self._symmetries)
            sample = Sample(chains, exists, slots[0], weights, gamma)
            if self.frames:
                sample.steps.tables[PIXEL_TABLE] = self._read_frames(self.frames, slots, sample.spans())
            return sample

    def _read_frames(self, frames: FrameStore, chain_slots: Tensor, spans: Array) -> Tensor:
        """The pixels before each chain's first step, and after the last step that it spans."""
        newest = self.added - 1
        numbers = newest - (newest - chain_slots.numpy()) % self.capacity  # (n_step, count)
        last_numbers = numbers[spans - 1, np.arange(len(spans))]
        rows = np.empty((len(spans), frames.width), PIXEL_TABLE)
        frames.read(numbers[0], last_numbers, rows)
        return Tensor(rows)

    def prioritize(self, slots: Tensor, errors: Tensor) -> None:
        """Give sampled transitions their new errors, if the buffer is prioritised. It can be recorded."""
        if self._priorities:
            self._priorities.update(slots.reshape(-1), errors.reshape(slots.size))

    def _give_first_priorities(self) -> None:
        """This waits for a sample, so that the priority does not depend on when the steps were written."""
        if self._priorities and (admitted := self._priorities.admitted.item()) < self.added:
            self._priorities.admit(Tensor(self._slots_since(admitted)))
            self._priorities.admitted[...] = self.added

    def _draw(
        self, count: int, length: int
    ) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor, Tensor | None]:
        """The recorded part of sampling."""
        slots, weights = self._draw_slots(count // length)
        if length > 1:
            slots = self._sequences_from(slots, length)
            weights = ones(count)
        if self._episodes and self.n_step > 1:
            chain_slots, exists = self._episodes.following(slots, self.n_step)
        else:
            chain_slots = slots[None]
            exists = ones((1, count), "bool")
        chains = self._steps.select(chain_slots)  # (n_step, count)
        return chains.tables, exists, chain_slots, weights, self._relabel(chains, chain_slots)

    def _sequences_from(self, first_slots: Tensor, length: int) -> Tensor:
        """The copies take turns, so one copy's steps lie `envs` slots apart.

        A sequence runs on across the ends of episodes and of the buffer, so every step is as likely to be in
        one. `Sample.follows` says where it does.
        """
        filled = minimum(self._written_tensor, self.capacity)
        return ((first_slots[:, None] + self._envs * arange(length)) % filled).reshape(-1)

    def _draw_slots(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots, and the weights of their losses."""
        if self._priorities:
            return self._priorities.draw(count)
        return self._uniform_slots(count), ones(count)

    def _uniform_slots(self, count: int) -> Tensor:
        oldest = maximum(self._written_tensor - self.capacity, 0)
        return randint(oldest, self._written_tensor, count) % self.capacity

    def _relabel(self, chains: Steps, slots: Tensor) -> Tensor | None:
        """A subclass gives steps new goals, in the recording, and returns what `_label` needs."""
        return None

    def _label(self, chains: Steps, relabelled: Tensor) -> None:
        """A subclass gives those steps their rewards and endings, on the host."""

    # Saving

    def _filled(self) -> dict[str, Tensor]:
        """The parts that hold something. They fit any buffer that has room for them without wrapping."""
        parts = state.prefixed("steps", self._steps.select(slice(len(self))).tables)
        parts["random"] = self.stream
        if self._episodes:
            parts |= self._episodes.filled()
        if self._priorities:
            parts |= self._priorities.filled(len(self))
        return parts

    def checkpoint(self) -> state.StateDict:
        """Write or copy it at once: on the host, the arrays are the buffer's own memory."""
        self._flush()
        as_array = np.from_dlpack if self.backend.is_host else Tensor.numpy
        arrays = {name: as_array(part) for name, part in self._filled().items()}
        arrays["added"] = np.array(self.added)
        if self._episodes:
            arrays |= self._episodes.counters()
        if self.frames:
            arrays |= state.prefixed("frames", self.frames.checkpoint())
        return arrays

    def restore(self, arrays: state.StateDict) -> None:
        """Take a checkpoint's contents, in place of its own."""
        if self.frames:
            self.frames.restore(state.under("frames", arrays), numbers_in(arrays))
        self._pending.clear()
        if self._priorities:
            self._priorities.tree.masses[...] = 0
        self.added = self._written = int(arrays["added"])
        self._written_tensor[...] = self.added
        if self._episodes:
            self._episodes.restore_counters(arrays)
        filled = self._filled()
        state.restore(filled, {name: arrays[name] for name in filled})
        if self._priorities:
            self._priorities.tree.rebuild()

    def steps_in(self, arrays: state.StateDict) -> Steps:
        """The steps in another buffer's checkpoint, oldest first, without the pixels in its `frames`."""
        steps = read_without_frames(self.schema, state.under("steps", arrays))
        steps.infos = self._infos_in(arrays, len(steps))
        return steps.select(np.roll(np.arange(len(steps)), -int(arrays["added"])))

    def _infos_in(self, arrays: state.StateDict, count: int) -> list[dict[str, Any]] | None:
        return None


def numbers_in(arrays: state.StateDict) -> range:
    """The numbers of the transitions in a buffer's checkpoint."""
    added = int(arrays["added"])
    return range(added - len(arrays["steps.float32"]), added)


def read_without_frames(schema: Schema, tables: state.StateDict) -> Steps:
    """Steps from saved tables. If a `FrameStore` had their pixels, they have none."""
    if PIXEL_TABLE in tables or PIXEL_TABLE not in schema.widths:
        return schema.read(tables)
    steps = schema.read(tables | {PIXEL_TABLE: np.empty((0, schema.widths[PIXEL_TABLE]), PIXEL_TABLE)})
    del steps.tables[PIXEL_TABLE]
    return steps
