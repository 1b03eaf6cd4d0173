"""From what a user passes (lists, arrays, shapes, axes) to what the ops take."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.backends import dtypes
from minitensor.backends.dtypes import Array, DType
from minitensor.backends.memory import Shape

ShapeLike = int | Sequence[int]
Axes = int | Sequence[int] | None


def to_numpy(data: Any) -> Array:
    """Lists, or any library's array, as a NumPy array. It may share memory with `data`."""
    if hasattr(data, "__cuda_array_interface__"):  # CuPy's and PyTorch's refuse np.asarray
        data = np.from_dlpack(data, device="cpu")
    elif hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        data = np.from_dlpack(data)
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"cannot make a tensor from rows of different lengths: {error}") from None


def to_array(data: Any, dtype: DType | None = None) -> Array:
    """Host data in one of our dtypes. It may share memory with `data`."""
    array = to_numpy(data)
    default = dtypes.for_data(array.dtype)
    if array.dtype == np.uint64 and dtype is None and (array >> 63).any():
        raise ValueError("the data holds integers too large for int64")
    return array.astype(default if dtype is None else dtype, copy=False)


def integers(values: Sequence[Any]) -> tuple[int, ...]:
    """Takes both f(2, 3) and f((2, 3))."""
    if len(values) == 1 and type(values[0]) is not int and np.iterable(values[0]):
        values = tuple(values[0])
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"a shape or a list of axes holds whole numbers, got {tuple(values)}") from None


def to_shape(*lengths: Any) -> Shape:
    shape = integers(lengths)
    if any(length < 0 for length in shape):
        raise ValueError(f"a shape cannot hold a negative length, got {shape}")
    return shape


@functools.lru_cache(maxsize=1024)
def infer_shape(wanted: Shape, current: Shape) -> Shape:
    """`wanted` with its -1 filled in, so that it holds as many elements as `current`."""
    size = math.prod(current)
    known = -math.prod(wanted)  # the product of the other lengths, if exactly one is -1
    shape = wanted
    if wanted.count(-1) == 1 and known > 0:
        shape = tuple(size // known if length == -1 else length for length in wanted)
    if math.prod(shape) != size or any(length < 0 for length in shape):
        raise ValueError(f"cannot reshape a tensor of shape {current} to {wanted}")
    return shape


@functools.cache
def _all_axes(ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim))


def to_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Non-negative axes in the order given; None means all."""
    if axes is None:
        return _all_axes(ndim)
    if type(axes) is int and 0 <= axes < ndim:
        return (axes,)
    given = integers([axes])
    if any(not -ndim <= axis < ndim for axis in given):
        raise ValueError(f"axis {axes} is out of range for a tensor of {ndim} dimensions")
    resolved = tuple(axis % ndim for axis in given)
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"axes {given} name one axis twice")
    return resolved


def to_axis(axis: int, ndim: int) -> int:
    """One non-negative axis."""
    if not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be one whole number here, got {axis!r}")
    return to_axes(axis, ndim)[0]


def with_ones_at(shape: Shape, axes: Sequence[int]) -> Shape:
    """The shape of a reduction over `axes` that keeps them."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
