"""From NumPy-style operations on any views to ops that keep the contract in `ops.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from minitensor.backends import direct, dtypes, recording
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import INT64, Array, DType
from minitensor.backends.memory import CHANNELS_FIRST, CHANNELS_LAST, Shape, View
from minitensor.backends.ops import Op, Operand
from minitensor.backends.recording import allocate, constant, emit, identity
from minitensor.backends.row_kernel import MOST_OPERANDS, RowKernel


@functools.lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def allocate_like(view: View, shape: Shape, dtype: DType) -> View:
    """Uninitialised memory that is channels-last if `view` is, and row-major otherwise."""
    if not view.channels_last:
        return allocate(view.buffer.backend, shape, dtype)
    n, c, h, w = shape
    return allocate(view.buffer.backend, (n, h, w, c), dtype).permuted(CHANNELS_FIRST)


def _with_channels_last(view: View) -> View:
    """An operand that broadcasts to (N, C, H, W), as one that broadcasts to (N, H, W, C)."""
    missing_axes = [None] * (4 - len(view.shape))
    return view.sliced(missing_axes).permuted(CHANNELS_LAST) if view.shape else view


def map_into(out: View, function: str, dtype: DType, *inputs: Operand) -> View:
    """out = function(inputs), computed in `dtype`. Inputs may overlap `out` in any way."""
    inputs = tuple(
        copy(x) if isinstance(x, View) and x.buffer is out.buffer and x != out else x for x in inputs
    )
    target = out
    if out.channels_last:  # kernels are fastest when the axes come in the order of memory
        target = _with_channels_last(out)
        inputs = tuple(_with_channels_last(x) if isinstance(x, View) else x for x in inputs)
    emit(Op("map", function, dtypes.arithmetic(dtype), (target,), inputs))
    return out


def map_new(result: DType, function: str, dtype: DType, *inputs: Operand) -> View:
    """function(inputs), computed in `dtype`, in a new view of dtype `result`."""
    views = [x for x in inputs if isinstance(x, View)]
    shape = broadcast_shapes(*[view.shape for view in views])
    full = next((view for view in views if view.shape == shape), None)
    out = allocate_like(full, shape, result) if full else allocate(views[0].buffer.backend, shape, result)
    return map_into(out, function, dtype, *inputs)


def assign(out: View, source: Operand) -> View:
    """out[...] = source"""
    if direct.assign(out, source):
        return out
    if not isinstance(source, View):
        return map_into(out, "copy", out.dtype, np.array(source, out.dtype).item())
    while len(source.shape) > len(out.shape) and source.shape[0] == 1:
        source = source.sliced([0])
    source.broadcast(out.shape)  # raises if it does not fit
    return map_into(out, "copy", source.dtype, source)


def copy(view: View, dtype: DType | None = None) -> View:
    """The same values in row-major memory of their own."""
    out = allocate(view.buffer.backend, view.shape, view.dtype if dtype is None else dtype)
    return assign(out, view)


def cast(view: View, dtype: DType) -> View:
    return view if view.dtype == dtype else copy(view, dtype)


def upload(backend: Backend, values: Array) -> View:
    """Host values as a view that may be written to; each replay starts from them afresh."""
    view = constant(backend, values)
    return view if identity() is None else copy(view)


def reshape(view: View, shape: Shape) -> View:
    return view.reshaped(shape) or reshape(copy(view), shape)


def dense(view: View, shape: Shape, dtype: DType) -> View:
    """`view` as a contiguous operand, copied only if it has to be."""
    if view.dtype != dtype or not view.contiguous:
        view = copy(view, dtype)
    return reshape(view, shape)


def note_assignment(view: View) -> None:
    """Count a user's write to an existing tensor. Every such write must call it."""
    buffer = view.buffer
    log = recording.undo_log()
    will_be_undone = log is not None and log.covers(buffer)
    if not will_be_undone:
        buffer.version += 1
        if recording.active() is not None:
            note_replays_write(view)
    if buffer.write_flag is not None:
        assign(buffer.write_flag, 1)


def note_replays_write(view: View) -> None:
    """Each replay of the recording in progress, if there is one, counts as an assignment to `view`."""
    recorded = recording.active()
    if recorded and view.buffer.owner is None:
        recorded.assigned.add(view.buffer)


