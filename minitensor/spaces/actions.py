"""Actions as float32 vectors: a Box's as numbers in [−1, 1], and the other spaces' as indices from 0.

Each class describes itself in JSON and can be rebuilt from that, so a saved policy needs no Gymnasium.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import floor
from minitensor.random import rand
from minitensor.spaces.observations import is_a
from minitensor.tensor import Tensor

_NO_SUCH_CHOICE = -1e9  # a score that is never the best, and whose probability is exactly 0
_HUGE_RANGE = 1e5  # bounds this far apart nearly always stand for "unbounded"
_HOW_TO_BOUND = (
    "Give the range in which useful actions lie, as in action_space = Box(-2.0, 2.0, shape), or wrap the "
    "environment: gymnasium.wrappers.TransformAction(env, lambda action: action, Box(-2.0, 2.0, shape))"
)


def _check_numbers(vectors: Array) -> None:
    if math.isnan(np.vdot(vectors, vectors)):  # the quickest test; a NaN must never reach a motor
        raise FloatingPointError("the policy gave a NaN action: its weights have diverged")


class BoxActions:
    """Maps each dimension's [low, high] to [−1, 1], where networks and noise work."""

    space = "Box"

    def __init__(self, low: Any, high: Any, dtype: str) -> None:
        self.low, self.high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        self.shape, self.dtype = self.low.shape, np.dtype(dtype)
        self.width = self.outputs = self.low.size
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

    def best(self, output: Tensor) -> Tensor:
        return output

    def at_random(self, count: int) -> Tensor:
        return 2 * rand(count, self.width) - 1


class ChoiceActions:
    """Element i is one of counts[i] whole numbers, from starts[i] on. A network scores every choice."""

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

    def scores(self, output: Tensor) -> Tensor:
        """(batch, outputs) as (batch, width, most)"""
        scores = output.reshape(len(output), self.width, self.most)
        return scores + self.handicaps if self.counts.min() < self.most else scores

    def best(self, output: Tensor) -> Tensor:
        """Each element's highest-scoring choice, (batch, width); a NaN if a score is one."""
        scores = self.scores(output)
        return scores.argmax(axis=2).astype(scores.dtype) + 0 * scores.max(axis=2)

    def at_random(self, count: int) -> Tensor:
        return floor(rand(count, self.width) * self.counts.astype(np.float32))


Actions = BoxActions | ChoiceActions


def _check_bounds(space: Any) -> None:
    """Agents explore and act across the whole of a Box, so its bounds must be the real ones."""
    if not space.low.size:
        raise ValueError(
            f"unsupported action space {space!r}: it needs a dimension or more, with finite bounds"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        widest = np.max(np.subtract(space.high, space.low, dtype=np.float64))
    if not np.isfinite(widest):
        raise ValueError(f"unsupported action space {space!r}: it needs finite bounds. {_HOW_TO_BOUND}")
    if widest >= _HUGE_RANGE:
        warnings.warn(
            f"the action space {space!r} spans {widest:g}. Agents spread their actions over all of that, so "
            f'if its bounds stand for "unbounded", nothing will be learnt. {_HOW_TO_BOUND}',
            stacklevel=1,  # so that it is shown once, whoever asks
        )


def actions_of(space: Any) -> Actions:
    if is_a(space, "Box"):
        _check_bounds(space)
        return BoxActions(space.low, space.high, str(space.dtype))
    if is_a(space, "MultiBinary"):
        size = math.prod(space.shape)
        return ChoiceActions("MultiBinary", [2] * size, [0] * size, space.shape, str(space.dtype))
    for kind, counts in (("Discrete", "n"), ("MultiDiscrete", "nvec")):
        if is_a(space, kind):
            choices = np.ravel(getattr(space, counts)).tolist(), np.ravel(space.start).tolist()
            return ChoiceActions(kind, *choices, space.shape, str(space.dtype))
    raise TypeError(
        f"unsupported action space {space!r}. Use a Gymnasium Box, Discrete, MultiDiscrete or MultiBinary"
    )


def actions_described(description: Mapping[str, Any]) -> Actions:
    fields = dict(description)
    actions: Actions = {"box": BoxActions, "choice": ChoiceActions}[fields.pop("kind")](**fields)
    return actions
