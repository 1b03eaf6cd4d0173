"""What the matmul kernels share: strided matrices, copying them into order, and finishing a sum."""

from __future__ import annotations

from typing import NamedTuple

from minitensor.backends.cpu.emitter import VECTOR_BYTES
from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.lanes import load_up_to, store_up_to
from minitensor.backends.cpu.vector import (
    TRANSPOSE_SIDE,
    Lanes,
    Pointer,
    advance,
    lane_count,
    prefetch,
    select,
    store,
    transpose_block,
    zeros_for,
)
from minitensor.backends.encoding import function_codes

IDENTITY, RELU, TANH, GATE = function_codes("matmul", "identity", "relu", "tanh", "gate")

# A panel is up to DEPTH rows of b, one vector wide, packed end to end. A strip is STRIP panels side by side.
DEPTH = 256
STRIP = 4
PANEL_BYTES = DEPTH * VECTOR_BYTES
LINE_ELEMENTS = 16  # float32 values in a cache line
ROWS_AHEAD = 6  # how far ahead to prefetch


class Matrix(NamedTuple):
    """A transposed operand is only a swap of strides."""

    start: Pointer
    row_stride: int
    column_stride: int


class Epilogue(NamedTuple):
    """What is done to each sum before it is stored in `out`: add `addend` if `adds`, then `function`."""

    out: Matrix
    addend: Matrix
    adds: bool
    function: int
    gate: Matrix


class Product(NamedTuple):
    a: Matrix  # (m, k)
    b: Matrix  # (k, n)
    epilogue: Epilogue
    m: int
    n: int
    k: int


@inlined
def submatrix(matrix: Matrix, row: int, column: int) -> Matrix:
    """matrix[row:, column:]"""
    start = advance(matrix.start, row * matrix.row_stride + column * matrix.column_stride)
    return Matrix(start, matrix.row_stride, matrix.column_stride)


@inlined
def epilogue_from(epilogue: Epilogue, row: int, column: int) -> Epilogue:
    out, addend, adds, function, gate = epilogue
    return Epilogue(
        submatrix(out, row, column),
        submatrix(addend, row, column),
        adds,
        function,
        submatrix(gate, row, column),
    )


@inlined
def finish(epilogue: Epilogue, row: int, column: int, width: int, total: Lanes) -> None:
    """Apply the epilogue to one vector of sums, and store up to `width` of them at (row, column)."""
    out, addend, adds, function, gate = epilogue
    if adds:
        total = total + load_up_to(addend.start, row * addend.row_stride + column, width, total)
    if function == RELU:
        total = select(total < 0, 0, total)  # a NaN passes through
    elif function == GATE:
        is_open = load_up_to(gate.start, row * gate.row_stride + column, width, total) > 0
        # A product and not a select, so that a NaN survives a closed gate as it does in NumPy.
        total = total * select(is_open, zeros_for(gate.start) + 1, 0)
    store_up_to(out.start, row * out.row_stride + column, width, total)


@inlined
def finish_strip(epilogue: Epilogue, row: int, column: int, width: int, totals: tuple[Lanes, ...]) -> None:
    lanes = lane_count(epilogue.out.start)
    for panel in range(STRIP):
        if panel * lanes < width:
            finish(epilogue, row, column + panel * lanes, width - panel * lanes, totals[panel])


@inlined
def prefetch_epilogue(epilogue: Epilogue, row: int, column: int) -> None:
    """Prefetch what `finish` will touch. Rows lie too far apart for the hardware prefetcher."""
    prefetch(epilogue.out.start, row * epilogue.out.row_stride + column)
    prefetch(epilogue.gate.start, row * epilogue.gate.row_stride + column)


@helper
def copy_block(target: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Copy (rows, columns) in whole vectors. `target`'s column stride is from one vector to the next."""
    start, row_stride, vector_stride = target
    lanes = lane_count(start)
    if source.column_stride == 1:
        zeros = zeros_for(start)
        for i in range(rows):
            for j in range(0, columns, lanes):
                prefetch(source.start, (i + 2 * ROWS_AHEAD) * source.row_stride + j)
                values = load_up_to(source.start, i * source.row_stride + j, columns - j, zeros)
                store(start, i * row_stride + j // lanes * vector_stride, values)
        return
    # A transposed matrix: whole squares are transposed in registers, and the edges element by element.
    square_rows = rows - rows % TRANSPOSE_SIDE if source.row_stride == 1 else 0
    square_columns = columns - columns % TRANSPOSE_SIDE
    for j in range(0, square_columns, TRANSPOSE_SIDE):
        column = advance(start, j // lanes * vector_stride + j % lanes)
        for i in range(0, square_rows, TRANSPOSE_SIDE):
            square = submatrix(source, i, j).start
            for line in range(4):  # two squares share each cache line, so each fetches half of them ahead
                prefetch(square, (2 * TRANSPOSE_SIDE + (i & 8) // 2 + line) * source.column_stride)
            transpose_block(square, source.column_stride, advance(column, i * row_stride), row_stride)
    for j in range(0 if square_rows < rows else square_columns, columns):
        column = advance(start, j // lanes * vector_stride + j % lanes)
        for i in range(square_rows if j < square_columns else 0, rows):
            column[i * row_stride] = source.start[i * source.row_stride + j * source.column_stride]
