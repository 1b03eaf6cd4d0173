"""Moving a chunk of an operand to or from contiguous scratch memory.

`copy_strided` handles strides, and `recast` handles dtypes. Each copies into scratch, or with `outward` back.
"""

from __future__ import annotations

import numba
import numpy as np
from numba import types

from minitensor.backends import dtypes, encoding
from minitensor.backends.cpu.jit import inlined, pasted, shared
from minitensor.backends.cpu.lanes import load_up_to, store_up_to
from minitensor.backends.cpu.vector import (
    Pointer,
    Record,
    Scalar,
    advance,
    copy_bytes,
    lane_count,
    pointer,
    splat,
    store,
)

F32, F64, I64, I32, U8, BOOL = range(len(dtypes.ALL))
ITEM_BYTES = tuple(dtype.itemsize for dtype in dtypes.ALL)
_SHORT_ROW = 8
_LONG_RUN = 32
_OPERAND = numba.from_dtype(encoding.OPERAND)


@inlined
def _row_offset(operand: Record, row: int) -> int:
    """Where a row starts, counting rows over all dimensions but the last."""
    offset = 0
    for axis in range(operand.ndim - 2, 0, -1):
        offset += row % operand.shape[axis] * operand.strides[axis]
        row //= operand.shape[axis]
    return int(offset + row * operand.strides[0])


@shared(types.none(_OPERAND, *[types.int64] * 3, types.CPointer(types.int64)))
def write_offsets(operand: Record, axis: int, first: int, count: int, offsets: Pointer) -> None:
    """The offsets of `count` positions, from `first` on, in row-major order over three axes from `axis`."""
    rest, k = divmod(first, operand.shape[axis + 2])
    i, j = divmod(rest, operand.shape[axis + 1])
    for at in range(count):
        offsets[at] = (
            i * operand.strides[axis] + j * operand.strides[axis + 1] + k * operand.strides[axis + 2]
        )
        k += 1
        if k == operand.shape[axis + 2]:
            k = 0
            j += 1
            if j == operand.shape[axis + 1]:
                j = 0
                i += 1


@inlined
def _move(staged: Pointer, step: int, strided: Pointer, stride: int, count: int, outward: int) -> None:
    source, source_step, target, target_step = (
        (staged, step, strided, stride) if outward else (strided, stride, staged, step)
    )
    for i in range(count):
        target[i * target_step] = source[i * source_step]


@inlined
def _move_in_vectors(staged: Pointer, strided: Pointer, stride: int, count: int, outward: int) -> None:
    """`_move`, for a stride of 1, or of 0 when reading. A short row is then a few instructions."""
    source, target = (staged, strided) if outward else (strided, staged)
    values = splat(source[0])
    for i in range(0, count, lane_count(staged)):
        if stride:
            values = load_up_to(source, i, count - i, values)
        if outward:
            store_up_to(target, i, count - i, values)
        else:
            store(target, i, values)  # scratch has room after the end, and the next row overwrites it


