"""NumPy's functions for making, joining and transforming tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minitensor.backends import conversion, direct, dispatch, dtypes, recording, selection
from minitensor.backends.conversion import ShapeLike
from minitensor.checks import whole_number
from minitensor.tensor import Tensor, apply, as_tensor, is_true_tensor, wrap


def empty(shape: ShapeLike, dtype: Any = "float32") -> Tensor:
    """A tensor whose values are arbitrary until they are assigned."""
    return wrap(recording.allocate(selection.current(), conversion.to_shape(shape), dtypes.parse(dtype)))


def full(shape: ShapeLike, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor filled with `fill_value`, and of its dtype unless one is given."""
    if dtype is None:
        dtype = dtypes.for_data(
            fill_value.dtype if isinstance(fill_value, Tensor) else np.asarray(fill_value).dtype
        )
    filled = empty(shape, dtype)
    filled[...] = fill_value
    return filled


def zeros(shape: ShapeLike, dtype: Any = "float32") -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype or "float32")


def ones(shape: ShapeLike, dtype: Any = "float32") -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype or "float32")


def zeros_like(tensor: Tensor) -> Tensor:
    """Zeros of the tensor's shape and dtype, on its backend."""
    return _full_like(as_tensor(tensor), 0)


def ones_like(tensor: Tensor) -> Tensor:
    """Ones of the tensor's shape and dtype, on its backend."""
    return _full_like(as_tensor(tensor), 1)


def _full_like(tensor: Tensor, value: int) -> Tensor:
    view = dispatch.allocate_like(tensor.view, tensor.shape, tensor.dtype)
    return wrap(dispatch.assign(view, value))


def arange(start: float, stop: float | None = None, step: float = 1, dtype: Any = None) -> Tensor:
    """Evenly spaced values in [start, stop), or in [0, start) if there is no `stop`."""
    return Tensor(np.arange(0, start, step) if stop is None else np.arange(start, stop, step), dtype)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    """`num` evenly spaced values in [start, stop], or in [start, stop) without the endpoint.

    The bounds may be tensors, and the values then run along a new `axis`. `retstep` gives (values, spacing).
    """
    num = whole_number("num", num, least=0)
    is_precise = any(is_true_tensor(bound) and bound.dtype == "float64" for bound in (start, stop))
    float_dtype = dtypes.FLOAT64 if is_precise else dtypes.FLOAT32
    dtype = float_dtype if dtype is None else dtypes.parse(dtype)
    start = Tensor(start, "float64")
    stop = Tensor(stop, "float64")
    step = (stop - start) / max(num - 1 if endpoint else num, 1)
    values: Tensor = arange(num, dtype="float64").reshape(num, *[1] * step.ndim) * step + start
    if endpoint and num > 1:
        values[-1] = stop
    axis = conversion.to_axis(axis, values.ndim)
    values = values.transpose(*range(1, axis + 1), 0, *range(axis + 1, values.ndim))
    values = (values if dtype.kind == "f" else floor(values)).astype(dtype)
    return (values, step.astype(dtype if dtype.kind == "f" else float_dtype)) if retstep else values


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = "float32") -> Tensor:
    """An (N, M) matrix, square by default, with ones on the k-th diagonal above the main one."""
    rows, columns = conversion.to_shape(N, N if M is None else M)
    dtype = dtypes.parse(dtype or "float32")
    return Tensor(np.eye(rows, columns, k, dtype), dtype)


def concat(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = [as_tensor(tensor) for tensor in tensors]
    if not parts:
        raise ValueError("there are no tensors to join")
    first = parts[0]
    dtype = first.dtype
    axis = conversion.to_axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part.ndim != first.ndim or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ValueError(f"cannot join shapes {first.shape} and {part.shape} along axis {axis}")
        dtype = dtypes.promote(dtype, part.dtype)
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    joined = recording.allocate(first.view.buffer.backend, shape, dtype)
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        dispatch.assign(joined.sliced([slice(None)] * axis + [slice(start, stop)]), part.view)
        start = stop
    return wrap(joined)


def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = [as_tensor(tensor) for tensor in tensors]
    if len({part.shape for part in parts}) != 1:
        raise ValueError(f"stack needs tensors of one shape, got {[part.shape for part in parts]}")
    axis = conversion.to_axis(axis, parts[0].ndim + 1)
    return concat([part[(slice(None),) * axis + (None,)] for part in parts], axis)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    like = next((value for value in (x, y) if isinstance(value, Tensor)), None)
    mask = as_tensor(condition, like)
    return apply("where", mask if mask.dtype == dtypes.BOOL else mask != 0, x, y)


def matmul(a: Any, b: Any) -> Tensor:
    """a @ b. Axes before the last two are a batch, and broadcast."""
    left = as_tensor(a, like=b if is_true_tensor(b) else None)
    return left @ as_tensor(b, like=left)


def dot(a: Any, b: Any) -> Tensor:
    """NumPy's `dot`: `*` with a scalar, and `@` with a vector or a matrix."""
    return as_tensor(a, like=b if is_true_tensor(b) else None).dot(b)


def _apply(function: str, *values: Any) -> Tensor:
    """These always give a Tensor, whether a float argument is a float or, under capture, a Number."""
    if view := direct.elementwise(function, values):
        return wrap(view)
    first, *rest = values
    return apply(function, first if any(map(is_true_tensor, values)) else as_tensor(first), *rest)


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Each element limited to [min, max]. A bound of None is no bound."""
    return as_tensor(x).clip(min, max)


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of each pair of elements."""
    return _apply("maximum", x, y)


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of each pair of elements."""
    return _apply("minimum", x, y)


def abs(x: Tensor) -> Tensor:
    """The absolute value of each element."""
    return _apply("abs", x)


def sign(x: Tensor) -> Tensor:
    """−1, 0 or 1, by the sign of each element."""
    return _apply("sign", x)


def floor(x: Tensor) -> Tensor:
    """Each element rounded down."""
    return _apply("floor", x)


def round(x: Tensor, decimals: int = 0) -> Tensor:
    """Each element rounded to that many decimal places. A half goes to the even neighbour."""
    return as_tensor(x).round(decimals)


def isnan(x: Tensor) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return x != x


def isinf(x: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return abs(x) == math.inf


def isfinite(x: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return abs(x) < math.inf


def sqrt(x: Tensor) -> Tensor:
    """The square root of each element."""
    return _apply("sqrt", x)


def exp(x: Tensor) -> Tensor:
    """e to the power of each element."""
    return _apply("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm of each element."""
    return _apply("log", x)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x), accurate for small x."""
    return _apply("log1p", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return _apply("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(−x)) for each element."""
    return _apply("sigmoid", x)


def erf(x: Tensor) -> Tensor:
    """The error function of each element."""
    return _apply("erf", x)


def sin(x: Tensor) -> Tensor:
    """The sine of each element, in radians."""
    return _apply("sin", x)


def cos(x: Tensor) -> Tensor:
    """The cosine of each element, in radians."""
    return _apply("cos", x)
