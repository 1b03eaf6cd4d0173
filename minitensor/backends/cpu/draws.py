"""The `random` kernel."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends import ops
from minitensor.backends.cpu.exponentials import COS, LOG, SQRT, on_singles, sines
from minitensor.backends.cpu.jit import inlined
from minitensor.backends.cpu.staging import F32
from minitensor.backends.cpu.vector import Pointer, Record, advance, pointer
from minitensor.backends.encoding import function_codes

(UNIFORM,) = function_codes("random", "uniform")
_STEP = np.uint64(ops.RANDOM_STEP)
_FIRST, _SECOND = (np.uint64(multiplier) for multiplier in ops.RANDOM_MULTIPLIERS)
_CHUNK = 512


@inlined
def _bits(key: np.uint64, number: np.uint64) -> np.uint64:
    bits = key + number * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inlined
def _halves(bits: np.uint64) -> tuple[float, float]:
    """Two uniform numbers, in (0, 1] and [0, 1)."""
    high, low = np.int64(bits >> np.uint64(32)), np.int64(bits & np.uint64(0xFFFFFFFF))
    return float(high + 1) * 2.0**-32, float(low) * 2.0**-32


@inlined
def _normal_singles(out: Pointer, count: int, key: np.uint64, first: np.uint64, scratch: int) -> None:
    """Box–Muller on vectors. What float32 loses of a number near 1 is much of its log, so it is kept."""
    angles = pointer(scratch, np.float32(0))
    lost = advance(angles, _CHUNK)
    for i in range(count):
        size, turn = _halves(_bits(key, first + np.uint64(i)))
        out[i], angles[i], lost[i] = size, (turn - 0.5) * math.tau, size / np.float32(size) - 1
    on_singles(LOG, out, out, count)
    for i in range(count):
        out[i] = np.float32(-2) * (out[i] + lost[i])
    on_singles(SQRT, out, out, count)
    sines(COS, angles, angles, count)
    for i in range(count):
        out[i] *= -angles[i]


def random(op: Record, scratch: int) -> int:
    out, state = op.operands[0], pointer(op.operands[1].address, np.uint64(0))
    singles, doubles = pointer(out.address, np.float32(0)), pointer(out.address, np.float64(0))
    key, first, count = state[0], state[1], out.size
    if out.dtype == F32 and op.function == UNIFORM:
        for i in range(count):
            singles[i] = np.int32(_bits(key, first + np.uint64(i)) >> np.uint64(40)) * np.float32(2.0**-24)
    elif out.dtype == F32:
        for i in range(0, count, _CHUNK):
            _normal_singles(advance(singles, i), min(_CHUNK, count - i), key, first + np.uint64(i), scratch)
    elif op.function == UNIFORM:
        for i in range(count):
            doubles[i] = np.int64(_bits(key, first + np.uint64(i)) >> np.uint64(11)) * 2.0**-53
    else:
        for i in range(count):
            size, turn = _halves(_bits(key, first + np.uint64(i)))
            doubles[i] = math.sqrt(-2 * math.log(size)) * math.cos(math.tau * turn)
    return 0
