"""The `matmul` kernel: out = activation(a @ b + addend). It chooses a loop, and blocks for the caches."""

from __future__ import annotations

import numpy as np

from minitensor.backends.cpu.exponentials import tanhs
from minitensor.backends.cpu.jit import helper, inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, store_up_to, tanh
from minitensor.backends.cpu.matmul_dense import dense_product
from minitensor.backends.cpu.matmul_sparse import (
    BYTES_A_ROW,
    SLICE,
    is_finite,
    list_non_zeros,
    panels_read,
    sparse_product,
)
from minitensor.backends.cpu.matmul_thin import THIN, add_outer_product, by_columns, by_dots, by_rows
from minitensor.backends.cpu.matrices import (
    DEPTH,
    GATE,
    IDENTITY,
    PANEL_BYTES,
    STRIP,
    TANH,
    Ending,
    Matrix,
    Product,
    copy_block,
    corner,
    ending_from,
)
from minitensor.backends.cpu.vector import (
    Pointer,
    Record,
    Scalar,
    advance,
    lane_count,
    pointer,
    store,
    zeros_for,
)

BLOCK_ROWS = 132  # of a, which stay in L2 while every strip meets them
BLOCK_STRIPS = 16  # of b, which are packed once and stay in L2 or L3 while every block of a meets them

# The cost of the sparse loop for each panel, in dense multiply-adds: for a non-zero, and for a row's slice.
_NON_ZERO_COST, _SLICE_COST = 1.4, 6

