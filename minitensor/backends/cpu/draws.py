"""The `random` kernel."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends import ops
from minitensor.backends.cpu.exponentials import COS, LOG, SQRT, exponential_or_sqrt, sin_or_cos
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
    """SplitMix64's hash: 64 random bits for draw `number` of the stream `key`."""
    bits = key + number * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inlined
def _two_uniforms(bits: np.uint64) -> tuple[float, float]:
    """Two uniform numbers, in (0, 1] and [0, 1)."""
    high = np.int64(bits >> np.uint64(32))
    low = np.int64(bits & np.uint64(0xFFFFFFFF))
    return float(high + 1) * 2.0**-32, float(low) * 2.0**-32


@inlined
def _normal_float32(out: Pointer, count: int, key: np.uint64, first: np.uint64, scratch: int) -> None:
    """Box–Muller on vectors: √(−2 log u) cos(2πv).

    Near 1, rounding u to float32 would spoil log u. So the relative error is kept, and added to the log.
    """
    angles = pointer(scratch, np.float32(0))
    rounding = advance(angles, _CHUNK)
    for i in range(count):
        u, v = _two_uniforms(_bits(key, first + np.uint64(i)))
        out[i] = u
        angles[i] = (v - 0.5) * math.tau
        rounding[i] = u / np.float32(u) - 1
    exponential_or_sqrt(LOG, out, out, count)
    for i in range(count):
        out[i] = np.float32(-2) * (out[i] + rounding[i])
    exponential_or_sqrt(SQRT, out, out, count)
    sin_or_cos(COS, angles, angles, count)
    for i in range(count):
        out[i] *= -angles[i]  # the angle was 2πv − π, which negates the cosine


def random(op: Record, scratch: int) -> int:
    out = op.operands[0]
    state = pointer(op.operands[1].address, np.uint64(0))
    singles = pointer(out.address, np.float32(0))
    doubles = pointer(out.address, np.float64(0))
    key = state[0]
    first = state[1]
    count = out.size
    if out.dtype == F32 and op.function == UNIFORM:
        for i in range(count):
            singles[i] = np.int32(_bits(key, first + np.uint64(i)) >> np.uint64(40)) * np.float32(2.0**-24)
    elif out.dtype == F32:
        for i in range(0, count, _CHUNK):
            _normal_float32(advance(singles, i), min(_CHUNK, count - i), key, first + np.uint64(i), scratch)
    elif op.function == UNIFORM:
        for i in range(count):
            doubles[i] = np.int64(_bits(key, first + np.uint64(i)) >> np.uint64(11)) * 2.0**-53
    else:
        for i in range(count):
            u, v = _two_uniforms(_bits(key, first + np.uint64(i)))
            doubles[i] = math.sqrt(-2 * math.log(u)) * math.cos(math.tau * v)
    return 0
