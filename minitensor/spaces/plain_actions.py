"""Actions as float32 vectors: a Box's as numbers in [−1, 1], and the other spaces' as indices from 0.

Each class describes itself in JSON and can be rebuilt from that, so a saved policy needs no Gymnasium.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import concat, floor, where, zeros
from minitensor.random import rand
from minitensor.tensor import Tensor

EMPTY_MASK = "the action mask allows no action, though the episode has not ended"
_NO_SUCH_CHOICE = -1e9  # a score that is never the best, and whose probability is exactly 0
_MASKED = -1e30  # the score of a masked choice. It is finite, so that 0 × it is 0


def _check_numbers(vectors: Array) -> None:
    if math.isnan(np.vdot(vectors, vectors)):  # the quickest test; a NaN must never reach a motor
        raise FloatingPointError("the policy gave a NaN action: its weights have diverged")


class BoxActions:
    """Maps each dimension's [low, high] to [−1, 1], where networks and noise work."""

    space = "Box"
    choices = None
    mask_width = 0

    def __init__(self, low: Any, high: Any, dtype: str) -> None:
        self.low, self.high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        self.shape, self.dtype = self.low.shape, np.dtype(dtype)
        self.width = self.outputs = self.box_width = self.low.size
        self._centre, self._reach = (self.high + self.low) / 2, (self.high - self.low) / 2
        self._inverse_reach = 1 / np.where(self._reach > 0, self._reach, np.inf)

    def describe(self) -> dict[str, Any]:
        return {"kind": "box", "low": self.low.tolist(), "high": self.high.tolist(), "dtype": self.dtype.name}

    def summary(self) -> str:
        return f"actions from {self.low.tolist()} to {self.high.tolist()}"

    def decode(self, vectors: Array) -> Any:
        """(..., width) to (..., *shape) in the space. What lies beyond ±1 is clipped."""
        _check_numbers(vectors)
        action = self._centre + self._reach * vectors.reshape((*vectors.shape[:-1], *self.shape))
        action = np.minimum(np.maximum(action, self.low), self.high)
        return np.asarray(action if self.dtype.kind == "f" else np.rint(action), self.dtype)

    def decode_each(self, vectors: Array) -> list[Any]:
        batch = self.decode(vectors)
        return [batch[at, ...] for at in range(len(batch))]

    def decode_tensor(self, vectors: Tensor) -> Tensor:
        """`decode` in Tensor code."""
        action = vectors.reshape(len(vectors), *self.shape) * self._reach + self._centre
        action = action.clip(self.low, self.high)
        if self.dtype.kind == "f":
            return action
        rounded = floor(action + 0.5)
        is_tie = rounded - action == 0.5
        return (rounded - is_tie * (rounded % 2)).astype("int64")  # a tie goes to the even number

    def encode(self, action: Any) -> Array:
        array = np.asarray(action, np.float64)
        if array.shape != self.shape or not np.isfinite(array).all():
            raise ValueError(f"an action must be finite and of shape {self.shape}, got {action!r}")
        return self.encode_rows(array, 1).ravel()

    def encode_rows(self, actions: Any, count: int) -> Array:
        """(count, *shape) to (count, width)"""
        rows: Array = (np.reshape(actions, (count, *self.shape)) - self._centre) * self._inverse_reach
        return rows.reshape(count, self.width)

    def restricted_to(self, mask: Tensor | None) -> BoxActions:
        return self

    def best(self, output: Tensor) -> Tensor:
        return output

    def at_random(self, count: int) -> Tensor:
        return 2 * rand(count, self.width) - 1


