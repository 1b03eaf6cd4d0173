"""The dense product: a tile of the output stays in registers while a panel of b streams by from L1."""

from __future__ import annotations

from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.matrices import Epilogue, Matrix, finish, prefetch_epilogue, submatrix
from minitensor.backends.cpu.vector import Lanes, Pointer, advance, lane_count, load, multiply_add, zeros_for

TILE_ROWS = 6  # 6 vectors are 12 registers; with b's 2 and a broadcast, 15 of AVX2's 16


@inlined
def _tile(a: Matrix, panel: Pointer, stride: int, rows: int, depth: int) -> tuple[Lanes, ...]:
    """TILE_ROWS rows of a times the panel. Rows past the end repeat the last one, and are not stored."""
    last = rows - 1
    step = a.row_stride
    # One variable for each row, so that LLVM keeps them all in registers.
    a0 = a.start
    a1 = advance(a.start, min(1, last) * step)
    a2 = advance(a.start, min(2, last) * step)
    a3 = advance(a.start, min(3, last) * step)
    a4 = advance(a.start, min(4, last) * step)
    a5 = advance(a.start, min(5, last) * step)
    c0 = c1 = c2 = c3 = c4 = c5 = zeros_for(panel)
    if rows <= 4:  # the usual remainder of a batch that is a power of two
        for k in range(depth):
            b = load(panel, k * stride)
            c0 = multiply_add(a0[k], b, c0)
            c1 = multiply_add(a1[k], b, c1)
            c2 = multiply_add(a2[k], b, c2)
            c3 = multiply_add(a3[k], b, c3)
        return c0, c1, c2, c3, c4, c5
    for k in range(depth):
        b = load(panel, k * stride)
        c0 = multiply_add(a0[k], b, c0)
        c1 = multiply_add(a1[k], b, c1)
        c2 = multiply_add(a2[k], b, c2)
        c3 = multiply_add(a3[k], b, c3)
        c4 = multiply_add(a4[k], b, c4)
        c5 = multiply_add(a5[k], b, c5)
    return c0, c1, c2, c3, c4, c5


@helper
def dense_product(a: Matrix, rows: int, depth: int, b: Matrix, width: int, epilogue: Epilogue) -> None:
    """a (rows, depth), with contiguous rows, times b (depth, width), whose columns go by whole vectors."""
    for j in range(0, width, lane_count(b.start)):
        panel = submatrix(b, 0, j).start
        for i in range(0, rows, TILE_ROWS):
            count = min(TILE_ROWS, rows - i)
            for row in range(TILE_ROWS):
                prefetch_epilogue(epilogue, i + row, j)
            totals = _tile(submatrix(a, i, 0), panel, b.row_stride, count, depth)
            for row in range(TILE_ROWS):
                if row < count:
                    finish(epilogue, i + row, j, width - j, totals[row])
