"""The `lookup` kernel: products with a matrix A whose rows are put together from the rows of a table.

A block of A is gathered into scratch, and goes through `matmul`'s loops, which skip ReLU's zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minitensor.backends.cpu import matmul
from minitensor.backends.cpu.jit import helper, inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, store_up_to
from minitensor.backends.cpu.matmul import BLOCK_ROWS, multiply
from minitensor.backends.cpu.matrices import DEPTH, IDENTITY, RELU, Epilogue, Matrix, Product, submatrix
from minitensor.backends.cpu.staging import ITEM_BYTES, U8
from minitensor.backends.cpu.vector import Pointer, Record, advance, lane_count, pointer, select, zeros_for
from minitensor.backends.encoding import function_codes

READ, RELU_PRODUCT, WEIGHT_GRADIENT, READ_GRADIENT = function_codes(
    "lookup", "read", "relu_product", "weight_gradient", "read_gradient"
)
_BLOCK_STRIDE = DEPTH + 32  # a power of two would put every row in the same few cache sets
SCRATCH_BYTES = matmul.SCRATCH_BYTES + 4 * BLOCK_ROWS * _BLOCK_STRIDE


class _Lookup(NamedTuple):
    """One group's A. Its row i is table[keys[i, 0]], table[keys[i, 1]], and so on, end to end."""

    keys: Matrix
    table: int  # its address
    table_stride: int
    channels: int  # the table's width
    is_uint8: bool
    rows: int
    columns: int


@inlined
def _address(operand: Record, group: int) -> int:
    return int(operand.address + group * operand.strides[0] * ITEM_BYTES[operand.dtype])


@inlined
def _matrix(operand: Record, group: int) -> Matrix:
    return Matrix(pointer(_address(operand, group), np.float32(0)), operand.strides[1], operand.strides[2])


@inlined
def _count(operand: Record, group: int) -> int:
    return int(pointer(_address(operand, group), np.int64(0))[0])


@inlined
def _lookup(keys: Record, count: Record, table: Record, group: int) -> _Lookup:
    return _Lookup(
        keys=Matrix(pointer(_address(keys, group), np.int32(0)), keys.strides[1], keys.strides[2]),
        table=_address(table, group),
        table_stride=table.strides[1],
        channels=table.shape[2],
        is_uint8=table.dtype == U8,
        rows=_count(count, group),
        columns=keys.shape[2] * table.shape[2],
    )


@inlined
def _block(scratch: int) -> Matrix:
    return Matrix(pointer(scratch + matmul.SCRATCH_BYTES, np.float32(0)), _BLOCK_STRIDE, 1)


@inlined
def _clear(values: Pointer, count: int) -> None:
    for i in range(count):
        values[i] = 0


@inlined
def _add(totals: Pointer, values: Pointer, count: int) -> None:
    zeros = zeros_for(totals)
    for i in range(0, count, lane_count(totals)):
        left = count - i
        store_up_to(totals, i, left, load_up_to(totals, i, left, zeros) + load_up_to(values, i, left, zeros))


@helper
def _move(block: Matrix, a: _Lookup, row: int, rows: int, first: int, columns: int, is_added: bool) -> None:
    """Gather A[row : row + rows, first : first + columns] into `block`, or add `block` to the table."""
    zeros = zeros_for(block.start)
    column = 0
    while column < columns:
        tap, channel = divmod(first + column, a.channels)
        length = min(a.channels - channel, columns - column)
        for i in range(rows):
            key = submatrix(a.keys, row + i, tap).start[0]
            values = submatrix(block, i, column).start
            at = key * a.table_stride + channel
            floats = advance(pointer(a.table, np.float32(0)), at)
            if is_added:
                _add(floats, values, length if key >= 0 else 0)
            elif key < 0:
                _clear(values, length)
            elif a.is_uint8:
                pixels = advance(pointer(a.table, np.uint8(0)), at)
                for j in range(length):
                    values[j] = pixels[j]
            else:
                for j in range(0, length, lane_count(values)):
                    store_up_to(values, j, length - j, load_up_to(floats, j, length - j, zeros))
        column += length