class ChoiceActions:
    """Element i is one of counts[i] whole numbers, from starts[i] on. A network scores every choice.

    A mask has a 1 for each choice that is allowed and a 0 for the others, one element after another.
    """

    box_width = 0

    def __init__(
        self, space: str, counts: Sequence[int], starts: Sequence[int], shape: Sequence[int], dtype: str
    ) -> None:
        self.space, self.shape, self.dtype = space, tuple(shape), np.dtype(dtype)
        self.counts, self.starts = np.array(counts, np.int64), np.array(starts, np.int64)
        if not self.counts.shape == self.starts.shape == (math.prod(shape),) or min(counts, default=0) < 1:
            raise ValueError(
                f"unsupported action space: {space} of shape {self.shape}, with {counts} choices"
            )
        self.width, self.most = len(counts), max(counts)
        self.outputs = self.width * self.most
        self.mask_width = sum(counts)
        self._firsts = np.cumsum(self.counts) - self.counts  # each element's first place in a mask
        self._mask: Tensor | None = None

    @property
    def choices(self) -> ChoiceActions:
        """The discrete part of an action, which comes after its `box_width` numbers."""
        return self

    @property
    def handicaps(self) -> Array:
        """(width, most), to add to scores: an element with fewer choices leaves some outputs unused."""
        return np.where(np.arange(self.most) < self.counts[:, None], 0, _NO_SUCH_CHOICE).astype(np.float32)

    def describe(self) -> dict[str, Any]:
        choices = {"counts": self.counts.tolist(), "starts": self.starts.tolist(), "shape": list(self.shape)}
        return {"kind": "choice", "space": self.space, **choices, "dtype": self.dtype.name}

    def summary(self) -> str:
        ends = (end.reshape(self.shape).tolist() for end in (self.starts, self.starts + self.counts - 1))
        return "whole actions from {} to {}".format(*ends)

    def decode(self, vectors: Array) -> Any:
        """(..., width) to (..., *shape) in the space. One Discrete action is a scalar, so it can be a key."""
        _check_numbers(vectors)
        return (vectors + self.starts).astype(self.dtype).reshape((*vectors.shape[:-1], *self.shape))[()]

    def decode_each(self, vectors: Array) -> list[Any]:
        return list(self.decode(vectors))

    def decode_tensor(self, vectors: Tensor) -> Tensor:
        indices = vectors.astype("int64")
        return (indices + self.starts if self.starts.any() else indices).reshape(len(vectors), *self.shape)

    def encode(self, action: Any) -> Array:
        array = np.asarray(action, np.float64)
        if array.shape == self.shape:
            indices: Array = np.ravel(array) - self.starts
            if ((indices >= 0) & (indices < self.counts) & (indices == np.rint(indices))).all():
                return indices
        raise ValueError(f"the space has {self.summary()}, of shape {self.shape}; got {action!r}")

    def encode_rows(self, actions: Any, count: int) -> Array:
        """(count, *shape) to (count, width)"""
        rows: Array = np.reshape(actions, (count, self.width)) - self.starts
        if not ((rows >= 0) & (rows < self.counts)).all():
            raise ValueError(f"the space has {self.summary()}, and some actions lie outside it")
        return rows

    def restricted_to(self, mask: Tensor | None) -> ChoiceActions:
        """The same space, whose `scores`, `best` and `at_random` obey a mask (batch, mask_width), if any."""
        restricted = copy.copy(self)
        vars(restricted).update(_mask=mask)
        return restricted

    def check_mask(self, masks: Array) -> None:
        """Raise unless every row of (n, mask_width) leaves each element a choice."""
        if not np.add.reduceat(masks, self._firsts, axis=1).all():
            raise ValueError(EMPTY_MASK)

    def is_empty(self, mask: Tensor) -> Tensor:
        """`check_mask` in Tensor code: whether each row leaves some element no choice."""
        return self._allowed(mask).astype("float32").max(axis=2).min(axis=1) == 0

    def are_allowed(self, vectors: Array, masks: Array) -> bool:
        """Whether all the encoded actions (n, width) obey their masks."""
        return bool(masks[np.arange(len(masks))[:, None], self._firsts + vectors.astype(np.int64)].all())

    def first_allowed(self, mask: Array) -> list[int]:
        """An encoded action that obeys one mask."""
        return [int(flags.argmax()) for flags in np.split(mask, self._firsts[1:])]

    def _allowed(self, mask: Tensor) -> Tensor:
        """(batch, mask_width) as booleans (batch, width, most)"""
        if self.counts.min() < self.most:
            parts = []
            for first, count in zip(self._firsts.tolist(), self.counts.tolist(), strict=True):
                parts += [mask[:, first : first + count], zeros((len(mask), self.most - count), mask.dtype)]
            mask = concat(parts, axis=1)
        return mask.reshape(len(mask), self.width, self.most) != 0

    def scores(self, output: Tensor) -> Tensor:
        """(batch, outputs) as (batch, width, most)"""
        scores = output.reshape(len(output), self.width, self.most)
        if self._mask is not None:
            return where(self._allowed(self._mask), scores, _MASKED)
        return scores + self.handicaps if self.counts.min() < self.most else scores

    def best(self, output: Tensor) -> Tensor:
        """Each element's highest-scoring choice, (batch, width); a NaN if a score is one."""
        scores = self.scores(output)
        return scores.argmax(axis=2).astype(scores.dtype) + 0 * scores.max(axis=2)

    def at_random(self, count: int) -> Tensor:
        if self._mask is not None:
            return self.best(rand(count, self.outputs))
        return floor(rand(count, self.width) * self.counts.astype(np.float32))