def reduce(function: str, view: View, axes: Sequence[int]) -> View:
    """Reduce over distinct, non-negative `axes`, which are dropped from the shape."""
    if result := direct.reduce(function, view, tuple(axes)):
        return result
    # Images are reduced as they lie in memory, except for a flat argmax, which counts in row-major order.
    if view.channels_last and not (function.startswith("arg") and len(axes) > 1):
        return _reduce_images(function, view, axes)
    return _reduce(function, view, sorted(axes))


def _reduce_images(function: str, view: View, axes: Sequence[int]) -> View:
    result = _reduce(function, view.permuted(CHANNELS_LAST), sorted(CHANNELS_FIRST[axis] for axis in axes))
    kept = [axis for axis in CHANNELS_LAST if axis not in axes]  # in the order that `result` has them
    return result.permuted([kept.index(axis) for axis in sorted(kept)])


def _reduce(function: str, view: View, axes: Sequence[int]) -> View:
    kept = [axis for axis in range(len(view.shape)) if axis not in axes]
    before = [axis for axis in kept if axes and axis < axes[0]]
    after = kept[len(before) :]
    outer = math.prod(view.shape[axis] for axis in before)
    length = math.prod(view.shape[axis] for axis in axes)
    inner = math.prod(view.shape[axis] for axis in after)
    dtype = dtypes.arithmetic(view.dtype)
    shape = tuple(view.shape[axis] for axis in kept)
    out = allocate(view.buffer.backend, shape, INT64 if function.startswith("arg") else dtype)
    if length == 0:
        if function != "sum":
            raise ValueError(f"cannot take the {function} over an empty axis of shape {view.shape}")
        return assign(out, 0)
    source = dense(view.permuted([*before, *axes, *after]), (outer, length, inner), dtype)
    emit(Op("reduce", function, dtype, (reshape(out, (outer, inner)),), (source,)))
    return cast(out, view.dtype) if function in ("max", "min") else out


def as_table(view: View) -> View | None:
    """`view` as (rows, width) with each row contiguous, or None where that takes a copy."""
    table = view.reshaped((view.shape[0], math.prod(view.shape[1:])))
    if table is None or (table.shape[1] > 1 and table.strides[1] != 1):
        return None
    return table


def gather(view: View, index: View, function: str = "wrap") -> View:
    """view[index], along the first axis."""
    table = as_table(view)
    if table is None:
        return gather(copy(view), index, function)
    out = allocate(view.buffer.backend, index.shape + view.shape[1:], view.dtype)
    rows = reshape(out, (index.size, table.shape[1]))
    emit(Op("gather", function, view.dtype, (rows,), (table, dense(index, (index.size,), INT64))))
    return out


def scatter(function: str, view: View, index: View, values: Operand) -> None:
    """view[index] = values, or += values with repeated indices adding up, along the first axis."""
    dtype = dtypes.arithmetic(view.dtype) if function == "add" else view.dtype
    table = as_table(view)
    if table is None or view.dtype != dtype:
        staged = copy(view, dtype)
        scatter(function, staged, index, values)
        assign(view, staged)
        return
    if index.size and not view.shape[0]:
        raise IndexError("cannot index an axis of length 0")
    rows = assign(allocate(view.buffer.backend, index.shape + view.shape[1:], dtype), values)
    index = dense(copy(index) if index.buffer is view.buffer else index, (index.size,), INT64)
    if index.size:
        emit(Op("scatter", function, dtype, (table,), (reshape(rows, (index.size, table.shape[1])), index)))


def random(function: str, state: View, shape: Shape, dtype: DType) -> View:
    """Draw from the stream whose (key, counter) is `state`, and move the counter on."""
    out = allocate(state.buffer.backend, shape, dtype)
    emit(Op("random", function, dtype, (out,), (state,)))
    counter = state.sliced([1])
    with recording.logging_to(None):  # a stream moves on under `predict` too
        map_into(counter, "add", INT64, counter, out.size)
    return out


def run_rows(kernel: RowKernel, *tables: View) -> None:
    """Call the kernel's function on row i of every table, for each i. A 1-D table is shared by all rows."""
    count = tables[0].shape[0]
    operands = tuple(table.broadcast((count, table.shape[-1])) for table in tables)
    assert len(operands) <= MOST_OPERANDS
    for table, record in zip(tables, kernel.records, strict=True):
        is_shared = len(table.shape) == 1
        assert table.contiguous and (is_shared or table.shape[1] * table.dtype.itemsize == record.itemsize)
    changed = len(kernel.changes)
    emit(Op("rows", "kernel", INT64, operands[:changed], operands[changed:], kernel=kernel))
