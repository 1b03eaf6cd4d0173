"""The `matmul` kernel: out = activation(a @ b + addend). It chooses a loop, and blocks for the caches."""

from __future__ import annotations

import numpy as np

from minitensor.backends.cpu.exponentials import tanh_float32
from minitensor.backends.cpu.jit import helper, inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, store_up_to, tanh
from minitensor.backends.cpu.matmul_dense import dense_product
from minitensor.backends.cpu.matmul_sparse import (
    BYTES_PER_ROW,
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
    Epilogue,
    Matrix,
    Product,
    copy_block,
    epilogue_from,
    submatrix,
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

BLOCK_ROWS = 132  # rows of a, which stay in L2 while they are multiplied by every strip
_FEW_ROWS = 36  # too few to repay packing a b whose rows are contiguous already
_NEAR_ROWS = 512  # rows of b further apart than this need the prefetching that packing does
BLOCK_STRIPS = 16  # strips of b, which are packed once and stay in L2 or L3 for every block of a

# The cost of the sparse loop for each panel, in dense multiply-adds: for a non-zero, and for a row's slice.
_NON_ZERO_COST = 1.4
_SLICE_COST = 6

# Scratch holds a copy of a's block, then the sparse loop's lists, then b's packed strips on a new page.
_COPY_STRIDE = DEPTH + 32  # at most; a power of two would put every row in the same few cache sets
_LISTS_AT = BLOCK_ROWS * _COPY_STRIDE * 8
_STRIPS_AT = (_LISTS_AT + BLOCK_ROWS * BYTES_PER_ROW + 4095) // 4096 * 4096
SCRATCH_BYTES = _STRIPS_AT + BLOCK_STRIPS * STRIP * PANEL_BYTES
_MAX_COPY_LENGTH = SCRATCH_BYTES // (4 * THIN)


@pasted
def _compact(a: Matrix, rows: int, depth: int, a_copy: Pointer) -> Matrix:
    """`a`, or a copy of it if it is transposed or part of a much wider matrix."""
    if a.column_stride == 1 and a.row_stride <= _COPY_STRIDE:
        return a
    stride = (depth + 31) // 32 * 32 + (32 if depth > 64 else 0)
    copy_block(Matrix(a_copy, stride, lane_count(a_copy)), a, rows, depth)
    return Matrix(a_copy, stride, 1)


@pasted
def _pack(strip: Pointer, b: Matrix, depth: int, width: int) -> None:
    """Copy b (depth, width) into the strip's panels, and zero any other panel that will be read."""
    lanes = lane_count(strip)
    for panel in range(width // lanes, panels_read(width, lanes)):
        for k in range(depth):
            store(strip, (panel * DEPTH + k) * lanes, zeros_for(strip))
    copy_block(Matrix(strip, lanes, DEPTH * lanes), b, depth, width)


@helper
def _depth_block(product: Product, scratch: int, lists: int | None) -> None:
    """A product with k ≤ DEPTH. Each block of a and strip of b take the sparse or dense loop, by cost."""
    a, b, epilogue, m, n, depth = product
    a_copy = pointer(scratch, a.start[0])
    strips = pointer(scratch + _STRIPS_AT, a.start[0])
    lanes = lane_count(strips)
    is_b_ready = m <= _FEW_ROWS and b.column_stride == 1 and b.row_stride <= _NEAR_ROWS
    for i in range(0, m, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, m - i)
        block = _compact(submatrix(a, i, 0), rows, depth, a_copy)
        non_zeros = rows * depth
        # One row with no zero at all says that these are no ReLU activations, and saves listing the rest.
        if lists is not None and list_non_zeros(submatrix(block, rows - 1, 0), 1, depth, lists) < depth:
            non_zeros = list_non_zeros(block, rows, depth, lists)
        sparse_cost = _NON_ZERO_COST * non_zeros + _SLICE_COST * rows * (depth // SLICE)
        for j in range(0, n, STRIP * lanes):
            width = min(STRIP * lanes, n - j)
            block_epilogue = epilogue_from(epilogue, i, j)
            strip = advance(strips, j * DEPTH if m > BLOCK_ROWS else 0)  # kept only if it will be used again
            dense_cost = (width + lanes - 1) // lanes * rows * depth
            is_cheaper = sparse_cost * panels_read(width, lanes) < dense_cost
            if is_b_ready and width % lanes == 0 and not is_cheaper:
                dense_product(block, rows, depth, submatrix(b, 0, j), width, block_epilogue)
                continue
            if i == 0:
                _pack(strip, submatrix(b, 0, j), depth, width)
            if lists is not None and is_cheaper and is_finite(strip, depth, width):
                sparse_product(block, rows, depth, lists, strip, width, block_epilogue)
            else:
                dense_product(block, rows, depth, Matrix(strip, lanes, DEPTH), width, block_epilogue)


@pasted
def _by_blocks(product: Product, scratch: int, lists: int | None) -> None:
    """`lists` is the address of the sparse loop's scratch, or None to use only the dense loop."""
    a, b, epilogue, m, n, k = product
    columns = BLOCK_STRIPS * STRIP * lane_count(a.start)
    for j in range(0, n, columns):
        out, addend, adds, function, gate = epilogue_from(epilogue, 0, j)
        for p in range(0, k, DEPTH):
            # Later depths add to what earlier ones left, and only the last applies the function.
            applied = IDENTITY if p + DEPTH < k else function
            partial = Epilogue(out, out if p else addend, adds or p > 0, applied, gate)
            width = min(columns, n - j)
            depth = min(DEPTH, k - p)
            part = Product(submatrix(a, 0, p), submatrix(b, p, j), partial, m, width, depth)
            _depth_block(part, scratch, lists)


@helper
def multiply(product: Product, scratch: int) -> None:
    """A float32 product of any shape. A row's bits do not depend on how many rows there are."""
    _by_blocks(product, scratch, scratch + _LISTS_AT)


@inlined
def _matrix(operand: Record, zero: Scalar) -> Matrix:
    # The stride of a dimension of length 1 is arbitrary; calling it 1 allows the faster loops.
    row_stride = operand.strides[0] if operand.shape[0] > 1 else 1
    column_stride = operand.strides[1] if operand.shape[1] > 1 else 1
    return Matrix(pointer(operand.address, zero), row_stride, column_stride)


@inlined
def _product(op: Record, zero: Scalar) -> Product:
    out = _matrix(op.operands[0], zero)
    a = _matrix(op.operands[1], zero)
    b = _matrix(op.operands[2], zero)
    m = op.operands[0].shape[0]
    n = op.operands[0].shape[1]
    k = op.operands[1].shape[1]
    has_extra = op.count == 4  # an addend, or for GATE the gate
    extra = _matrix(op.operands[3], zero) if has_extra else out
    adds = has_extra and op.function != GATE
    return Product(a, b, Epilogue(out, extra, adds, op.function, extra), m, n, k)


@inlined
def _tanh_runs(product: Product) -> tuple[int, int]:
    """How many rows need a tanh, and their length. It is a separate pass, as it needs many registers."""
    m = product.m
    n = product.n
    if product.epilogue.function != TANH:
        return 0, 0
    return (1, m * n) if product.epilogue.out.row_stride == n else (m, n)


@inlined
def _row_major_copy(matrix: Matrix, rows: int, columns: int, scratch: int) -> Matrix:
    """A copy with contiguous rows."""
    copy = pointer(scratch, np.float32(0))
    for i in range(rows):
        for j in range(columns):
            copy[i * columns + j] = matrix.start[i * matrix.row_stride + j * matrix.column_stride]
    return Matrix(copy, columns, 1)


def matmul_float32(op: Record, scratch: int) -> int:
    a, b, epilogue, m, n, k = product = _product(op, np.float32(0))
    same_rows = epilogue.addend.row_stride == epilogue.out.row_stride
    in_place = epilogue.adds and op.operands[3].address == op.operands[0].address and same_rows
    if k == 1 and b.column_stride == 1 and in_place and op.function == IDENTITY:
        add_outer_product(epilogue.out, a, b.start, m, n)
    elif n <= THIN < min(m, k) and a.column_stride == 1 and b.row_stride != 1 and k <= _MAX_COPY_LENGTH:
        # An input's gradient: b has few columns, so they are cheap to make contiguous.
        b_transposed = _row_major_copy(Matrix(b.start, b.column_stride, b.row_stride), n, k, scratch)
        by_dots(Product(a, Matrix(b_transposed.start, 1, k), epilogue, m, n, k))
    elif b.column_stride == 1 and n > 1 and min(m, k) <= THIN:
        by_rows(product)
    elif k <= THIN < n <= _MAX_COPY_LENGTH:
        # A first layer on a few inputs: b has few rows, so they are cheap to make contiguous.
        by_rows(Product(a, _row_major_copy(b, k, n, scratch), epilogue, m, n, k))
    elif a.column_stride == 1 and b.row_stride == 1 and min(m, n) <= THIN:
        by_dots(product)
    elif n <= THIN and a.row_stride == 1:
        by_columns(product, pointer(scratch, np.float32(0)))
    else:
        _by_blocks(product, scratch, scratch + _LISTS_AT)
    rows, length = _tanh_runs(product)
    for i in range(rows):
        tanh_float32(submatrix(epilogue.out, i, 0).start, submatrix(epilogue.out, i, 0).start, length)
    return 0


def matmul_float64(op: Record, scratch: int) -> int:
    """The dense loop alone: float64 is for checks, and the others would add seconds to the first compile."""
    product = _product(op, np.float64(0))
    _by_blocks(product, scratch, None)
    rows, length = _tanh_runs(product)
    for i in range(rows):
        row = submatrix(product.epilogue.out, i, 0).start
        for j in range(0, length, lane_count(row)):
            store_up_to(row, j, length - j, tanh(load_up_to(row, j, length - j, zeros_for(row))))
    return 0
