"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.checks import real_number, whole_number
from minitensor.functions import ones, sqrt, zeros
from minitensor.nn.layer import Layer, check_input
from minitensor.nn.tangents import Moves
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor


class LayerNorm(Layer):
    """Shifts and scales the last axis to mean 0 and variance 1, then by a learnt weight and bias."""

    def __init__(self, features: int | Sequence[int], eps: float = 1e-5, *, dtype: Any = None) -> None:
        if isinstance(features, list | tuple):
            if len(features) != 1:
                raise ValueError(
                    f"LayerNorm normalises only the last axis, got the shape {features}: join the axes with "
                    "Flatten first"
                )
            features = features[0]
        self.features = whole_number("features", features)
        self.eps = real_number("eps", eps)
        self.weight = Parameter(ones(self.features), dtype)
        """(features,). It starts at 1."""
        self.bias = Parameter(zeros(self.features), dtype)
        """(features,). It starts at 0."""

    def forward(self, x: Tensor) -> Tensor:
        """(..., features) to (..., features)."""
        check_input(self, x, self.features, self.weight)
        centred = x - x.mean(axis=-1, keepdims=True)
        self.inverse_std = 1 / sqrt((centred * centred).mean(axis=-1, keepdims=True) + self.eps)  # (..., 1)
        self.unit = centred * self.inverse_std  # (..., features)
        return self.unit * self.weight + self.bias

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """x reaches y directly, through the mean and through the variance."""
        if parameters:
            batch_axes = range(dy.ndim - 1)
            self.weight.grad += (dy * self.unit).sum(axis=batch_axes)
            self.bias.grad += dy.sum(axis=batch_axes)
        d_unit = dy * self.weight
        through_mean = d_unit.mean(axis=-1, keepdims=True)
        through_variance = self.unit * (d_unit * self.unit).mean(axis=-1, keepdims=True)
        return (d_unit - through_mean - through_variance) * self.inverse_std

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        along_unit = self.unit * (dx * self.unit).mean(axis=-1, keepdims=True)
        d_unit = (dx - dx.mean(axis=-1, keepdims=True) - along_unit) * self.inverse_std
        return d_unit * self.weight + self.unit * moves[id(self.weight)] + moves[id(self.bias)]

    def __repr__(self) -> str:
        return f"LayerNorm({self.features})"
