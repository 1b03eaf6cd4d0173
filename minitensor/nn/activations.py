"""Activation functions, each beside its derivative."""

from __future__ import annotations

from minitensor.checks import unknown
from minitensor.functions import maximum, tanh
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import Moves
from minitensor.tensor import Tensor


def check_activation(activation: str | None) -> None:
    """Raise unless it names an activation, or is None."""
    if activation not in (None, "relu", "tanh"):
        raise ValueError(f"{unknown('activation', activation, ('relu', 'tanh'))} None means no activation.")


def activate(activation: str | None, z: Tensor) -> Tensor:
    """y = activation(z)"""
    if activation == "relu":
        return maximum(z, 0)
    return tanh(z) if activation == "tanh" else z


def activation_gradient(activation: str | None, y: Tensor, dy: Tensor) -> Tensor:
    """Both derivatives follow from the output y, so the input z need not be kept."""
    if activation == "relu":
        return dy * (y > 0)
    return dy * (1 - y * y) if activation == "tanh" else dy


class _Activation(Layer):
    activation: str

    def forward(self, x: Tensor) -> Tensor:
        self.y = activate(self.activation, x)
        return self.y

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        return activation_gradient(self.activation, self.y, dy)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return activation_gradient(self.activation, self.y, dx)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ReLU(_Activation):
    """max(x, 0) as a layer of its own, for where no Linear comes just before it."""

    activation = "relu"


class Tanh(_Activation):
    """tanh(x) as a layer of its own."""

    activation = "tanh"
