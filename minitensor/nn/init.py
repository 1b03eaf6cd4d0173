"""Weight initialisation, with PyTorch's names and arguments. Each function fills a tensor, and returns it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from minitensor.backends import recording, selection
from minitensor.checks import real_number, unknown
from minitensor.random import rand, randn
from minitensor.tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

Filled = TypeVar("Filled", bound=Tensor)

_FINITE = "(-inf, inf)"


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for an activation. `param` is a leaky ReLU's slope."""
    slope = 0.01 if param is None else real_number("the negative slope", param, _FINITE)
    gains = {
        "linear": 1.0,
        "conv1d": 1.0,
        "conv2d": 1.0,
        "sigmoid": 1.0,
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope * slope)),
        "selu": 3 / 4,
    }
    if nonlinearity not in gains:
        raise unknown("nonlinearity", nonlinearity, gains)
    return gains[nonlinearity]


def constant_(tensor: Filled, val: float) -> Filled:
    """Every element is `val`."""
    _check_tensor(tensor)
    tensor[...] = val
    return tensor


def zeros_(tensor: Filled) -> Filled:
    """Every element is 0."""
    return constant_(tensor, 0)


def ones_(tensor: Filled) -> Filled:
    """Every element is 1."""
    return constant_(tensor, 1)


def uniform_(tensor: Filled, a: float = 0.0, b: float = 1.0) -> Filled:
    """Uniform between `a` and `b`."""
    low = real_number("a", a, _FINITE)
    high = real_number("b", b, f"[{low}, inf)")
    tensor[...] = low + (high - low) * _draw_like(tensor, rand)
    return tensor


def normal_(tensor: Filled, mean: float = 0.0, std: float = 1.0) -> Filled:
    """Normal, with that mean and standard deviation."""
    tensor[...] = real_number("mean", mean, _FINITE) + real_number("std", std) * _draw_like(tensor, randn)
    return tensor


def xavier_uniform_(tensor: Filled, gain: float = 1.0) -> Filled:
    """Uniform, with a standard deviation of gain · √(2 / (fan_in + fan_out)) (Glorot and Bengio, 2010)."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Filled, gain: float = 1.0) -> Filled:
    """Normal, with a standard deviation of gain · √(2 / (fan_in + fan_out))."""
    return normal_(tensor, std=_xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: Filled, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Filled:
    """Uniform, with a standard deviation of gain / √fan (He et al., 2015). `a` is a leaky ReLU's slope."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Filled, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Filled:
    """Normal, with a standard deviation of gain / √fan. `mode` is "fan_in" or "fan_out"."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Filled, gain: float = 1) -> Filled:
    """`gain` times a random matrix whose rows, or columns if they are fewer, are orthonormal.

    The axes after the first count as one, so a convolution's filters are the rows (Saxe et al., 2014).
    """
    recording.refuse("call orthogonal_", "initialise weights outside it")
    _check_weight(tensor)
    gain = real_number("gain", gain, _FINITE)
    rows = len(tensor)
    columns = math.prod(tensor.shape[1:])
    tall = _draw_like(tensor, randn).numpy().reshape(max(rows, columns), min(rows, columns))
    q, r = np.linalg.qr(tall.astype(np.float64))
    q *= np.copysign(1, np.diag(r))  # QR's own signs would favour some matrices (Mezzadri, 2007)
    tensor[...] = gain * (q.T if rows < columns else q).reshape(tensor.shape)
    return tensor


def _xavier_std(weight: Tensor, gain: float) -> float:
    return real_number("gain", gain) * math.sqrt(2 / sum(_fans(weight).values()))


def _kaiming_std(weight: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(weight)
    if str(mode).lower() not in fans:
        raise unknown("mode", mode, fans)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode.lower()])


def _fans(weight: Tensor) -> dict[str, int]:
    """How many inputs feed an output, and how many outputs an input feeds, for a weight (out, in, ...)."""
    _check_weight(weight)
    outputs, inputs, *kernel = (max(length, 1) for length in weight.shape)  # an empty one needs no scale
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _draw_like(tensor: Tensor, draw: Callable[..., Tensor]) -> Tensor:
    _check_tensor(tensor)
    if tensor.dtype.kind != "f":
        raise TypeError(f"random initialisation needs a float tensor, got {tensor.dtype}")
    with selection.using(tensor.view.buffer.backend):
        return draw(tensor.shape, dtype=tensor.dtype)


def _check_tensor(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"initialisation fills a tensor, such as layer.weight; got {type(tensor).__name__}")


def _check_weight(weight: Tensor) -> None:
    _check_tensor(weight)
    if weight.ndim < 2:
        raise ValueError(
            f"this initialisation needs a weight of at least 2 axes, got shape {weight.shape}. "
            "For a bias, use zeros_"
        )
