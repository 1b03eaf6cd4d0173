"""Observations as flat float32 vectors, with any images beside them.

Their layout describes itself in JSON and can be rebuilt from that, so a saved policy needs no Gymnasium.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import unknown
from minitensor.functions import arange, concat, ones, zeros
from minitensor.spaces.images import IMAGE_RULES, Images, image_format
from minitensor.spaces.leaves import Leaf
from minitensor.tensor import Tensor

GOAL_KEYS = ("desired_goal", "achieved_goal")
MASK_KEY = "action_mask"  # in an observation, or in an info


class Additions(NamedTuple):
    """What an agent keeps in the vector besides the observation, so that it is stored with every step."""

    mask: int = 0  # the width of the action mask
    history: int = 1  # how many observations the networks see, the present one included
    state: int = 0  # the width of the recurrent state
    noise: int = 0  # and of the exploration noise's state
    privileged: tuple[str, ...] = ()  # the keys that only a critic sees


NO_ADDITIONS = Additions()


def is_a(space: Any, *kinds: str) -> bool:
    """By class name, so that agents work where Gymnasium is not installed."""
    return any(base.__name__ in kinds for base in type(space).__mro__)


def _leaves(space: Any, path: list[str | int], images: str) -> Iterator[Leaf]:
    if is_a(space, "Dict", "Tuple"):
        parts = space.items() if is_a(space, "Dict") else enumerate(space)
        for key, part in parts:
            yield from _leaves(part, [*path, key], images)
        return
    if not is_a(space, "Box", "MultiBinary", "Discrete", "MultiDiscrete"):
        place = f" under {path}" if path else ""
        raise TypeError(
            f"unsupported observation space {space!r}{place}. Use a Gymnasium Box, Discrete, MultiDiscrete "
            "or MultiBinary, or a Dict or Tuple of them"
        )
    counts = []
    starts = []
    if is_a(space, "Discrete", "MultiDiscrete"):
        counts = np.ravel(space.n if is_a(space, "Discrete") else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
    shape = [int(length) for length in space.shape or ()]
    image = image_format(space, images) if is_a(space, "Box") else None
    yield Leaf(path, shape, str(space.dtype), counts, starts, image or {})


def _decoded(leaves: Sequence[Leaf], rows: Array, images: Sequence[Array] = ()) -> Any:
    """Vectors (n, width) and decoded images as nested arrays. A Tuple becomes a dict with the keys 0, 1…"""
    root: dict[Any, Any] = {}
    remaining_images = iter(images)
    start = 0
    for leaf in leaves:
        path = ["", *leaf.path]  # under one more key, so that a bare array needs no special case
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        if leaf.image:
            branch[path[-1]] = next(remaining_images)
        else:
            branch[path[-1]] = leaf.decode(rows[:, start : start + leaf.width])
            start += leaf.width
    return root[""]


def row_of(batch: Any, at: int) -> Any:
    """One row of an array, or of each array in nested dicts and tuples."""
    if isinstance(batch, tuple):
        return tuple(row_of(part, at) for part in batch)
    if isinstance(batch, dict):
        return {key: row_of(part, at) for key, part in batch.items()}
    return batch[at]


def _privileged(leaves: Sequence[Leaf], keys: Sequence[str]) -> list[Leaf]:
    known = [str(leaf.path[0]) for leaf in leaves if leaf.path]
    for key in keys:
        if not known:
            raise ValueError(f"privileged names {key!r}, but the observation has no keys, goals apart")
        if key not in known:
            raise unknown("key in privileged:", key, known)
    found = [leaf for leaf in leaves if leaf.path and str(leaf.path[0]) in keys]
    for leaf in found:
        if leaf.image:
            raise ValueError(
                f"{leaf.name} is an image, and the actor shares the encoder: it cannot be privileged"
            )
    return found


class Observations:
    """An observation space's layout as a vector.

    Its `images` are not part of the vector. The columns are these slices, in order, and any may be empty:

        proper    everything but the goals: `shared`, which the actor sees too, and then `privileged`
        mask      the actions that are allowed
        memory    what the actor carries from the step before: `history`, `state` and `noise`
        desired, achieved    the goals, if the space has both
    """

    def __init__(self, leaves: Sequence[Leaf], additions: Additions = NO_ADDITIONS) -> None:
        self.additions = additions
        desired, achieved = ([leaf for leaf in leaves if leaf.path[:1] == [key]] for key in GOAL_KEYS)
        if not (desired and achieved):
            desired = achieved = []
        self.goal_width = sum(leaf.width for leaf in desired)
        achieved_width = sum(leaf.width for leaf in achieved)
        if self.goal_width != achieved_width:
            raise ValueError(
                f"desired_goal has {self.goal_width} numbers and achieved_goal {achieved_width}: "
                "the two must have the same space"
            )
        goals = desired + achieved
        others = [leaf for leaf in leaves if leaf not in goals]
        self.privileged_leaves = _privileged(others, additions.privileged)
        shared = [leaf for leaf in others if leaf not in self.privileged_leaves]
        self.leaves = shared + self.privileged_leaves
        self.leaves += [replace(leaf, image={}) for leaf in goals]  # relabelling needs goals in the vector
        self._goal_leaves = [replace(leaf, image={}) for leaf in desired]
        self.images = Images([leaf for leaf in self.leaves if leaf.image])
        self._vector_leaves = [leaf for leaf in self.leaves if not leaf.image]
        self.mask_leaves = [leaf for leaf in leaves if leaf.path[:1] == [MASK_KEY]]
        self._place_columns(sum(leaf.width for leaf in shared if not leaf.image))
        if not (self.proper.stop or self.goal_width or self.images):
            raise ValueError("the observation space is empty")

    def _place_columns(self, shared_width: int) -> None:
        self.width = 0

        def take(width: int) -> slice:
            self.width += width
            return slice(self.width - width, self.width)

        additions = self.additions
        self.shared = take(shared_width)
        self.privileged = take(sum(leaf.width for leaf in self.privileged_leaves))
        self.mask = take(additions.mask)
        # A flag for whether the episode has begun, and then the earlier observations.
        self.history = take(1 + (additions.history - 1) * shared_width if additions.history > 1 else 0)
        self.state = take(additions.state)
        self.noise = take(additions.noise)
        self.desired = take(self.goal_width)
        self.achieved = take(self.goal_width)
        self.proper = slice(0, self.privileged.stop)
        self.memory = slice(self.history.start, self.noise.stop)
        self.memory_width: int = self.memory.stop - self.memory.start
        self.remembered_width = self.state.stop - self.history.start  # the memory that a policy needs
        self.added_width = additions.mask + self.memory_width

        self._columns = []  # each vector leaf's
        start = 0
        for leaf in self._vector_leaves:
            if start == self.proper.stop:
                start = self.desired.start
            self._columns.append(slice(start, start + leaf.width))
            start += leaf.width

    def columns_by_path(self) -> dict[tuple[str | int, ...], slice]:
        """Of each leaf in the vector."""
        return {tuple(leaf.path): at for leaf, at in zip(self._vector_leaves, self._columns, strict=True)}

    @classmethod
    def of(cls, space: Any, images: str = "off", additions: Additions = NO_ADDITIONS) -> Observations:
        """`images` is the rule that says which arrays are images. With "off", all are flattened."""
        if images not in IMAGE_RULES:
            raise unknown("value for images:", images, IMAGE_RULES)
        return cls(list(_leaves(space, [], images)), additions)

    @classmethod
    def from_description(cls, description: Sequence[Mapping[str, Any]]) -> Observations:
        return cls([Leaf(**leaf) for leaf in description])

    def describe(self) -> list[dict[str, Any]]:
        return [leaf.describe() for leaf in self.leaves]

    def summary(self) -> str:
        def extent(leaf: Leaf) -> str:
            spans = [
                f"{first}..{first + n - 1}" for first, n in zip(leaf.starts, leaf.categories, strict=True)
            ]
            return f"in {' × '.join(spans)}" if spans else str(tuple(leaf.shape))

        return ", ".join(f"{leaf.name} {extent(leaf)}" for leaf in self.leaves)

    def encode(self, observation: Any) -> Array:
        """A new array of shape (width,), or (..., width) for a batch of observations.

        Its mask allows every action, and its memory is that of an episode's first step.
        """
        arrays = [leaf.find(observation) for leaf in self._vector_leaves]
        leaf = (self._vector_leaves or self.leaves)[0]
        first = arrays[0] if arrays else leaf.find(observation)
        batch_dims = max(first.ndim - len(leaf.shape), 0)
        return self._joined(arrays, first.shape[:batch_dims])

    def encode_rows(self, observation: Any) -> tuple[Array, Array | None, tuple[int, ...]]:
        """Vectors (n, width), any pixels (n, size), and the shape of the batch, which is () for just one."""
        vectors = self.encode(observation)
        batch = vectors.shape[:-1]
        count = math.prod(batch)
        pixels = None
        if self.images:
            pixels = self.images.encode(observation, batch).reshape(count, self.images.size)
        return vectors.reshape(count, self.width), pixels, batch

    def encode_one(self, observation: Any) -> Array:
        vector = self.encode(observation)
        if vector.ndim != 1:
            raise ValueError(f"expected one observation ({self.summary()}), got a batch")
        return vector

    def encode_each(self, observations: Sequence[Any]) -> Array:
        """A list of single observations, as (n, width)."""
        try:
            arrays = [leaf.find_each(observations) for leaf in self._vector_leaves]
            return self._joined(arrays, (len(observations),))
        except (TypeError, ValueError):  # encode them singly, so that the error describes one observation
            return np.array([self.encode_one(one) for one in observations])

    def encode_tensor(self, observation: Any, count: int) -> Tensor:
        """`encode` in Tensor code, for a batch of `count` observations: (count, width)."""
        if not self.width:
            return zeros((count, 0))
        parts = [] if self._vector_leaves else [zeros((count, 0))]
        for leaf in self._vector_leaves:
            flat = leaf.find_tensor(observation, count).reshape(count, -1)
            for at, (choices, first) in enumerate(zip(leaf.categories, leaf.starts, strict=True)):
                one_hot = (flat[:, at, None] == arange(first, first + choices)).astype("float32")
                # A recording cannot raise, so 0 / 0 turns a value outside the space into NaNs.
                parts.append(one_hot / one_hot.sum(axis=1, keepdims=True))
            if not leaf.categories:
                parts.append(flat)
        joined = parts[0] if len(parts) == 1 else concat(parts, axis=1)
        return self.with_additions(joined if joined.dtype == np.float32 else joined.astype("float32"))

    def with_additions(self, vectors: Tensor) -> Tensor:
        """From the leaves' columns alone to (count, width), with the mask and the memory of `encode`."""
        if not self.added_width:
            return vectors
        count = len(vectors)
        added = [ones((count, self.additions.mask)), zeros((count, self.memory_width))]
        return concat([vectors[:, self.proper], *added, vectors[:, self.proper.stop :]], axis=1)

    @property
    def own_mask_width(self) -> int:
        """How many numbers the observation has under the key "action_mask"."""
        return sum(math.prod(leaf.shape) for leaf in self.mask_leaves)

    @property
    def has_own_mask(self) -> bool:
        """Whether the `mask` columns are filled from there."""
        return 0 < self.additions.mask == self.own_mask_width

    def own_mask(self, observation: Any) -> Array:
        """Those numbers, for one observation or a batch of them: (n, own_mask_width)."""
        parts = [leaf.find(observation).reshape(-1, math.prod(leaf.shape)) for leaf in self.mask_leaves]
        return np.concatenate(parts, axis=1).astype(bool)

    def own_mask_tensor(self, observation: Any, count: int) -> Tensor:
        parts = [leaf.find_tensor(observation, count).reshape(count, -1) != 0 for leaf in self.mask_leaves]
        return concat(parts, axis=1).astype("float32")

    def _joined(self, arrays: Sequence[Array], batch: tuple[int, ...]) -> Array:
        vector = np.empty((*batch, self.width), np.float32)
        if self.added_width:
            vector[..., self.mask] = 1
            vector[..., self.memory] = 0
        for leaf, array, columns in zip(self._vector_leaves, arrays, self._columns, strict=True):
            leaf.encode(array, vector[..., columns])
        # The dot product is the quicker test, but it can overflow on finite values.
        if not (math.isfinite(np.vdot(vector, vector)) or np.isfinite(vector).all()):
            parts = zip(self._vector_leaves, self._columns, strict=True)
            name = next(leaf.name for leaf, columns in parts if not np.isfinite(vector[..., columns]).all())
            raise ValueError(f"{name} holds a NaN, an infinity or a number too large for float32")
        return vector

    @property
    def has_real_goals(self) -> bool:
        return all(np.dtype(leaf.dtype).kind == "f" for leaf in self._goal_leaves)

    @property
    def rounds_goals(self) -> bool:
        """Whether the goals have more digits than float32 keeps."""
        return any(
            not leaf.categories and not np.can_cast(leaf.dtype, "float32") for leaf in self._goal_leaves
        )

    def exact_goals(self, observations: Sequence[Any]) -> Array:
        """The goals' columns of `encode_each`, in float64: (n, 2 × goal_width)."""
        vectors = np.empty((len(observations), self.width))
        for leaf, columns in zip(self._vector_leaves, self._columns, strict=True):
            if columns.start >= self.desired.start:
                leaf.encode(leaf.find_each(observations), vectors[:, columns])
        return vectors[:, self.desired.start :]

    def decode(self, rows: Array, pixels: Array | None = None) -> Any:
        """Vectors (n, width) and their pixels as one observation whose arrays have a leading axis of n."""
        if self.added_width:
            rows = np.delete(rows, slice(self.mask.start, self.memory.stop), axis=1)
        return _decoded(self.leaves, rows, () if pixels is None else self.images.decode(pixels))

    def decode_each(self, rows: Array, pixels: Array | None = None) -> list[Any]:
        batch = self.decode(rows, pixels)
        return [row_of(batch, at) for at in range(len(rows))]

    def decode_goals(self, rows: Array) -> Any:
        """Encoded goals (n, goal_width) as the environment would give them, with a leading axis of n."""
        return _decoded(self._goal_leaves, rows)[GOAL_KEYS[0]]
