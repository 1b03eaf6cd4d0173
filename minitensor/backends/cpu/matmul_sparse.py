"""The product that skips a's zeros. Most ReLU activations are zeros, and so are their gradients.

Each row of a gets a list of where it is not zero. A row of the output, a strip wide, then stays in registers
and adds up the rows of b that the list names: 8 registers, enough to hide the latency of a multiply-add.
Each of those loads its own operand, so b is taken in slices that fit L1.

The terms are added in the dense kernel's order, so both give the same bits.
"""

from __future__ import annotations

import numpy as np

from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.lanes import load_up_to
from minitensor.backends.cpu.matrices import DEPTH, STRIP, Ending, Matrix, corner, finish_strip
from minitensor.backends.cpu.vector import (
    VECTOR_BYTES,
    Lanes,
    Pointer,
    advance,
    count_ones,
    lane_bits,
    lane_count,
    lane_sum,
    load,
    multiply_add,
    pointer,
    store,
    zeros_for,
)

SLICE = min(max(2**14 // (STRIP * VECTOR_BYTES), 64), 128)  # rows of a strip: 16 KB, or half of most L1s
_SLICES = DEPTH // SLICE
_LIST_BYTES = SLICE + 8
_END = 255  # ends a list; with a count instead, LLVM would unroll the loop and mispredict twice
BYTES_A_ROW = _SLICES * _LIST_BYTES + STRIP * VECTOR_BYTES

# For each byte, the positions of its ones, a byte each.
_POSITIONS = np.array(
    [int.from_bytes(bytes(i for i in range(8) if byte >> i & 1), "little") for byte in range(256)], np.uint64
)
_EACH_BYTE = np.uint64(0x0101010101010101)


@inlined
def _list_of(scratch: int, rows: int, row: int, first: int) -> int:
    """Scratch holds a strip of sums in progress for each row, then a list for each slice of each row."""
    return scratch + rows * STRIP * VECTOR_BYTES + (first // SLICE * rows + row) * _LIST_BYTES


@helper
def list_non_zeros(a: Matrix, rows: int, depth: int, scratch: int) -> int:
    """Returns how many there are. A NaN is one of them."""
    lanes, zeros, total = lane_count(a.start), zeros_for(a.start), 0
    for i in range(rows):
        for first in range(0, depth, SLICE):
            row, positions, count = corner(a, i, first).start, _list_of(scratch, rows, i, first), 0
            for k in range(0, min(SLICE, depth - first), lanes):
                bits = lane_bits(load_up_to(row, k, depth - first - k, zeros) != zeros)
                for lane in range(0, lanes, 8):
                    byte = bits >> lane & 255
                    eight = _POSITIONS[byte] + np.uint64(k + lane) * _EACH_BYTE
                    pointer(positions + count, eight)[0] = eight  # the next eight overwrite the surplus
                    count += count_ones(byte)
            pointer(positions, np.uint8(0))[count] = _END
            total += count
    return total


@inlined
def _across(strip: Pointer, at: int, step: int) -> tuple[Lanes, ...]:
    return load(strip, at), load(strip, at + step), load(strip, at + 2 * step), load(strip, at + 3 * step)


@inlined
def panels_read(width: int, lanes: int) -> int:
    """Half a strip has a loop of its own: with AVX-512 it is a whole layer of 64."""
    return STRIP if width > STRIP // 2 * lanes else STRIP // 2


@helper
def is_finite(strip: Pointer, depth: int, width: int) -> bool:
    """Zero times a NaN or an infinity is a NaN, and may not be skipped."""
    lanes = lane_count(strip)
    c0 = c1 = zeros_for(strip)
    for panel in range(0, panels_read(width, lanes), 2):
        for k in range(panel * DEPTH, panel * DEPTH + depth):
            c0, c1 = c0 + load(strip, k * lanes), c1 + load(strip, (DEPTH + k) * lanes)
    return bool(lane_sum((c0 + c1) * 0) == 0)


@helper
def sparse_product(
    a: Matrix, rows: int, depth: int, scratch: int, strip: Pointer, width: int, ending: Ending
) -> None:
    """a (rows, depth), with contiguous rows, times a strip (depth, width)."""
    lanes, zeros = lane_count(strip), zeros_for(strip)
    is_half = panels_read(width, lanes) < STRIP
    for first in range(0, depth, SLICE):
        b = advance(strip, first * lanes)
        for i in range(rows):
            row = corner(a, i, first).start
            positions = pointer(_list_of(scratch, rows, i, first), np.uint8(0))
            partial = advance(pointer(scratch, strip[0]), i * STRIP * lanes)
            c0, c1, c2, c3 = _across(partial, 0, lanes) if first else (zeros, zeros, zeros, zeros)
            while is_half and positions[0] != _END:
                k, positions = np.int64(positions[0]), advance(positions, 1)
                c0 = multiply_add(row[k], load(b, k * lanes), c0)
                c1 = multiply_add(row[k], load(b, (DEPTH + k) * lanes), c1)
            while positions[0] != _END:
                k, positions = np.int64(positions[0]), advance(positions, 1)
                factor, (b0, b1, b2, b3) = row[k], _across(b, k * lanes, DEPTH * lanes)
                c0, c1 = multiply_add(factor, b0, c0), multiply_add(factor, b1, c1)
                c2, c3 = multiply_add(factor, b2, c2), multiply_add(factor, b3, c3)
            if first + SLICE < depth:
                for panel, total in enumerate((c0, c1, c2, c3)):
                    store(partial, panel * lanes, total)
            else:
                finish_strip(ending, i, 0, width, (c0, c1, c2, c3))
