"""The `reduce` kernel: x (outer, n, inner) to out (outer, inner)."""

from __future__ import annotations

import numpy as np

from minitensor.backends.cpu.jit import inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, store_up_to
from minitensor.backends.cpu.vector import (
    Lanes,
    Pointer,
    Record,
    Scalar,
    advance,
    lane_count,
    lane_sum,
    pointer,
    splat,
)
from minitensor.backends.encoding import function_codes

SUM, MAX, ARGMAX, ARGMIN = function_codes("reduce", "sum", "max", "argmax", "argmin")
_BLOCK = 256  # vectors summed before they join the total; two levels keep float32's rounding small


@inlined
def _sum_vectors(x: Pointer, count: int, stride: int, end: int, width: int, zeros: Lanes) -> Lanes:
    """Sum `count` vectors of `width` lanes, `stride` apart, reading nothing at or past `end`."""
    total = zeros
    for first in range(0, count, _BLOCK):
        partial = zeros
        for i in range(first, min(first + _BLOCK, count)):
            partial = partial + load_up_to(x, i * stride, min(width, end - i * stride), zeros)
        total = total + partial
    return total


@inlined
def _position_of_extreme(x: Pointer, n: int, stride: int, largest: bool) -> int:
    """The position of the largest or smallest value, or of the first NaN if there is one, as in NumPy."""
    position = 0
    best = x[0]
    for i in range(n):
        value = x[i * stride]
        if value != value:
            return i
        if (value > best) if largest else (value < best):
            position = i
            best = value
    return position


@pasted
def _reduce(op: Record, zero: Scalar) -> int:
    source = op.operands[1]
    function = op.function
    outer = source.shape[0]
    n = source.shape[1]
    inner = source.shape[2]
    out = pointer(op.operands[0].address, zero)
    positions = pointer(op.operands[0].address, np.int64(0))
    lanes = lane_count(out)
    zeros = splat(zero)
    step = source.strides[1] if n > 1 else inner  # more than `inner` for a thread's share of the columns
    for i in range(outer):
        x = advance(pointer(source.address, zero), i * source.strides[0])
        if function == SUM and inner == 1:
            out[i] = lane_sum(_sum_vectors(x, (n + lanes - 1) // lanes, lanes, n, lanes, zeros))
        elif function == SUM:
            for j in range(0, inner, lanes):
                total = _sum_vectors(advance(x, j), n, step, n * step, inner - j, zeros)
                store_up_to(out, i * inner + j, inner - j, total)
        else:
            for j in range(inner):
                position = _position_of_extreme(advance(x, j), n, step, function in (MAX, ARGMAX))
                if function in (ARGMAX, ARGMIN):
                    positions[i * inner + j] = position
                else:
                    out[i * inner + j] = x[position * step + j]
    return 0


def reduce_float32(op: Record, scratch: int) -> int:
    return _reduce(op, np.float32(0))


def reduce_float64(op: Record, scratch: int) -> int:
    return _reduce(op, np.float64(0))


def reduce_int64(op: Record, scratch: int) -> int:
    return _reduce(op, np.int64(0))
