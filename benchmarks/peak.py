"""The machine's float32 peak: nothing but independent multiply-adds, on every core at once."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from minitensor.backends.cpu.emitter import VECTOR_BYTES
from minitensor.backends.cpu.vector import lane_sum, multiply_add, splat

ROUNDS, CHAINS = 5_000_000, 6


@numba.njit(nogil=True)
def _multiply_adds(x: float) -> float:
    a = splat(x)
    c0, c1, c2, c3, c4, c5 = a + 1, a + 2, a + 3, a + 4, a + 5, a + 6
    for _ in range(ROUNDS):
        c0, c1, c2 = multiply_add(c0, a, a), multiply_add(c1, a, a), multiply_add(c2, a, a)
        c3, c4, c5 = multiply_add(c3, a, a), multiply_add(c4, a, a), multiply_add(c5, a, a)
    return lane_sum(c0 + c1 + c2 + c3 + c4 + c5)


def peak_flops(cores: int) -> float:
    seconds = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(30):
            began = time.perf_counter()
            list(pool.map(_multiply_adds, [np.float32(0.5)] * cores))
            seconds.append(time.perf_counter() - began)
    return cores * ROUNDS * CHAINS * 2 * (VECTOR_BYTES // 4) / min(seconds)
