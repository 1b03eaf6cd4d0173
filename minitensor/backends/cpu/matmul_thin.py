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
    Ending,
    Matrix,
    Product,
    corner,
    finish,
    finish_strip,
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

THIN = 4
_COLUMN = 1024


@helper
def add_outer_product(out: Matrix, a: Matrix, b: Pointer, m: int, n: int) -> None:
    """out += a (m, 1) times b (1, n): a weight's gradient for a batch of one. It skips a's zeros."""
    whole, finite = n - n % lane_count(b), True
    for j in range(n):
        finite &= b[j] - b[j] == 0
    for i in range(m):
        factor, row = a.start[i * a.row_stride], corner(out, i, 0).start
        if factor != 0 or not finite:
            for j in range(0, whole, lane_count(b)):
                store(row, j, load(row, j) + factor * load(b, j))
            for j in range(whole, n):  # a masked store is slow on some CPUs
                row[j] += factor * b[j]


@helper
def by_rows(product: Product) -> None:
    """Each row of the output is a weighted sum of b's rows, which are contiguous."""
    a, b, ending, m, n, k = product
    zeros, lanes = zeros_for(b.start), lane_count(b.start)
    whole = n - n % (STRIP * lanes)
    for i in range(m):
        factors = corner(a, i, 0).start
        for j in range(0, whole, STRIP * lanes):
            c0 = c1 = c2 = c3 = zeros
            for p in range(k):
                factor, row = factors[p * a.column_stride], advance(b.start, p * b.row_stride + j)
                for at in range(0, STRIP * lanes, LINE_ELEMENTS):
                    prefetch(row, ROWS_AHEAD * b.row_stride + at)
                c0, c1 = multiply_add(factor, load(row, 0), c0), multiply_add(factor, load(row, lanes), c1)
                c2 = multiply_add(factor, load(row, 2 * lanes), c2)
                c3 = multiply_add(factor, load(row, 3 * lanes), c3)
            finish_strip(ending, i, j, STRIP * lanes, (c0, c1, c2, c3))
    for j in range(whole, n, lanes):  # what is left is narrow, so the four sums come from four rows
        for i in range(0, m, 4):
            last = m - 1 - i
            a0, a1 = corner(a, i, 0).start, corner(a, i + min(1, last), 0).start
            a2, a3 = corner(a, i + min(2, last), 0).start, corner(a, i + min(3, last), 0).start
            c0 = c1 = c2 = c3 = zeros
            for p in range(k):
                values, at = load_up_to(b.start, p * b.row_stride + j, n - j, zeros), p * a.column_stride
                c0, c1 = multiply_add(a0[at], values, c0), multiply_add(a1[at], values, c1)
                c2, c3 = multiply_add(a2[at], values, c2), multiply_add(a3[at], values, c3)
            totals = c0, c1, c2, c3
            for row_of_four in range(min(4, m - i)):
                finish(ending, i + row_of_four, j, n - j, totals[row_of_four])


@inlined
def _finish_one(ending: Ending, i: int, j: int, total: Scalar) -> None:
    out, addend, adds, function, gate = ending
    if adds:
        total += addend.start[i * addend.row_stride + j]
    if function == GATE:
        total *= convert(gate.start[i * gate.row_stride + j] > 0, total)
    out.start[i * out.row_stride + j] = convert(0, total) if function == RELU and total < 0 else total


@helper
def by_columns(product: Product, room: Pointer) -> None:
    """A few long columns, as in a first layer's gradient: they are the rows of bᵀ aᵀ, made in `room`."""
    a, b, ending, m, n, k = product
    turned, sums = Matrix(b.start, b.column_stride, b.row_stride), Matrix(room, _COLUMN, 1)
    for first in range(0, m, _COLUMN):
        rows, plain = min(_COLUMN, m - first), Ending(sums, sums, False, IDENTITY, sums)
        by_rows(Product(turned, Matrix(corner(a, first, 0).start, a.column_stride, 1), plain, n, rows, k))
        for i in range(rows):
            for j in range(n):
                _finish_one(ending, first + i, j, room[j * _COLUMN + i])


@helper
def by_dots(product: Product) -> None:
    """Both operands run along k. One vector of the output's short side meets four of its long side."""
    a, b, ending, m, n, k = product
    zeros, lanes, wide = zeros_for(a.start), lane_count(a.start), n >= m
    ones, one_step, one_count = (a.start, a.row_stride, m) if wide else (b.start, b.column_stride, n)
    fours, step, count = (b.start, b.column_stride, n) if wide else (a.start, a.row_stride, m)
    whole = k - k % lanes
    for first in range(0, count, 4):
        last, y0 = count - 1 - first, advance(fours, first * step)
        y1, y2, y3 = (
            advance(y0, min(1, last) * step),
            advance(y0, min(2, last) * step),
            advance(y0, min(3, last) * step),
        )
        for one in range(one_count):
            xs = advance(ones, one * one_step)
            c0 = c1 = c2 = c3 = zeros
            for p in range(0, whole, lanes):
                for at in range(0, 4 * lanes, LINE_ELEMENTS):  # the next four: weights may not fit L2
                    prefetch(y0, 4 * (step + p) + at)
                x = load(xs, p)
                c0, c1 = multiply_add(x, load(y0, p), c0), multiply_add(x, load(y1, p), c1)
                c2, c3 = multiply_add(x, load(y2, p), c2), multiply_add(x, load(y3, p), c3)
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
                    _finish_one(ending, row, column, lane(totals, i))
