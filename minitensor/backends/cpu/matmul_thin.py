"""Products too thin to repay packing: a batch of one, or a network's last layer.

Each loop keeps four sums going, since one would wait on its own last multiply-add.
"""

from __future__ import annotations

from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.lanes import load_up_to
from minitensor.backends.cpu.matrices import (
    GATE,
    IDENTITY,
    LINE_ELEMENTS,
    RELU,
    ROWS_AHEAD,
    STRIP,
    Epilogue,
    Matrix,
    Product,
    finish,
    finish_strip,
    submatrix,
)
from minitensor.backends.cpu.vector import (
    Pointer,
    Scalar,
    advance,
    convert,
    lane,
    lane_count,
    lane_sums,
    load,
    load_masked,
    multiply_add,
    prefetch,
    store,
    zeros_for,
)

THIN = 4  # a product is thin if one of its sides is at most this long
_COLUMN = 1024  # the length of column that `by_columns` computes at a time


@helper
def add_outer_product(out: Matrix, a: Matrix, b: Pointer, m: int, n: int) -> None:
    """out += a (m, 1) times b (1, n): a weight's gradient for a batch of one. It skips a's zeros."""
    whole = n - n % lane_count(b)
    finite = True
    for j in range(n):
        finite &= b[j] - b[j] == 0  # no early exit, so that the loop vectorises
    for i in range(m):
        factor = a.start[i * a.row_stride]
        row = submatrix(out, i, 0).start
        if factor != 0 or not finite:
            for j in range(0, whole, lane_count(b)):
                store(row, j, load(row, j) + factor * load(b, j))
            for j in range(whole, n):  # a masked store is slow on some CPUs
                row[j] += factor * b[j]


@helper
def by_rows(product: Product) -> None:
    """Each row of the output is a weighted sum of b's rows, which are contiguous."""
    a, b, epilogue, m, n, k = product
    zeros = zeros_for(b.start)
    lanes = lane_count(b.start)
    whole = n - n % (STRIP * lanes)
    for i in range(m):
        factors = submatrix(a, i, 0).start
        for j in range(0, whole, STRIP * lanes):
            c0 = c1 = c2 = c3 = zeros
            for p in range(k):
                factor = factors[p * a.column_stride]
                row = advance(b.start, p * b.row_stride + j)
                for at in range(0, STRIP * lanes, LINE_ELEMENTS):
                    prefetch(row, ROWS_AHEAD * b.row_stride + at)
                c0 = multiply_add(factor, load(row, 0), c0)
                c1 = multiply_add(factor, load(row, lanes), c1)
                c2 = multiply_add(factor, load(row, 2 * lanes), c2)
                c3 = multiply_add(factor, load(row, 3 * lanes), c3)
            finish_strip(epilogue, i, j, STRIP * lanes, (c0, c1, c2, c3))
    for j in range(whole, n, lanes):  # what is left is narrow, so the four sums come from four rows
        for i in range(0, m, 4):
            last = m - 1 - i
            a0 = submatrix(a, i, 0).start
            a1 = submatrix(a, i + min(1, last), 0).start
            a2 = submatrix(a, i + min(2, last), 0).start
            a3 = submatrix(a, i + min(3, last), 0).start
            c0 = c1 = c2 = c3 = zeros
            for p in range(k):
                values = load_up_to(b.start, p * b.row_stride + j, n - j, zeros)
                at = p * a.column_stride
                c0 = multiply_add(a0[at], values, c0)
                c1 = multiply_add(a1[at], values, c1)
                c2 = multiply_add(a2[at], values, c2)
                c3 = multiply_add(a3[at], values, c3)
            totals = c0, c1, c2, c3
            for row_of_four in range(min(4, m - i)):
                finish(epilogue, i + row_of_four, j, n - j, totals[row_of_four])


@inlined
def _finish_one(epilogue: Epilogue, i: int, j: int, total: Scalar) -> None:
    """`finish`, for a single sum."""
    out, addend, adds, function, gate = epilogue
    if adds:
        total += addend.start[i * addend.row_stride + j]
    if function == GATE:
        # Multiplying by 0 or 1 avoids a branch on the data, and keeps a NaN as NumPy does.
        total *= convert(gate.start[i * gate.row_stride + j] > 0, total)
    out.start[i * out.row_stride + j] = convert(0, total) if function == RELU and total < 0 else total


@helper
def by_columns(product: Product, scratch: Pointer) -> None:
    """A few long columns, as in a first layer's gradient: they are computed as the rows of bᵀ aᵀ."""
    a, b, epilogue, m, n, k = product
    b_transposed = Matrix(b.start, b.column_stride, b.row_stride)
    sums = Matrix(scratch, _COLUMN, 1)
    for first in range(0, m, _COLUMN):
        rows = min(_COLUMN, m - first)
        store_only = Epilogue(sums, sums, False, IDENTITY, sums)
        a_transposed = Matrix(submatrix(a, first, 0).start, a.column_stride, 1)
        by_rows(Product(b_transposed, a_transposed, store_only, n, rows, k))
        for i in range(rows):
            for j in range(n):
                _finish_one(epilogue, first + i, j, scratch[j * _COLUMN + i])


@helper
def by_dots(product: Product) -> None:
    """Dot products, for operands that are both contiguous along k.

    Each pass takes one row or column from the output's short side, and four from its long side.
    """
    a, b, epilogue, m, n, k = product
    zeros = zeros_for(a.start)
    lanes = lane_count(a.start)
    wide = n >= m
    short_side, short_step, short = (a.start, a.row_stride, m) if wide else (b.start, b.column_stride, n)
    long_side, step, count = (b.start, b.column_stride, n) if wide else (a.start, a.row_stride, m)
    whole = k - k % lanes
    for first in range(0, count, 4):
        last = count - 1 - first
        y0 = advance(long_side, first * step)
        y1 = advance(y0, min(1, last) * step)
        y2 = advance(y0, min(2, last) * step)
        y3 = advance(y0, min(3, last) * step)
        for one in range(short):
            xs = advance(short_side, one * short_step)
            c0 = c1 = c2 = c3 = zeros
            for p in range(0, whole, lanes):
                for at in range(0, 4 * lanes, LINE_ELEMENTS):  # the next four: weights may not fit L2
                    prefetch(y0, 4 * (step + p) + at)
                x = load(xs, p)
                c0 = multiply_add(x, load(y0, p), c0)
                c1 = multiply_add(x, load(y1, p), c1)
                c2 = multiply_add(x, load(y2, p), c2)
                c3 = multiply_add(x, load(y3, p), c3)
            if whole < k:
                x = load_masked(xs, whole, k - whole, zeros)
                c0 = multiply_add(x, load_masked(y0, whole, k - whole, zeros), c0)
                c1 = multiply_add(x, load_masked(y1, whole, k - whole, zeros), c1)
                c2 = multiply_add(x, load_masked(y2, whole, k - whole, zeros), c2)
                c3 = multiply_add(x, load_masked(y3, whole, k - whole, zeros), c3)
            totals = lane_sums(c0, c1, c2, c3)
            for i in range(4):
                if i <= last:
                    row, column = (one, first + i) if wide else (first + i, one)
                    _finish_one(epilogue, row, column, lane(totals, i))
