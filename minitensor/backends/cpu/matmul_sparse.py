"""The product that skips a's zeros. Most ReLU activations are zeros, and so are their gradients.

Each row of a gets a list of where it is not zero. A row of the output, a strip wide, then stays in registers
and adds up the rows of b that the list names: 8 registers, enough to hide the latency of a multiply-add.
Each of those loads its own operand, so b is taken in slices that fit L1.

The terms are added in the dense kernel's order, so both give the same bits.
"""

from __future__ import annotations

import numpy as np

from minitensor.backends.cpu.emitter import VECTOR_BYTES
from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.lanes import load_up_to
from minitensor.backends.cpu.matrices import DEPTH, STRIP, Epilogue, Matrix, finish_strip, submatrix
from minitensor.backends.cpu.vector import (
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
BYTES_PER_ROW = _SLICES * _LIST_BYTES + STRIP * VECTOR_BYTES

# For each byte, the positions of its ones, a byte each.
_POSITIONS = np.array(
    [int.from_bytes(bytes(i for i in range(8) if byte >> i & 1), "little") for byte in range(256)], np.uint64
)
_EACH_BYTE = np.uint64(0x0101010101010101)


@inlined
def _list_address(scratch: int, rows: int, row: int, first: int) -> int:
    """Scratch holds a strip of sums in progress for each row, then a list for each slice of each row."""
    return scratch + rows * STRIP * VECTOR_BYTES + (first // SLICE * rows + row) * _LIST_BYTES


@helper
def list_non_zeros(a: Matrix, rows: int, depth: int, scratch: int) -> int:
    """Write the lists of a's non-zero positions into scratch, and return their total. A NaN is non-zero."""
    lanes = lane_count(a.start)
    zeros = zeros_for(a.start)
    total = 0
    for i in range(rows):
        for first in range(0, depth, SLICE):
            row = submatrix(a, i, first).start
            positions = _list_address(scratch, rows, i, first)
            count = 0
            for k in range(0, min(SLICE, depth - first), lanes):
                bits = lane_bits(load_up_to(row, k, depth - first - k, zeros) != zeros)
                for lane in range(0, lanes, 8):
                    byte = bits >> lane & 255
                    packed = _POSITIONS[byte] + np.uint64(k + lane) * _EACH_BYTE
                    # All 8 bytes are written. The next write covers those that are not positions.
                    pointer(positions + count, packed)[0] = packed
                    count += count_ones(byte)
            pointer(positions, np.uint8(0))[count] = _END
            total += count
    return total


@inlined
def _load_four(strip: Pointer, at: int, step: int) -> tuple[Lanes, ...]:
    return load(strip, at), load(strip, at + step), load(strip, at + 2 * step), load(strip, at + 3 * step)


@inlined
def panels_read(width: int, lanes: int) -> int:
    """A whole strip or half of one. The half has its own loop, since with AVX-512 it is a layer of 64."""
    return STRIP if width > STRIP // 2 * lanes else STRIP // 2


@helper
def is_finite(strip: Pointer, depth: int, width: int) -> bool:
    """Whether a's zeros can be skipped for this strip: 0 × inf and 0 × NaN are NaN, and not 0."""
    lanes = lane_count(strip)
    c0 = c1 = zeros_for(strip)
    for panel in range(0, panels_read(width, lanes), 2):
        for k in range(panel * DEPTH, panel * DEPTH + depth):
            c0 = c0 + load(strip, k * lanes)
            c1 = c1 + load(strip, (DEPTH + k) * lanes)
    return bool(lane_sum((c0 + c1) * 0) == 0)


@helper
def sparse_product(
    a: Matrix, rows: int, depth: int, scratch: int, strip: Pointer, width: int, epilogue: Epilogue
) -> None:
    """a (rows, depth), with contiguous rows, times a strip (depth, width)."""
    lanes = lane_count(strip)
    zeros = zeros_for(strip)
    is_half = panels_read(width, lanes) < STRIP
    for first in range(0, depth, SLICE):
        b = advance(strip, first * lanes)
        for i in range(rows):
            row = submatrix(a, i, first).start
            positions = pointer(_list_address(scratch, rows, i, first), np.uint8(0))
            partial = advance(pointer(scratch, strip[0]), i * STRIP * lanes)
            c0, c1, c2, c3 = _load_four(partial, 0, lanes) if first else (zeros, zeros, zeros, zeros)
            while is_half and positions[0] != _END:
                k = np.int64(positions[0])
                positions = advance(positions, 1)
                c0 = multiply_add(row[k], load(b, k * lanes), c0)
                c1 = multiply_add(row[k], load(b, (DEPTH + k) * lanes), c1)
            while positions[0] != _END:
                k = np.int64(positions[0])
                positions = advance(positions, 1)
                factor = row[k]
                b0, b1, b2, b3 = _load_four(b, k * lanes, DEPTH * lanes)
                c0 = multiply_add(factor, b0, c0)
                c1 = multiply_add(factor, b1, c1)
                c2 = multiply_add(factor, b2, c2)
                c3 = multiply_add(factor, b3, c3)
            if first + SLICE < depth:
                for panel, total in enumerate((c0, c1, c2, c3)):
                    store(partial, panel * lanes, total)
            else:
                finish_strip(epilogue, i, 0, width, (c0, c1, c2, c3))
