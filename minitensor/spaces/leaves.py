"""One array within an observation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.tensor import Tensor


@dataclass
class Leaf:
    """Categories are one-hot encoded, and an image is kept apart. Anything else is flattened."""

    path: list[str | int]  # keys from the observation down to the array
    shape: list[int]
    dtype: str
    categories: list[int]  # each element's number of categories; empty unless it is categorical
    starts: list[int]  # each element's first category
    image: dict[str, Any] = field(default_factory=dict)  # an image's `channels_last`, `is_bytes` and `scale`

    def __post_init__(self) -> None:
        self.width = sum(self.categories) or math.prod(self.shape)
        self.name = "observation" + "".join(f"[{key!r}]" for key in self.path)

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "image" or value}

    @property
    def planes(self) -> tuple[int, int, int]:
        """An image's channels, height and width. The frames of a stack count as channels."""
        height, width = self.shape[-3:-1] if self.image["channels_last"] else self.shape[-2:]
        return math.prod(self.shape) // (height * width), height, width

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

    def find_tensor(self, observation: Any, count: int) -> Tensor:
        """`part_of` a batch of tensors: (count, *shape)."""
        part = self.part_of(observation)
        shape = (count, *self.shape)
        if not isinstance(part, Tensor) or part.shape != shape:
            given = f"has shape {part.shape}" if isinstance(part, Tensor) else f"is a {type(part).__name__}"
            raise ValueError(f"{self.name} {given}, but {count} copies of its space need {shape}")
        return part

    def check_shape(self, array: Array, batch: tuple[int, ...]) -> None:
        if array.shape != (*batch, *self.shape):
            raise ValueError(f"{self.name} has shape {array.shape}, but its space has {tuple(self.shape)}")

    def _numbers(self, part: Any) -> Array:
        array = np.asarray(part)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{self.name} must hold numbers, got {type(part).__name__}")
        return array

    def encode(self, array: Array, out: Array) -> None:
        """array (..., *shape) into out (..., width)"""
        self.check_shape(array, out.shape[:-1])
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
