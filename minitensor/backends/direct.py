"""The direct route for eager code on the host: from views straight to NumPy, with no op in between.

On small tensors, building and checking an op takes ten times as long as the arithmetic. Each function here
gives what the op would, or returns None and changes nothing. The caller then emits the op, which handles
every case and words every error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.backends import dtypes, promotion, reference
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import BOOL, FLOAT32, FLOAT64, Array, DType
from minitensor.backends.memory import Buffer, View, row_major_strides
from minitensor.backends.recording import active, merged_sources, undo_log
from minitensor.backends.reference import without_warnings

_NUMPY_REFUSES = (ValueError, TypeError, OverflowError)
_MOST_AXES = 3  # with more, a view may be channels-last, and the result's layout would depend on that

_REDUCTIONS: dict[tuple[str, DType], Callable[..., Any]] = {
    ("sum", FLOAT32): lambda x, axes: np.asarray(np.add.reduce(x, axes, FLOAT64), FLOAT32),  # as the op does
    ("sum", FLOAT64): np.add.reduce,
    **{("max", dtype): np.maximum.reduce for dtype in dtypes.ALL},
    **{("min", dtype): np.minimum.reduce for dtype in dtypes.ALL},
}


def elementwise(function: str, values: Sequence[Any], out: View | None = None) -> View | None:
    """A map function of tensors and Python numbers. `out`, if given, is the first tensor's view."""
    if active() is not None:
        return None
    backend = None
    sources = None
    call: list[Any] = [None]  # the kernel, then its arguments
    signature: list[Any] = [function]
    for value in values:
        view = getattr(value, "view", None)
        if type(view) is not View:
            call.append(value)
            signature.append(type(value))
            continue
        buffer = view.buffer
        array = view.array
        if array is None and (array := view.keep_array()) is None:
            return None
        if value.is_stand_in or array.ndim > _MOST_AXES:
            return None
        if backend is not None and backend is not buffer.backend:
            return None
        backend = buffer.backend
        if buffer.sources:
            sources = merged_sources(sources, buffer.sources) if sources else buffer.sources
        call.append(array)
        signature.append(buffer.dtype)
    kernel = call[0] = _map_kernel(*signature)
    if kernel is None or backend is None:
        return None
    try:
        if out is None:
            return _new_view(backend, without_warnings().run(*call), sources)
        if type(kernel) is not np.ufunc or undo_log() is not None:
            return None
        call.append(out.array)
        without_warnings().run(*call)
    except _NUMPY_REFUSES:
        return None
    if sources and out.buffer.write_flag is None:
        out.buffer.sources = sources
    return out


@functools.cache
def _map_kernel(function: str, *kinds: Any) -> Callable[..., Any] | None:
    """What computes `function` from operands of these dtypes and number types."""
    if not all(isinstance(kind, np.dtype) or kind in (bool, int, float) for kind in kinds):
        return None
    names = tuple(kind.char if isinstance(kind, np.dtype) else kind.__name__ for kind in kinds)
    result, dtype = promotion.map_dtypes(function, names)
    dtype = dtypes.arithmetic(dtype)
    compute = reference.numpy_function(function)
    if isinstance(compute, np.ufunc) and _numpys_dtypes(compute, kinds) == (*[dtype] * len(kinds), result):
        return compute
    return lambda *inputs: np.array(compute(*[np.asarray(x, dtype) for x in inputs]), result, order="C")


def _numpys_dtypes(ufunc: np.ufunc, kinds: Sequence[Any]) -> tuple[DType, ...] | None:
    """The dtypes that NumPy would give the inputs and the result. Where they are ours, its ufunc will do."""
    try:
        return ufunc.resolve_dtypes((*[BOOL if kind is bool else kind for kind in kinds], None))
    except TypeError:
        return None


def assign(out: View, source: View | float) -> View | None:
    """out[...] = source"""
    target = _array(out, out.buffer.backend)
    if target is None or undo_log() is not None:
        return None
    if type(source) is int and 0 <= source <= 1:  # a flag, or zeros: every dtype holds it
        target.fill(source)
        return out
    values: Array | float | None
    if not isinstance(source, View):
        values = source
    elif source.buffer is out.buffer or (values := _array(source, out.buffer.backend)) is None:
        return None  # some versions of NumPy mishandle an overlap
    try:
        without_warnings().run(target.__setitem__, ..., values)
    except _NUMPY_REFUSES:
        return None
    if isinstance(source, View) and source.buffer.sources and out.buffer.write_flag is None:
        out.buffer.sources = merged_sources(out.buffer.sources, source.buffer.sources)
    return out


def matmul(a: View, b: View) -> View | None:
    """a @ b, for floats of one dtype: two matrices, or a batch of pairs."""
    backend = a.buffer.backend
    left = _array(a, backend)
    right = _array(b, backend)
    dtype = a.buffer.dtype
    if left is None or right is None or dtype is not b.buffer.dtype or dtype.kind != "f":
        return None
    is_batch_of_rows = left.ndim > 2 and right.ndim == 2  # the op makes it one product, and NumPy many
    if left.ndim < 2 or right.ndim < 2 or is_batch_of_rows:
        return None
    try:
        product = without_warnings().run(np.matmul, left, right)
    except _NUMPY_REFUSES:
        return None
    return _new_view(backend, product, merged_sources(a.buffer.sources, b.buffer.sources))


def reduce(function: str, view: View, axes: tuple[int, ...]) -> View | None:
    """A row-major view reduced over `axes`."""
    buffer = view.buffer
    array = _array(view, buffer.backend)
    kernel = _REDUCTIONS.get((function, buffer.dtype))
    if array is None or kernel is None or not array.size or not array.flags.c_contiguous:
        return None
    return _new_view(buffer.backend, without_warnings().run(kernel, array, axes), buffer.sources)


def _array(view: View, backend: Backend) -> Array | None:
    """The view's NumPy array, if work on `backend` may use it now."""
    if active() is not None or view.buffer.backend is not backend:
        return None
    array = view.array
    return view.keep_array() if array is None else array


def _new_view(backend: Backend, values: Any, sources: Mapping[int, int] | None) -> View:
    """A view whose buffer is NumPy's fresh result."""
    array = np.asarray(values, None, "C")  # `values` may be a NumPy scalar, or transposed like its operands
    buffer = Buffer(backend, array.size, array.dtype, None, array)
    if sources:
        buffer.sources = sources
    if log := undo_log():
        log.exempt.add(id(buffer))
    shape = array.shape
    view = tuple.__new__(View, (buffer, shape, row_major_strides(shape), 0))  # faster than View(...)
    view.array = array
    return view
