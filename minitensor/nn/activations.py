"""Activation functions, each beside its derivative.

Each is a layer of its own, and also has a name that a layer's `activation=` takes. Such a layer calls
`activate_and_save` in its forward pass, and `activation_gradient` in its backward pass and its tangent.
"""

from __future__ import annotations

import math

from minitensor.checks import real_number, unknown
from minitensor.functions import erf, exp, maximum, sigmoid, tanh, where
from minitensor.nn.layer import Layer, refuse_tuple
from minitensor.nn.tangents import Moves
from minitensor.tensor import Tensor


class _Activation(Layer):
    """y = f(z) for each element, so dz = dy · f′(z)."""

    # Where f′ follows from y, which the next layer keeps anyway, z need not be kept.
    _saves_output = False

    def _function(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def activation_gradient(self, saved: Tensor, dy: Tensor, /) -> Tensor:
        raise NotImplementedError

    def activate_and_save(self, z: Tensor) -> tuple[Tensor, Tensor]:
        y = self._function(z)
        return y, (y if self._saves_output else z)

    def forward(self, x: Tensor) -> Tensor:
        refuse_tuple(self, x)
        y, self._saved = self.activate_and_save(x)
        return y

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        return self.activation_gradient(self._saved, dy)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return self.activation_gradient(self._saved, dx)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ReLU(_Activation):
    """max(x, 0) as a layer of its own, for where no Linear comes just before it."""

    _saves_output = True

    def _function(self, z: Tensor) -> Tensor:
        return maximum(z, 0)

    def activation_gradient(self, y: Tensor, dy: Tensor, /) -> Tensor:
        return dy * (y > 0)


class Tanh(_Activation):
    """tanh(x) as a layer of its own."""

    _saves_output = True

    def _function(self, z: Tensor) -> Tensor:
        return tanh(z)

    def activation_gradient(self, y: Tensor, dy: Tensor, /) -> Tensor:
        return dy * (1 - y * y)


class Sigmoid(_Activation):
    """σ(x) = 1 / (1 + exp(−x))."""

    _saves_output = True

    def _function(self, z: Tensor) -> Tensor:
        return sigmoid(z)

    def activation_gradient(self, y: Tensor, dy: Tensor, /) -> Tensor:
        return dy * y * (1 - y)


class LeakyReLU(_Activation):
    """x where x > 0, and negative_slope · x elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = real_number("negative_slope", negative_slope, "(-inf, inf)")

    def _function(self, z: Tensor) -> Tensor:
        return where(z > 0, z, self.negative_slope * z)

    def activation_gradient(self, z: Tensor, dy: Tensor, /) -> Tensor:
        return where(z > 0, dy, self.negative_slope * dy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.negative_slope})"


class ELU(_Activation):
    """x where x > 0, and alpha · (exp(x) − 1) elsewhere (Clevert et al., 2016)."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = real_number("alpha", alpha, "(-inf, inf)")

    def _function(self, z: Tensor) -> Tensor:
        # exp(z) − 1 would lose its digits near 0. It equals 2t / (1 − t), with t = tanh(z / 2).
        t = tanh(0.5 * z)
        return where(z > 0, z, 2 * self.alpha * t / (1 - t))

    def activation_gradient(self, z: Tensor, dy: Tensor, /) -> Tensor:
        return where(z > 0, dy, self.alpha * exp(z) * dy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.alpha})"


class SiLU(_Activation):
    """x · σ(x), also called swish."""

    def _function(self, z: Tensor) -> Tensor:
        return z * sigmoid(z)

    def activation_gradient(self, z: Tensor, dy: Tensor, /) -> Tensor:
        s = sigmoid(z)
        return dy * s * (1 + z * (1 - s))


class GELU(_Activation):
    """x · Φ(x), where Φ is the standard normal distribution function (Hendrycks and Gimpel, 2016).

    With `approximate="tanh"`, Φ(x) is taken as (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2.
    """

    _SCALE = math.sqrt(2 / math.pi)
    _CUBIC = 0.044715

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise unknown("value for approximate:", approximate, ("none", "tanh"))
        self.approximate = approximate

    def _cdf(self, z: Tensor) -> Tensor:
        """Φ(z)"""
        if self.approximate == "tanh":
            return 0.5 * (1 + tanh(self._SCALE * (z + self._CUBIC * z * z * z)))
        return 0.5 * (1 + erf(z * math.sqrt(0.5)))

    def _function(self, z: Tensor) -> Tensor:
        return z * self._cdf(z)

    def activation_gradient(self, z: Tensor, dy: Tensor, /) -> Tensor:
        """f′ = Φ + z Φ′"""
        cdf = self._cdf(z)
        if self.approximate == "tanh":  # Φ = (1 + tanh u) / 2, so Φ′ = 2 Φ (1 − Φ) u′
            density = 2 * self._SCALE * cdf * (1 - cdf) * (1 + 3 * self._CUBIC * z * z)
        else:
            density = exp(-0.5 * z * z) * (2 * math.pi) ** -0.5
        return dy * (cdf + z * density)

    def __repr__(self) -> str:
        argument = "approximate='tanh'" if self.approximate == "tanh" else ""
        return f"{type(self).__name__}({argument})"


# These instances never run a forward pass of their own, so every layer can share them.
_BY_NAME: dict[str, _Activation] = {
    "relu": ReLU(),
    "tanh": Tanh(),
    "sigmoid": Sigmoid(),
    "elu": ELU(),
    "gelu": GELU(),
    "silu": SiLU(),
    "leaky_relu": LeakyReLU(),
}
ACTIVATION_NAMES = tuple(_BY_NAME)


def check_activation(activation: str | None) -> None:
    """Raise unless it names an activation, or is None."""
    if activation is not None and activation not in ACTIVATION_NAMES:
        raise ValueError(f"{unknown('activation', activation, ACTIVATION_NAMES)} None means no activation.")


def activation_layer(activation: str) -> Layer:
    """A new layer that computes the named activation."""
    check_activation(activation)
    return type(_BY_NAME[activation])()


def activate_and_save(activation: str | None, z: Tensor) -> tuple[Tensor, Tensor | None]:
    """y = activation(z), and what to save for `activation_gradient`: y, z or nothing."""
    if activation is None:
        return z, None
    return _BY_NAME[activation].activate_and_save(z)


def activation_gradient(activation: str | None, saved: Tensor | None, dy: Tensor) -> Tensor:
    """dz = dy · activation′(z), given what `activate_and_save` saved."""
    if activation is None or saved is None:
        return dy
    return _BY_NAME[activation].activation_gradient(saved, dy)
