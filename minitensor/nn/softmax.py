"""Softmax, and its logarithms. Each takes the largest element out first, so that exp cannot overflow."""

from __future__ import annotations

import math

from minitensor.backends.conversion import Axes
from minitensor.functions import exp, log, where
from minitensor.tensor import Tensor, as_tensor


def _as_floats(x: Tensor) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype.kind == "f" else x.astype("float32")


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """exp(x) / Σ exp(x) along `axis`. An element of −inf gets 0, and a row of nothing else gets NaN."""
    x = _as_floats(x)
    weights = exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """x − log Σ exp(x) along `axis`. It stays finite where `softmax` would round to 0."""
    x = _as_floats(x)
    shifted = x - x.max(axis, keepdims=True)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log Σ exp(x) over the given axes, or over all. A row of nothing but −inf gives −inf."""
    x = _as_floats(x)
    largest = x.max(axis, keepdims=True)
    shift = where(abs(largest) < math.inf, largest, 0)  # inf − inf would be NaN
    total = exp(x - shift).sum(axis, keepdims=keepdims)
    return log(total) + shift.reshape(total.shape)
