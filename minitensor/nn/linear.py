"""The fully connected layer."""

from __future__ import annotations

from typing import Any

from minitensor.checks import whole_number
from minitensor.nn.activations import activate_and_save, activation_gradient, check_activation
from minitensor.nn.layer import Layer, check_input
from minitensor.nn.tangents import Moves
from minitensor.parameter import Parameter
from minitensor.random import rand
from minitensor.tensor import Tensor


class Linear(Layer):
    """y = activation(x Wᵀ + b), over the last axis.

    `activation` is None, "relu", "tanh", "sigmoid", "elu", "gelu", "silu" or "leaky_relu".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str | None = None,
        *,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        if isinstance(activation, bool):
            raise ValueError(f"Linear's third argument is the activation: write bias={activation}")
        check_activation(activation)
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.activation = activation
        bound = self.in_features**-0.5
        self.weight = Parameter((2 * rand(out_features, in_features, dtype=dtype) - 1) * bound, dtype)
        """(out_features, in_features). It starts uniform in ±1/√in_features, as the bias does."""
        self.bias: Parameter | Any = None
        """(out_features,), or None with `bias=False`."""
        if bias:
            self.bias = Parameter((2 * rand(out_features, dtype=dtype) - 1) * bound, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """(..., in_features) to (..., out_features)."""
        check_input(self, x, self.in_features, self.weight)
        self.x = x if x.ndim == 2 else x.reshape(-1, self.in_features)  # (batch, in)
        z = self.x @ self.weight.T  # (batch, out)
        if self.bias is not None:
            z = z + self.bias
        y, self._saved = activate_and_save(self.activation, z)
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], self.out_features)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """With dz the gradient before the activation: dW = dzᵀ x, db = Σ dz and dx = dz W."""
        rows = dy if dy.ndim == 2 else dy.reshape(-1, self.out_features)  # (batch, out)
        dz = activation_gradient(self.activation, self._saved, rows)
        if parameters:
            self.weight.grad += dz.T @ self.x  # (out, in)
            if self.bias is not None:
                self.bias.grad += dz.sum(axis=0)  # (out,)
        dx = dz @ self.weight  # (batch, in)
        return dx if dy.ndim == 2 else dx.reshape(*dy.shape[:-1], self.in_features)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        from_input = dx.reshape(self.x.shape) @ self.weight.T  # (batch, out)
        from_parameters = self.x @ moves[id(self.weight)].T
        if self.bias is not None:
            from_parameters = from_parameters + moves[id(self.bias)]
        dy = activation_gradient(self.activation, self._saved, from_input + from_parameters)
        return dy.reshape(*dx.shape[:-1], self.out_features)

    def __repr__(self) -> str:
        activation = f", {self.activation!r}" if self.activation else ""
        bias = ", bias=False" if self.bias is None else ""
        return f"Linear({self.in_features}, {self.out_features}{activation}{bias})"
