"""Observations as flat float32 vectors.

Their layout describes itself in JSON and can be rebuilt from that, so a saved policy needs no Gymnasium.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import arange, concat
from minitensor.tensor import Tensor

GOAL_KEYS = ("desired_goal", "achieved_goal")


@dataclass
class Leaf:
    """One array within an observation. Categories are one-hot encoded; anything else is flattened."""

    path: list[str | int]  # keys from the observation down to the array
    shape: list[int]
    dtype: str
    categories: list[int]  # each element's number of categories; empty unless it is categorical
    starts: list[int]  # each element's first category

    def __post_init__(self) -> None:
        self.width = sum(self.categories) or math.prod(self.shape)
        self.name = "observation" + "".join(f"[{key!r}]" for key in self.path)

    def part_of(self, observation: Any) -> Any:
        """What lies at this leaf's path in `observation`."""
        try:
            for key in self.path:
                observation = observation[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{self.name} is missing, though the observation space has it") from None
        return observation

    def find(self, observation: Any) -> Array:
        """`part_of`, as an array of numbers."""
        return self._numbers(self.part_of(observation))

    def find_each(self, observations: Sequence[Any]) -> Array:
        """`find` for each observation, stacked: (n, *shape)."""
        if not self.path:
            return self._numbers(observations)
        return self._numbers([self.part_of(observation) for observation in observations])

    def _numbers(self, part: Any) -> Array:
        array = np.asarray(part)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{self.name} must hold numbers, got {type(part).__name__}")
        return array

    def encode(self, array: Array, out: Array) -> None:
        """array (..., *shape) into out (..., width)"""
        if array.shape != (*out.shape[:-1], *self.shape):
            raise ValueError(f"{self.name} has shape {array.shape}, but its space has {tuple(self.shape)}")
        flat = array.reshape(*out.shape[:-1], math.prod(self.shape))
        if not self.categories:
            out[...] = flat
            return
        index = flat.astype(np.int64) - self.starts
        if ((index < 0) | (index >= self.categories)).any():
            raise ValueError(f"{self.name} is {array}, which is outside its space")
        out[...] = 0
        first_columns = np.cumsum(self.categories) - self.categories
        np.put_along_axis(out, first_columns + index, 1, axis=-1)

    def decode(self, rows: Array) -> Array:
        """rows (n, width) to (n, *shape), in the space's dtype"""
        if self.categories:
            parts = np.split(rows, np.cumsum(self.categories)[:-1], axis=1)
            rows = np.stack([part.argmax(axis=1) for part in parts], axis=1) + self.starts
        return rows.astype(self.dtype).reshape(len(rows), *self.shape)


def is_a(space: Any, *kinds: str) -> bool:
    """By class name, so that agents work where Gymnasium is not installed."""
    return any(base.__name__ in kinds for base in type(space).__mro__)


def _leaves(space: Any, path: list[str | int]) -> Iterator[Leaf]:
    if is_a(space, "Dict", "Tuple"):
        parts = space.items() if is_a(space, "Dict") else enumerate(space)
        for key, part in parts:
            yield from _leaves(part, [*path, key])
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
    yield Leaf(path, [int(length) for length in space.shape or ()], str(space.dtype), counts, starts)


def _decoded(leaves: Sequence[Leaf], rows: Array) -> Any:
    """Vectors (n, width) as nested arrays. A Tuple comes back as a dict with the keys 0, 1…"""
    root: dict[Any, Any] = {}
    start = 0
    for leaf in leaves:
        path = ["", *leaf.path]  # under one more key, so that a bare array needs no special case
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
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
    The last two are empty unless the space has both goals.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        desired, achieved = ([leaf for leaf in leaves if leaf.path[:1] == [key]] for key in GOAL_KEYS)
        if not (desired and achieved):
            desired = achieved = []
        self._goal_leaves = desired
        self.goal_width = sum(leaf.width for leaf in desired)
        achieved_width = sum(leaf.width for leaf in achieved)
        if self.goal_width != achieved_width:
            raise ValueError(
                f"desired_goal has {self.goal_width} numbers and achieved_goal {achieved_width}: "
                "the two must have the same space"
            )
        goals = desired + achieved
        self.leaves = [leaf for leaf in leaves if leaf not in goals] + goals
        ends = np.cumsum([0, *(leaf.width for leaf in self.leaves)]).tolist()
        self._columns = [slice(start, stop) for start, stop in pairwise(ends)]  # each leaf's
        self.width: int = ends[-1]
        if not self.width:
            raise ValueError("the observation space is empty")
        self.proper = slice(0, self.width - 2 * self.goal_width)
        self.desired = slice(self.proper.stop, self.width - self.goal_width)
        self.achieved = slice(self.desired.stop, self.width)

    @classmethod
    def of(cls, space: Any) -> Observations:
        return cls(list(_leaves(space, [])))

    @classmethod
    def from_description(cls, description: Sequence[Mapping[str, Any]]) -> Observations:
        return cls([Leaf(**leaf) for leaf in description])

    def describe(self) -> list[dict[str, Any]]:
        return [asdict(leaf) for leaf in self.leaves]

    def summary(self) -> str:
        def extent(leaf: Leaf) -> str:
            spans = [
                f"{first}..{first + n - 1}" for first, n in zip(leaf.starts, leaf.categories, strict=True)
            ]
            return f"in {' × '.join(spans)}" if spans else str(tuple(leaf.shape))

        return ", ".join(f"{leaf.name} {extent(leaf)}" for leaf in self.leaves)

    def encode(self, observation: Any) -> Array:
        """A new array of shape (width,), or (..., width) for a batch of observations."""
        arrays = [leaf.find(observation) for leaf in self.leaves]
        batch_dims = max(arrays[0].ndim - len(self.leaves[0].shape), 0)
        return self._joined(arrays, arrays[0].shape[:batch_dims])

    def encode_one(self, observation: Any) -> Array:
        vector = self.encode(observation)
        if vector.ndim != 1:
            raise ValueError(f"expected one observation ({self.summary()}), got a batch")
        return vector

    def encode_each(self, observations: Sequence[Any]) -> Array:
        """A list of single observations, as (n, width)."""
        try:
            arrays = [leaf.find_each(observations) for leaf in self.leaves]
            return self._joined(arrays, (len(observations),))
        except (TypeError, ValueError):  # encode them singly, so that the error describes one observation
            return np.array([self.encode_one(one) for one in observations])

    def encode_tensor(self, observation: Any, count: int) -> Tensor:
        """`encode` in Tensor code, for a batch of `count` observations: (count, width)."""
        parts = []
        for leaf in self.leaves:
            part = leaf.part_of(observation)
            shape = (count, *leaf.shape)
            if not isinstance(part, Tensor) or part.shape != shape:
                given = (
                    f"has shape {part.shape}" if isinstance(part, Tensor) else f"is a {type(part).__name__}"
                )
                raise ValueError(f"{leaf.name} {given}, but {count} copies of its space need {shape}")
            flat = part.reshape(count, -1)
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
        for leaf, array, columns in zip(self.leaves, arrays, self._columns, strict=True):
            leaf.encode(array, vector[..., columns])
        # The dot product is the quicker test, but it can overflow on finite values.
        if not (math.isfinite(np.vdot(vector, vector)) or np.isfinite(vector).all()):
            parts = zip(self.leaves, self._columns, strict=True)
            name = next(leaf.name for leaf, columns in parts if not np.isfinite(vector[..., columns]).all())
            raise ValueError(f"{name} holds a NaN, an infinity or a number too large for float32")
        return vector

    @property
    def rounds_goals(self) -> bool:
        """Whether the goals have more digits than float32 keeps."""
        return any(
            not leaf.categories and not np.can_cast(leaf.dtype, "float32") for leaf in self._goal_leaves
        )

    def exact_goals(self, observations: Sequence[Any]) -> Array:
        """The goals' columns of `encode_each`, in float64: (n, 2 × goal_width)."""
        vectors = np.empty((len(observations), self.width))
        for leaf, columns in zip(self.leaves, self._columns, strict=True):
            if columns.start >= self.desired.start:
                leaf.encode(leaf.find_each(observations), vectors[:, columns])
        return vectors[:, self.desired.start :]

    def decode(self, rows: Array) -> Any:
        """Vectors (n, width) as one observation whose arrays have a leading axis of n."""
        return _decoded(self.leaves, rows)

    def decode_each(self, rows: Array) -> list[Any]:
        batch = self.decode(rows)
        return [row_of(batch, at) for at in range(len(rows))]

    def decode_goals(self, rows: Array) -> Any:
        """Encoded goals (n, goal_width) as the environment would give them, with a leading axis of n."""
        return _decoded(self._goal_leaves, rows)[GOAL_KEYS[0]]
