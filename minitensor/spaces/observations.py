"""Observations as flat float32 vectors, with any images beside them.

Their layout describes itself in JSON and can be rebuilt from that, so a saved policy needs no Gymnasium.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import unknown
from minitensor.functions import arange, concat, zeros
from minitensor.spaces.images import IMAGE_RULES, Images, image_format
from minitensor.spaces.leaves import Leaf
from minitensor.tensor import Tensor

GOAL_KEYS = ("desired_goal", "achieved_goal")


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
    """One row of an array, or of each array in a nested dict."""
    if isinstance(batch, dict):
        return {key: row_of(part, at) for key, part in batch.items()}
    return batch[at]


class Observations:
    """An observation space's layout as a vector.

    Its columns are three slices: `proper` is everything but the goals, then come `desired` and `achieved`.
    The last two are empty unless the space has both goals. Its `images` are not part of the vector.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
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
        self.leaves = [leaf for leaf in leaves if leaf not in goals]
        self.leaves += [replace(leaf, image={}) for leaf in goals]  # relabelling needs goals in the vector
        self._goal_leaves = [replace(leaf, image={}) for leaf in desired]
        self.images = Images([leaf for leaf in self.leaves if leaf.image])
        self._vector_leaves = [leaf for leaf in self.leaves if not leaf.image]
        ends = np.cumsum([0, *(leaf.width for leaf in self._vector_leaves)]).tolist()
        self._columns = [slice(start, stop) for start, stop in pairwise(ends)]  # each leaf's
        self.width: int = ends[-1]
        if not (self.width or self.images):
            raise ValueError("the observation space is empty")
        self.proper = slice(0, self.width - 2 * self.goal_width)
        self.desired = slice(self.proper.stop, self.width - self.goal_width)
        self.achieved = slice(self.desired.stop, self.width)

    @classmethod
    def of(cls, space: Any, images: str = "off") -> Observations:
        """`images` is the rule that says which arrays are images. With "off", all are flattened."""
        if images not in IMAGE_RULES:
            raise unknown("value for images:", images, IMAGE_RULES)
        return cls(list(_leaves(space, [], images)))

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
        """A new array of shape (width,), or (..., width) for a batch of observations."""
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
        parts = []
        for leaf in self._vector_leaves:
            flat = leaf.find_tensor(observation, count).reshape(count, -1)
            for at, (choices, first) in enumerate(zip(leaf.categories, leaf.starts, strict=True)):
                one_hot = (flat[:, at, None] == arange(first, first + choices)).astype("float32")
                # A recording cannot raise, so 0 / 0 turns a value outside the space into NaNs.
                parts.append(one_hot / one_hot.sum(axis=1, keepdims=True))
            if not leaf.categories:
                parts.append(flat)
        joined = parts[0] if len(parts) == 1 else concat(parts, axis=1)
        return joined if joined.dtype == np.float32 else joined.astype("float32")

    def _joined(self, arrays: Sequence[Array], batch: tuple[int, ...]) -> Array:
        vector = np.empty((*batch, self.width), np.float32)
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
        return _decoded(self.leaves, rows, () if pixels is None else self.images.decode(pixels))

    def decode_each(self, rows: Array, pixels: Array | None = None) -> list[Any]:
        batch = self.decode(rows, pixels)
        return [row_of(batch, at) for at in range(len(rows))]

    def decode_goals(self, rows: Array) -> Any:
        """Encoded goals (n, goal_width) as the environment would give them, with a leading axis of n."""
        return _decoded(self._goal_leaves, rows)[GOAL_KEYS[0]]
