"""NumPy's functions that work along axes. Each is also a method of Tensor."""

from __future__ import annotations

from typing import Any

from minitensor.backends.conversion import Axes
from minitensor.tensor import Tensor, as_tensor


def sum(x: Tensor, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum over the given axes, or over all."""
    return as_tensor(x).sum(axis, dtype, keepdims=keepdims)


def prod(x: Tensor, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product over the given axes, or over all."""
    return as_tensor(x).prod(axis, dtype, keepdims=keepdims)


def mean(x: Tensor, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean over the given axes, or over all."""
    return as_tensor(x).mean(axis, dtype, keepdims=keepdims)


def var(x: Tensor, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The sum of squared deviations from the mean, divided by n − ddof."""
    return as_tensor(x).var(axis, keepdims=keepdims, ddof=ddof)


def std(x: Tensor, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The square root of `var`."""
    return as_tensor(x).std(axis, keepdims=keepdims, ddof=ddof)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over the given axes, or over all."""
    return as_tensor(x).max(axis, keepdims=keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over the given axes, or over all."""
    return as_tensor(x).min(axis, keepdims=keepdims)


def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the largest element along an axis, or in the flattened tensor."""
    return as_tensor(x).argmax(axis, keepdims=keepdims)


def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the smallest element along an axis, or in the flattened tensor."""
    return as_tensor(x).argmin(axis, keepdims=keepdims)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element is non-zero, over the given axes or over all."""
    return as_tensor(x).any(axis, keepdims=keepdims)


def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero, over the given axes or over all."""
    return as_tensor(x).all(axis, keepdims=keepdims)


def cumsum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sums along an axis, or of the flattened tensor."""
    return as_tensor(x).cumsum(axis, dtype)


def argsort(
    x: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tensor:
    """The indices that sort along an axis, or the flattened tensor. Ties keep their order; NaNs go last."""
    return as_tensor(x).argsort(axis, kind, stable=stable)