_COPY_STRIDE = DEPTH + 32  # at most; a power of two would put every row in the same few cache sets
_LISTS_AT = BLOCK_ROWS * _COPY_STRIDE * 8
_STRIPS_AT = -(-(_LISTS_AT + BLOCK_ROWS * BYTES_A_ROW) // 4096) * 4096
SCRATCH_BYTES = _STRIPS_AT + BLOCK_STRIPS * STRIP * PANEL_BYTES
_WIDEST_TURNED = SCRATCH_BYTES // (4 * THIN)


@pasted
def _with_close_rows(a: Matrix, rows: int, depth: int, room: Pointer) -> Matrix:
    """`a`, or a copy of it if it is transposed or part of a much wider matrix."""
    if a.column_stride == 1 and a.row_stride <= _COPY_STRIDE:
        return a
    stride = (depth + 31) // 32 * 32 + (32 if depth > 64 else 0)
    copy_block(Matrix(room, stride, lane_count(room)), a, rows, depth)
    return Matrix(room, stride, 1)


@pasted
def _pack(strip: Pointer, b: Matrix, depth: int, width: int) -> None:
    lanes = lane_count(strip)
    for panel in range(width // lanes, panels_read(width, lanes)):  # those that b will not fill
        for k in range(depth):
            store(strip, (panel * DEPTH + k) * lanes, zeros_for(strip))
    copy_block(Matrix(strip, lanes, DEPTH * lanes), b, depth, width)


@helper
def _one_depth(product: Product, scratch: int, lists: int | None) -> None:
    """For k up to DEPTH. Each block of a and strip of b take whichever loop is cheaper."""
    a, b, ending, m, n, depth = product
    room, strips = pointer(scratch, a.start[0]), pointer(scratch + _STRIPS_AT, a.start[0])
    lanes = lane_count(strips)
    for i in range(0, m, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, m - i)
        block = _with_close_rows(corner(a, i, 0), rows, depth, room)
        non_zeros = 0 if lists is None else list_non_zeros(block, rows, depth, lists)
        sparse_cost = _NON_ZERO_COST * non_zeros + _SLICE_COST * rows * (depth // SLICE)
        for j in range(0, n, STRIP * lanes):
            width, own_ending = min(STRIP * lanes, n - j), ending_from(ending, i, j)
            strip = advance(strips, j * DEPTH if m > BLOCK_ROWS else 0)  # kept only if it will be used again
            if i == 0:
                _pack(strip, corner(b, 0, j), depth, width)
            dense_cost = (width + lanes - 1) // lanes * rows * depth
            is_cheaper = sparse_cost * panels_read(width, lanes) < dense_cost
            if lists is not None and is_cheaper and is_finite(strip, depth, width):
                sparse_product(block, rows, depth, lists, strip, width, own_ending)
            else:
                dense_product(block, rows, depth, strip, width, own_ending)


@pasted
def _by_blocks(product: Product, scratch: int, lists: int | None) -> None:
    """`lists` is room for the sparse loop, or None to do without it."""
    a, b, ending, m, n, k = product
    columns = BLOCK_STRIPS * STRIP * lane_count(a.start)
    for j in range(0, n, columns):
        out, addend, adds, function, gate = ending_from(ending, 0, j)
        for p in range(0, k, DEPTH):
            # Later depths add to what earlier ones left, and only the last applies the function.
            applied = IDENTITY if p + DEPTH < k else function
            partial = Ending(out, out if p else addend, adds or p > 0, applied, gate)
            part = Product(
                corner(a, 0, p), corner(b, p, j), partial, m, min(columns, n - j), min(DEPTH, k - p)
            )
            _one_depth(part, scratch, lists)


@inlined
def _matrix(operand: Record, zero: Scalar) -> Matrix:
    # The stride of a dimension of length 1 is arbitrary; calling it 1 opens the faster loops.
    row_stride = operand.strides[0] if operand.shape[0] > 1 else 1
    return Matrix(
        pointer(operand.address, zero), row_stride, operand.strides[1] if operand.shape[1] > 1 else 1
    )


@inlined
def _product(op: Record, zero: Scalar) -> Product:
    out, a, b = _matrix(op.operands[0], zero), _matrix(op.operands[1], zero), _matrix(op.operands[2], zero)
    m, n, k = op.operands[0].shape[0], op.operands[0].shape[1], op.operands[1].shape[1]
    extra = _matrix(op.operands[3], zero) if op.count == 4 else out
    return Product(
        a, b, Ending(out, extra, op.count == 4 and op.function != GATE, op.function, extra), m, n, k
    )


@inlined
def _tanh_runs(product: Product) -> tuple[int, int]:
    """How many rows need a tanh, and their length. It needs too many registers to sit beside a tile."""
    m, n = product.m, product.n
    if product.ending.function != TANH:
        return 0, 0
    return (1, m * n) if product.ending.out.row_stride == n else (m, n)


@inlined
def _turned(matrix: Matrix, rows: int, columns: int, scratch: int) -> Matrix:
    """A copy with contiguous rows."""
    room = pointer(scratch, np.float32(0))
    for i in range(rows):
        for j in range(columns):
            room[i * columns + j] = matrix.start[i * matrix.row_stride + j * matrix.column_stride]
    return Matrix(room, columns, 1)


def matmul_float32(op: Record, scratch: int) -> int:
    a, b, ending, m, n, k = product = _product(op, np.float32(0))
    same_rows = ending.addend.row_stride == ending.out.row_stride
    in_place = ending.adds and op.operands[3].address == op.operands[0].address and same_rows
    if k == 1 and b.column_stride == 1 and in_place and op.function == IDENTITY:
        add_outer_product(ending.out, a, b.start, m, n)
    elif n <= THIN < min(m, k) and a.column_stride == 1 != b.row_stride and k <= _WIDEST_TURNED:
        turned = _turned(Matrix(b.start, b.column_stride, b.row_stride), n, k, scratch)  # an input's gradient
        by_dots(Product(a, Matrix(turned.start, 1, k), ending, m, n, k))
    elif b.column_stride == 1 and n > 1 and min(m, k) <= THIN:
        by_rows(product)
    elif k <= THIN < n <= _WIDEST_TURNED:  # a first layer on a few inputs: b is small enough to turn by hand
        by_rows(Product(a, _turned(b, k, n, scratch), ending, m, n, k))
    elif a.column_stride == 1 and b.row_stride == 1 and min(m, n) <= THIN:
        by_dots(product)
    elif n <= THIN and a.row_stride == 1:
        by_columns(product, pointer(scratch, np.float32(0)))
    else:
        _by_blocks(product, scratch, scratch + _LISTS_AT)
    rows, length = _tanh_runs(product)
    for i in range(rows):
        tanhs(corner(ending.out, i, 0).start, corner(ending.out, i, 0).start, length)
    return 0


def matmul_float64(op: Record, scratch: int) -> int:
    """The dense loop alone: float64 is for checks, and the others would add seconds to the first compile."""
    product = _product(op, np.float64(0))
    _by_blocks(product, scratch, None)
    rows, length = _tanh_runs(product)
    for i in range(rows):
        row = corner(product.ending.out, i, 0).start
        for j in range(0, length, lane_count(row)):
            store_up_to(row, j, length - j, tanh(load_up_to(row, j, length - j, zeros_for(row))))
    return 0