@pasted
def _relu_product(out: Matrix, a: _Lookup, filters: Matrix, bias: Matrix, width: int, scratch: int) -> None:
    """out = relu(A @ filters + bias)"""
    for row in range(0, a.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, a.rows - row)
        sums = submatrix(out, row, 0)
        for first in range(0, a.columns, DEPTH):
            depth = min(DEPTH, a.columns - first)
            _move(_block(scratch), a, row, rows, first, depth, False)
            # Later depths add to what earlier ones left, and only the last applies the ReLU.
            function = RELU if first + depth == a.columns else IDENTITY
            epilogue = Epilogue(sums, sums if first else bias, True, function, sums)
            multiply(
                Product(_block(scratch), submatrix(filters, first, 0), epilogue, rows, width, depth), scratch
            )


@pasted
def _weight_gradient(
    d_filters: Matrix, d_bias: Pointer, a: _Lookup, dz: Matrix, width: int, scratch: int
) -> None:
    """d_filters = dzᵀ @ A, and d_bias = Σ dz"""
    _clear(d_bias, width)
    for row in range(0, a.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, a.rows - row)
        dz_transposed = Matrix(submatrix(dz, row, 0).start, 1, dz.row_stride)
        for first in range(0, a.columns, DEPTH):
            columns = min(DEPTH, a.columns - first)
            _move(_block(scratch), a, row, rows, first, columns, False)
            sums = submatrix(d_filters, 0, first)
            epilogue = Epilogue(sums, sums, row > 0, IDENTITY, sums)
            multiply(Product(dz_transposed, _block(scratch), epilogue, width, columns, rows), scratch)
        for i in range(row, row + rows):
            _add(d_bias, submatrix(dz, i, 0).start, width)


@pasted
def _add_product(d_a: _Lookup, dz: Matrix, filters: Matrix, width: int, scratch: int) -> None:
    """Add dA = dz @ filters to the rows of the table that A was read from."""
    block = _block(scratch)
    epilogue = Epilogue(block, block, False, IDENTITY, block)
    for row in range(0, d_a.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, d_a.rows - row)
        for first in range(0, d_a.columns, DEPTH):
            columns = min(DEPTH, d_a.columns - first)
            part = submatrix(filters, 0, first)
            multiply(Product(submatrix(dz, row, 0), part, epilogue, rows, columns, width), scratch)
            _move(block, d_a, row, rows, first, columns, True)


@inlined
def _gate(gradient: Pointer, y: Pointer, count: int) -> None:
    zeros = zeros_for(y)
    for i in range(0, count, lane_count(y)):
        is_open = select(load_up_to(y, i, count - i, zeros) > 0, zeros + 1, 0)
        store_up_to(gradient, i, count - i, load_up_to(gradient, i, count - i, zeros) * is_open)


def lookup(op: Record, scratch: int) -> int:
    operands = op.operands
    for group in range(operands[0].shape[0]):
        out = _matrix(operands[0], group)
        if op.function == READ:
            a = _lookup(operands[1], operands[2], operands[3], group)
            _move(out, a, 0, a.rows, 0, a.columns, False)
        elif op.function == RELU_PRODUCT:
            a = _lookup(operands[1], operands[2], operands[3], group)
            filters = _matrix(operands[4], group)
            _relu_product(out, a, filters, _matrix(operands[5], group), operands[0].shape[2], scratch)
        elif op.function == WEIGHT_GRADIENT:
            a = _lookup(operands[2], operands[3], operands[4], group)
            d_bias = _matrix(operands[1], group).start
            _weight_gradient(out, d_bias, a, _matrix(operands[5], group), operands[5].shape[2], scratch)
        else:  # the table's gradient, where `out` takes the table's place
            d_a = _lookup(operands[1], operands[2], operands[0], group)
            size = _count(operands[4], group) * d_a.channels
            given = _matrix(operands[5], group)
            _clear(out.start, size)
            if op.function == READ_GRADIENT:
                _move(given, d_a, 0, d_a.rows, 0, d_a.columns, True)
            else:
                _add_product(d_a, given, _matrix(operands[6], group), operands[5].shape[2], scratch)
            _gate(out.start, _matrix(operands[3], group).start, size)
    return 0