@pasted
def _copy_strided(operand: Record, start: int, count: int, flat: int, outward: int, like: Scalar) -> None:
    elements = pointer(operand.address, like)
    staged = pointer(flat, like)
    length = operand.shape[operand.ndim - 1]
    stride = operand.strides[operand.ndim - 1]
    if operand.ndim == 2 and length <= _SHORT_ROW and count > length * _SHORT_ROW:
        # The rows are short, so copying column by column gives longer loops.
        for first in range(length):
            row, column = divmod(start + first, length)
            strided = advance(elements, row * operand.strides[0] + column * stride)
            run = (count - first + length - 1) // length
            _move(advance(staged, first), length, strided, operand.strides[0], run, outward)
        return
    row, column = (0, start) if start < length else (start // length, start % length)
    # `_row_offset` divides, so it is asked only where the last axis but one starts again.
    row_axis = max(operand.ndim - 2, 0)
    rows_left = operand.shape[row_axis] - row % operand.shape[row_axis]
    offset = _row_offset(operand, row)
    while count > 0:
        strided = advance(elements, offset + column * stride)
        run = min(count, length - column)
        if ITEM_BYTES[operand.dtype] == 4 and (stride == 1 or (stride == 0 and not outward)):
            _move_in_vectors(
                pointer(staged, np.int32(0)), pointer(strided, np.int32(0)), stride, run, outward
            )
        else:
            _move(staged, 1, strided, stride, run, outward)
        staged = advance(staged, run)
        row += 1
        rows_left -= 1
        offset += operand.strides[row_axis]
        if rows_left == 0:
            rows_left = operand.shape[row_axis]
            offset = _row_offset(operand, row)
        column = 0
        count -= run


@shared(types.none(_OPERAND, *[types.int64] * 4))
def copy_strided(operand: Record, start: int, count: int, flat: int, outward: int) -> None:
    """Copy `count` elements, from row-major position `start`, to the address `flat` or back from it."""
    if ITEM_BYTES[operand.dtype] == 4:
        _copy_strided(operand, start, count, flat, outward, np.int32(0))
    elif ITEM_BYTES[operand.dtype] == 8:
        _copy_strided(operand, start, count, flat, outward, np.int64(0))
    else:
        _copy_strided(operand, start, count, flat, outward, np.uint8(0))


@inlined
def _run_length(operand: Record) -> int:
    """How many bytes lie side by side at a time. 0 if its elements are not bytes."""
    last = operand.ndim - 1
    return int(operand.shape[last]) if operand.dtype == U8 and operand.strides[last] == 1 else 0


@inlined
def _address_of_byte(operand: Record, position: int) -> int:
    row, column = divmod(position, operand.shape[operand.ndim - 1])
    return int(operand.address + _row_offset(operand, row) + column)


@inlined
def copy_long_runs(target: Record, source: Record) -> bool:
    """Copy bytes that lie in long runs, as images do, without widening them. Returns whether it did."""
    run = min(_run_length(target), _run_length(source))  # they have one shape, so this divides the other
    if run < _LONG_RUN:
        return False
    for start in range(0, target.size, run):
        copy_bytes(_address_of_byte(target, start), _address_of_byte(source, start), run)
    return True


@pasted
def _convert(stored: Pointer, staged: Pointer, count: int, outward: int) -> None:
    if outward:
        for i in range(count):
            stored[i] = staged[i]
    else:
        for i in range(count):
            staged[i] = stored[i]


@pasted
def _recast(address: int, dtype: int, staged: Pointer, count: int, outward: int) -> None:
    if dtype == BOOL and outward:
        for i in range(count):
            staged[i] = staged[i] != 0
    if dtype == F32:
        _convert(pointer(address, np.float32(0)), staged, count, outward)
    elif dtype == F64:
        _convert(pointer(address, np.float64(0)), staged, count, outward)
    elif dtype == I64:
        _convert(pointer(address, np.int64(0)), staged, count, outward)
    elif dtype == I32:
        _convert(pointer(address, np.int32(0)), staged, count, outward)
    else:
        _convert(pointer(address, np.uint8(0)), staged, count, outward)


@shared(types.none(*[types.int64] * 6))
def recast(address: int, dtype: int, staged: int, arithmetic: int, count: int, outward: int) -> None:
    """Convert `count` elements at `address` into an arithmetic dtype at `staged`, or back."""
    if arithmetic == F32:
        _recast(address, dtype, pointer(staged, np.float32(0)), count, outward)
    elif arithmetic == F64:
        _recast(address, dtype, pointer(staged, np.float64(0)), count, outward)
    else:
        _recast(address, dtype, pointer(staged, np.int64(0)), count, outward)


@inlined
def is_flat(operand: Record) -> bool:
    return bool(operand.ndim == 1 and operand.strides[0] == 1)


@shared(types.none(_OPERAND, *[types.int64] * 6))
def stage(operand: Record, start: int, count: int, staged: int, spare: int, dtype: int, outward: int) -> None:
    """Move a chunk between an operand and `staged`. Changing both strides and dtype goes through `spare`."""
    if operand.dtype == dtype:
        copy_strided(operand, start, count, staged, outward)
    elif is_flat(operand):
        address = operand.address + start * ITEM_BYTES[operand.dtype]
        recast(address, operand.dtype, staged, dtype, count, outward)
    elif outward:
        recast(spare, operand.dtype, staged, dtype, count, outward)
        copy_strided(operand, start, count, spare, outward)
    else:
        copy_strided(operand, start, count, spare, outward)
        recast(spare, operand.dtype, staged, dtype, count, outward)
