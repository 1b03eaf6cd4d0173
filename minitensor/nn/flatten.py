"""Flatten: several axes as one."""

from __future__ import annotations

import math
import numbers

from minitensor.nn.layer import Layer, check_tensor
from minitensor.nn.tangents import Moves
from minitensor.tensor import Tensor


class Flatten(Layer):
    """Joins the axes from `start_dim` to `end_dim`, both included. By default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        for name, axis in (("start_dim", start_dim), ("end_dim", end_dim)):
            if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
                raise TypeError(f"{name} must be a whole number, got {axis!r}")
        self.start_dim = int(start_dim)
        self.end_dim = int(end_dim)

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, H, W) to (N, C · H · W), for example."""
        check_tensor(self, x)
        shape = x.shape or (1,)
        start, end = (axis + len(shape) if axis < 0 else axis for axis in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < len(shape):
            raise ValueError(
                f"{self} takes inputs whose shape has axes {self.start_dim} to {self.end_dim}, "
                f"in that order, got shape {x.shape}"
            )
        self.input_shape = x.shape
        self.output_shape = (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
        return x.reshape(self.output_shape)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """The same elements, in the input's shape."""
        return dy.reshape(self.input_shape)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return dx.reshape(self.output_shape)

    def __repr__(self) -> str:
        is_default = (self.start_dim, self.end_dim) == (1, -1)
        return "Flatten()" if is_default else f"Flatten({self.start_dim}, {self.end_dim})"
