"""NumPy's operations that have no op of their own, and are made of others."""

from __future__ import annotations

import math
from collections.abc import Sequence

from minitensor.backends import recording
from minitensor.backends.dispatch import assign, copy, map_into, map_new, reshape
from minitensor.backends.dtypes import FLOAT64, INT64, Array, DType
from minitensor.backends.memory import View


def _widest(dtype: DType) -> DType:
    """The dtype in which many elements are combined, so that rounding errors do not build up."""
    return FLOAT64 if dtype.kind == "f" else INT64


def _result_dtype(dtype: DType) -> DType:
    """Floats keep their dtype, and the rest become int64, as in a sum."""
    return dtype if dtype.kind == "f" else INT64


def cumsum(x: View, axis: int) -> View:
    """The running sums along an axis, in O(log n) ops and O(n) work."""

    def part(view: View, start: int, stop: int | None = None, step: int = 2) -> View:
        return view.sliced([slice(None)] * axis + [slice(start, stop, step)])

    out = recording.allocate(x.buffer.backend, x.shape, _result_dtype(x.dtype))
    length = x.shape[axis]
    if length < 2:
        return assign(out, x)
    dtype = _widest(x.dtype)

    # The running sums of the pairs x[0] + x[1], x[2] + x[3], ... are the results at the odd positions.
    pairs = map_new(dtype, "add", dtype, part(x, 0, length - 1), part(x, 1))
    at_odd = cumsum(pairs, axis)
    assign(part(out, 1), at_odd)

    # The result at an even position is the one before it plus its own element.
    assign(part(out, 0, 1), part(x, 0, 1))
    map_into(part(out, 2), "add", dtype, part(at_odd, 0, (length - 1) // 2, 1), part(x, 2))
    return out


def prod(x: View, axes: Sequence[int]) -> View:
    """The product over `axes`, in O(log n) ops and O(n) work."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    out = recording.allocate(x.buffer.backend, shape, _result_dtype(x.dtype))
    length = math.prod(x.shape[axis] for axis in axes)
    if length == 0:
        return assign(out, 1)
    dtype = _widest(x.dtype)
    factors = reshape(copy(x.permuted([*axes, *kept]), dtype), (length, *shape))
    while length > 1:  # fold the last half onto the first. An odd one in the middle waits
        half = length // 2
        first = factors.sliced([slice(half)])
        map_into(first, "multiply", dtype, first, factors.sliced([slice(length - half, length)]))
        length -= half
    return assign(out, factors.sliced([0]))


def argsort(x: View, axis: int) -> View:
    """The indices that sort along an axis. NumPy finds them, so a replay pauses here."""

    def replace_with_order(values: Array) -> None:
        values[...] = values.argsort(axis, kind="stable")

    values = copy(x, _widest(x.dtype))  # which can hold both the values and the indices exactly
    recording.on_host(replace_with_order, values)
    return copy(values, INT64)
