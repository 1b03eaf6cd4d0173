"""Small vector functions that several kernels share."""

from __future__ import annotations

from minitensor.backends.cpu.jit import formula, inlined
from minitensor.backends.cpu.vector import (
    Lanes,
    Pointer,
    absolute,
    lane_count,
    load,
    load_masked,
    multiply_add,
    select,
    store,
    store_masked,
)


@inlined
def load_up_to(start: Pointer, at: int, count: int, rest: Lanes) -> Lanes:
    """Where fewer than a vector's worth of elements remain, the missing lanes come from `rest`."""
    return load(start, at) if count >= lane_count(start) else load_masked(start, at, count, rest)


@inlined
def store_up_to(start: Pointer, at: int, count: int, lanes: Lanes) -> None:
    if count >= lane_count(start):
        store(start, at, lanes)
    else:
        store_masked(start, at, count, lanes)


@formula
def maximum(a: Lanes, b: Lanes) -> Lanes:
    """As in NumPy, a NaN on either side wins."""
    return select(a != a, a, select(b < a, a, b))


@formula
def minimum(a: Lanes, b: Lanes) -> Lanes:
    return select(a != a, a, select(a < b, a, b))


@formula
def tanh(x: Lanes) -> Lanes:
    """e / (e + 2), where e = exp(2|x|) − 1: a Taylor series gives e for |x| / 64, and six doublings the rest.

    The doublings magnify rounding only where tanh has flattened out. Past 20 it is 1 even in float64.
    """
    small = select(absolute(x) < 20, absolute(x), 20) * (2 / 64)
    e = small * (1 / 9) + 1
    for n in range(8, 1, -1):
        e = multiply_add(e, small * (1 / n), 1)
    e = e * small
    for _ in range(6):
        e = e * (e + 2)  # exp(2y) − 1, from exp(y) − 1
    magnitude = e / (e + 2)
    return select(x < 0, 0 - magnitude, select(x > 0, magnitude, x))  # a NaN passes through
