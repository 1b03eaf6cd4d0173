"""The `gather` and `scatter` kernels. They move bytes, so one of each serves every dtype."""

from __future__ import annotations

import numpy as np

from minitensor.backends.cpu.jit import inlined
from minitensor.backends.cpu.staging import F32, F64, ITEM_BYTES
from minitensor.backends.cpu.vector import Record, Scalar, copy_bytes, pointer
from minitensor.backends.encoding import function_codes

(WRAP,) = function_codes("gather", "wrap")
(ASSIGN,) = function_codes("scatter", "assign")


@inlined
def _has_bad_index(index: Record, lowest: int, rows: int, scratch: int) -> bool:
    """If one is out of range, it and the row count are left in scratch for the error message."""
    values = pointer(index.address, np.int64(0))
    report = pointer(scratch, np.int64(0))
    for i in range(index.size):
        if not lowest <= values[i] < rows:
            report[0] = values[i]
            report[1] = rows
            return True
    return False


@inlined
def _row_address(table: Record, row: int) -> int:
    row = row + table.shape[0] if row < 0 else row
    return int(table.address + row * table.strides[0] * ITEM_BYTES[table.dtype])


@inlined
def _add_row(target: int, source: int, width: int, like: Scalar) -> None:
    totals = pointer(target, like)
    values = pointer(source, like)
    for j in range(width):
        totals[j] += values[j]


def gather(op: Record, scratch: int) -> int:
    out = op.operands[0]
    table = op.operands[1]
    index = op.operands[2]
    if _has_bad_index(index, -table.shape[0] if op.function == WRAP else 0, table.shape[0], scratch):
        return 1
    rows = pointer(index.address, np.int64(0))
    row_bytes = table.shape[1] * ITEM_BYTES[table.dtype]
    for i in range(index.size):
        copy_bytes(out.address + i * row_bytes, _row_address(table, rows[i]), row_bytes)
    return 0


def scatter(op: Record, scratch: int) -> int:
    table = op.operands[0]
    values = op.operands[1]
    index = op.operands[2]
    if _has_bad_index(index, -table.shape[0], table.shape[0], scratch):
        return 1
    rows = pointer(index.address, np.int64(0))
    width = table.shape[1]
    row_bytes = width * ITEM_BYTES[table.dtype]
    for i in range(index.size):
        target = _row_address(table, rows[i])
        source = values.address + i * row_bytes
        if op.function == ASSIGN:
            copy_bytes(target, source, row_bytes)
        elif table.dtype == F32:
            _add_row(target, source, width, np.float32(0))
        elif table.dtype == F64:
            _add_row(target, source, width, np.float64(0))
        else:
            _add_row(target, source, width, np.int64(0))
    return 0
