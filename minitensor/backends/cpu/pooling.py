"""The `pool` kernel: the maximum of each window, or its gradient. A vector holds a pixel's channels."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.cpu.jit import inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, maximum, store_up_to
from minitensor.backends.cpu.staging import write_offsets
from minitensor.backends.cpu.vector import (
    Lanes,
    Pointer,
    Record,
    Scalar,
    advance,
    lane_count,
    pointer,
    select,
    zeros_for,
)
from minitensor.backends.encoding import function_codes

MAX, GATED = function_codes("pool", "max", "gated_max_gradient")
_BLOCK = 256  # windows whose offsets are worked out together


@inlined
def _pixel(windows: Record, i: int, j: int) -> int:
    """The offset of a pixel within a window."""
    return int(i * windows.strides[3] + j * windows.strides[4])


@inlined
def _largest(windows: Record, window: Pointer, width: int) -> Lanes:
    largest = zeros_for(window) - math.inf
    for i in range(windows.shape[3]):
        for j in range(windows.shape[4]):
            largest = maximum(largest, load_up_to(window, _pixel(windows, i, j), width, largest))
    return largest


@pasted
def _pool(op: Record, scratch: int, zero: Scalar) -> int:
    out = op.operands[0]
    windows = op.operands[1]
    dy = op.operands[op.count - 1]  # only for the gradient
    count = windows.shape[0] * windows.shape[1] * windows.shape[2]
    channels = windows.shape[5]
    out_offsets = pointer(scratch, np.int64(0))
    window_offsets = advance(out_offsets, _BLOCK)
    dy_offsets = advance(window_offsets, _BLOCK)
    for first in range(0, count, _BLOCK):
        length = min(_BLOCK, count - first)
        write_offsets(out, 0, first, length, out_offsets)
        write_offsets(windows, 0, first, length, window_offsets)
        write_offsets(dy, 0, first, length, dy_offsets)
        for at in range(length):
            for c in range(0, channels, lane_count(pointer(out.address, zero))):
                width = channels - c
                target = advance(pointer(out.address, zero), out_offsets[at] + c)
                window = advance(pointer(windows.address, zero), window_offsets[at] + c)
                largest = _largest(windows, window, width)
                if op.function == MAX:
                    store_up_to(target, 0, width, largest)
                    continue
                # The first maximum takes the gradient, and leaves 0 for any later one.
                remaining = load_up_to(pointer(dy.address, zero), dy_offsets[at] + c, width, largest)
                if op.function == GATED:
                    remaining = remaining * select(largest > 0, zeros_for(window) + 1, 0)
                for i in range(windows.shape[3]):
                    for j in range(windows.shape[4]):
                        x = load_up_to(window, _pixel(windows, i, j), width, largest)
                        taken = select(x == largest, remaining, select(x != x, remaining, 0))
                        remaining = select(x == largest, 0, select(x != x, 0, remaining))
                        store_up_to(target, _pixel(out, i, j), width, taken)
    return 0


def pool_float32(op: Record, scratch: int) -> int:
    return _pool(op, scratch, np.float32(0))


def pool_float64(op: Record, scratch: int) -> int:
    return _pool(op, scratch, np.float64(0))
