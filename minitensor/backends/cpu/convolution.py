"""The `conv` kernel: a matrix product whose left side is read straight from the image.

Element (row, term) of `a` lies at the row's offset plus the term's offset. So two short tables of offsets
replace the im2col matrix. As in `matmul`, b is packed into panels and a tile of sums stays in registers.
Each sum takes its terms in one order, however the rows are shared among threads.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minitensor.backends.cpu.emitter import REGISTERS, VECTOR_BYTES
from minitensor.backends.cpu.jit import helper, inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, store_up_to
from minitensor.backends.cpu.matmul_dense import TILE_ROWS
from minitensor.backends.cpu.matrices import STRIP
from minitensor.backends.cpu.staging import U8, write_offsets
from minitensor.backends.cpu.vector import (
    Lanes,
    Pointer,
    Record,
    Scalar,
    advance,
    lane_count,
    load,
    multiply_add,
    pointer,
    select,
    store,
    zeros_for,
)
from minitensor.backends.encoding import function_codes

(RELU,) = function_codes("conv", "relu")
Tile = tuple[Lanes, ...]  # a vector of sums for each of TILE_ROWS rows

_TILES = 2 if REGISTERS >= 32 else 1  # side by side. They share what they read of the image
_BLOCK_ROWS = 16 * TILE_ROWS  # their sums stay in cache from one depth block to the next
_MOST_DEPTH = 128  # terms in a depth block. Its panel and a cache line of the image for each term fit in L1
_PACKED_TERMS = 1024  # rows of b that are packed together, and stay in L2 for all the rows of a

# Scratch holds b's panels, then the tables.
_TABLES_AT = _PACKED_TERMS * STRIP * VECTOR_BYTES
SCRATCH_BYTES = _TABLES_AT + 8 * (2 * _PACKED_TERMS + 3 * _BLOCK_ROWS)


class _Rows(NamedTuple):
    """Some rows of a matrix: row i begins at `start + offsets[i]`."""

    start: Pointer
    offsets: Pointer


class _Block(NamedTuple):
    """A product of some rows and terms with one panel: out = windows @ panel + addend."""

    out: _Rows
    addend: _Rows
    adds: bool
    applies_relu: bool
    terms: Pointer  # the offset of each term within a window
    panel: Pointer
    panel_length: int  # from one panel to the next
    rows: int
    depth: int
    width: int


@inlined
def _tile_rows(windows: _Rows, first: int, rows: int) -> tuple[Pointer, ...]:
    """Where TILE_ROWS rows begin. Rows past the end repeat the last one, and are not stored."""
    start, offsets = windows
    last = rows - 1
    return (
        advance(start, offsets[first]),
        advance(start, offsets[min(first + 1, last)]),
        advance(start, offsets[min(first + 2, last)]),
        advance(start, offsets[min(first + 3, last)]),
        advance(start, offsets[min(first + 4, last)]),
        advance(start, offsets[min(first + 5, last)]),
    )


@inlined
def _add_term(totals: Tile, a: tuple[Pointer, ...], term: int, b: Lanes) -> Tile:
    """Written out row by row, so that LLVM keeps every sum in a register."""
    return (
        multiply_add(a[0][term], b, totals[0]),
        multiply_add(a[1][term], b, totals[1]),
        multiply_add(a[2][term], b, totals[2]),
        multiply_add(a[3][term], b, totals[3]),
        multiply_add(a[4][term], b, totals[4]),
        multiply_add(a[5][term], b, totals[5]),
    )


@inlined
def _finish(totals: Tile, block: _Block, first: int, column: int) -> None:
    out = block.out
    addend = block.addend
    width = block.width - column
    for i in range(TILE_ROWS):
        if first + i < block.rows:
            total = totals[i]
            if block.adds:
                total = total + load_up_to(addend.start, addend.offsets[first + i] + column, width, total)
            if block.applies_relu:
                total = select(total < 0, 0, total)  # a NaN passes through
            store_up_to(out.start, out.offsets[first + i] + column, width, total)


@helper
def _multiply(windows: _Rows, block: _Block) -> None:
    """It is compiled for float windows and for uint8 ones, which are converted as they are read."""
    panel = block.panel
    terms = block.terms
    lanes = lane_count(panel)
    zeros = zeros_for(panel)
    for first in range(0, block.rows, TILE_ROWS):
        a = _tile_rows(windows, first, block.rows)
        left = right = (zeros, zeros, zeros, zeros, zeros, zeros)
        if _TILES == 2 and block.width > lanes:
            for k in range(block.depth):
                left = _add_term(left, a, terms[k], load(panel, k * lanes))
                right = _add_term(right, a, terms[k], load(panel, block.panel_length + k * lanes))
            _finish(right, block, first, lanes)
        else:
            for k in range(block.depth):
                left = _add_term(left, a, terms[k], load(panel, k * lanes))
        _finish(left, block, first, 0)


@pasted
def _pack(panels: Pointer, b: _Rows, terms: int, width: int, column_stride: int) -> None:
    """Copy b (terms, width) into panels that are `terms` long, with zeros after the last column."""
    lanes = lane_count(panels)
    zeros = zeros_for(panels)
    for k in range(terms):
        row = advance(b.start, b.offsets[k])
        for j in range(0, width, lanes):
            target = advance(panels, j * terms + k * lanes)
            if column_stride == 1:
                store(target, 0, load_up_to(row, j, width - j, zeros))
            else:
                store(target, 0, zeros)
                for lane in range(min(lanes, width - j)):
                    target[lane] = row[(j + lane) * column_stride]


@inlined
def _even_share(total: int, most: int) -> int:
    """The length of the fewest pieces of at most `most`, made as equal as they can be."""
    pieces = (total + most - 1) // most
    return (total + pieces - 1) // pieces


@inlined
def _group_start(operand: Record, group: int, like: Scalar) -> Pointer:
    return advance(pointer(operand.address, like), group * operand.strides[0])


@pasted
def _conv(op: Record, scratch: int, zero: Scalar) -> int:
    out = op.operands[0]
    a = op.operands[1]
    b = op.operands[2]
    has_addend = op.count == 4
    addend = op.operands[3 if has_addend else 0]
    m = out.shape[1] * out.shape[2] * out.shape[3]
    n = out.shape[4]
    k = b.shape[1] * b.shape[2] * b.shape[3]

    panels = pointer(scratch, zero)
    lanes = lane_count(panels)
    a_terms = pointer(scratch + _TABLES_AT, np.int64(0))
    b_terms = advance(a_terms, _PACKED_TERMS)
    a_rows = advance(b_terms, _PACKED_TERMS)
    out_rows = advance(a_rows, _BLOCK_ROWS)
    addend_rows = advance(out_rows, _BLOCK_ROWS)

    packed_terms = _even_share(k, _PACKED_TERMS)
    for group in range(out.shape[0]):
        for first_column in range(0, n, STRIP * lanes):
            width = min(STRIP * lanes, n - first_column)
            for first_term in range(0, k, packed_terms):
                terms = min(packed_terms, k - first_term)
                write_offsets(a, 4, first_term, terms, a_terms)
                write_offsets(b, 1, first_term, terms, b_terms)
                b_start = advance(_group_start(b, group, zero), first_column * b.strides[4])
                _pack(panels, _Rows(b_start, b_terms), terms, width, b.strides[4])

                depth = _even_share(terms, _MOST_DEPTH)
                for first_row in range(0, m, _BLOCK_ROWS):
                    rows = min(_BLOCK_ROWS, m - first_row)
                    write_offsets(a, 1, first_row, rows, a_rows)
                    write_offsets(out, 1, first_row, rows, out_rows)
                    write_offsets(addend, 1, first_row, rows, addend_rows)
                    for p in range(0, terms, depth):
                        # Later depths add to what earlier ones left, and only the last applies the function.
                        is_first = first_term + p == 0
                        is_last = first_term + min(p + depth, terms) == k
                        for j in range(0, width, _TILES * lanes):
                            column = first_column + j
                            sums = _Rows(advance(_group_start(out, group, zero), column), out_rows)
                            given = _Rows(advance(_group_start(addend, group, zero), column), addend_rows)
                            block = _Block(
                                out=sums,
                                addend=given if is_first else sums,
                                adds=has_addend or not is_first,
                                applies_relu=is_last and op.function == RELU,
                                terms=advance(a_terms, p),
                                panel=advance(panels, j * terms + p * lanes),
                                panel_length=terms * lanes,
                                rows=rows,
                                depth=min(depth, terms - p),
                                width=width - j,
                            )
                            if a.dtype == U8:
                                _multiply(_Rows(_group_start(a, group, np.uint8(0)), a_rows), block)
                            else:
                                _multiply(_Rows(_group_start(a, group, zero), a_rows), block)
    return 0


def conv_float32(op: Record, scratch: int) -> int:
    return _conv(op, scratch, np.float32(0))


def conv_float64(op: Record, scratch: int) -> int:
    return _conv(op, scratch, np.float64(0))
