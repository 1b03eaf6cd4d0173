"""The fully connected layer."""

from __future__ import annotations

from typing import Any

from minitensor.checks import whole_number
from minitensor.nn.activations import activate, activation_gradient, check_activation
from minitensor.nn.layer import Layer, check_input
from minitensor.nn.tangents import Moves
from minitensor.parameter import Parameter
from minitensor.random import rand
from minitensor.tensor import Tensor


class Linear(Layer):
    """y = activation(x Wᵀ + b), over the last axis. `activation` is None, "relu" or "tanh"."""

    def __init__(
        self, in_features: int, out_features: int, activation: str | None = None, *, dtype: Any = None
    ) -> None:
        check_activation(activation)
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.activation = activation
        bound = self.in_features**-0.5
        self.weight = Parameter((2 * rand(out_features, in_features, dtype=dtype) - 1) * bound, dtype)
        """(out_features, in_features). It starts uniform in ±1/√in_features, as the bias does."""
        self.bias = Parameter((2 * rand(out_features, dtype=dtype) - 1) * bound, dtype)
        """(out_features,)"""

    def forward(self, x: Tensor) -> Tensor:
        """(..., in_features) to (..., out_features)."""
        check_input(self, x, self.in_features, self.weight)
        self.x = x.reshape(-1, self.in_features)  # (batch, in)
        y = activate(self.activation, self.x @ self.weight.T + self.bias)  # (batch, out)
        self.y = y if self.activation else None
        return y.reshape(*x.shape[:-1], self.out_features)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """With dz the gradient before the activation: dW = dzᵀ x, db = Σ dz and dx = dz W."""
        dz = dy.reshape(-1, self.out_features)  # (batch, out)
        if self.y is not None:
            dz = activation_gradient(self.activation, self.y, dz)
        if parameters:
            self.weight.grad += dz.T @ self.x  # (out, in)
            self.bias.grad += dz.sum(axis=0)  # (out,)
        dx = dz @ self.weight  # (batch, in)
        return dx.reshape(*dy.shape[:-1], self.in_features)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        dz = dx @ self.weight.T + (self.x @ moves[id(self.weight)].T + moves[id(self.bias)])  # (batch, out)
        return dz if self.y is None else activation_gradient(self.activation, self.y, dz)

    def __repr__(self) -> str:
        activation = f", {self.activation!r}" if self.activation else ""
        return f"Linear({self.in_features}, {self.out_features}{activation})"
