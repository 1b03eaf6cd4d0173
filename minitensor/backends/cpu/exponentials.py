"""exp, log, sqrt, tanh, sin and cos on float32 vectors, good to a few last places."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.lanes import load_up_to, maximum, minimum, store_up_to
from minitensor.backends.cpu.vector import (
    Lanes,
    Pointer,
    Scalar,
    absolute,
    exponent,
    lane_count,
    multiply_add,
    power_of_two,
    select,
    sqrt,
    zeros_for,
)
from minitensor.backends.encoding import function_codes

EXP, LOG, SQRT, SIN, COS = function_codes("map", "exp", "log", "sqrt", "sin", "cos")

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH, _PI_MIDDLE = 201 / 64, 2029 / 2**21  # likewise, with a count of half turns up to _LARGEST_ANGLE
_PI_LOW = math.pi - _PI_HIGH - _PI_MIDDLE
_LARGEST_ANGLE = 4096
# tanh(x) / x as a ratio of polynomials in x², highest power first: a minimax fit on [0, 9], good to 2·10⁻⁸.
_TANH_ABOVE = 1.341982438e-08, 2.06612641e-05, 0.003498996159, 0.1338398034, 1.0
_TANH_BELOW = 7.804730311e-07, 0.0003291038515, 0.02589020668, 0.4671730182, 1.0
_ROUNDER = 1.5 * 2**23  # a float32 this large has no bits after the point


@inlined
def _rounded(x: Lanes) -> Lanes:
    return x + _ROUNDER - _ROUNDER


@inlined
def _times_two_to(x: Lanes, n: Lanes) -> Lanes:
    """In two steps, since 2ⁿ itself may be out of range."""
    half = _rounded(n * 0.5)
    return x * power_of_two(half) * power_of_two(n - half)


@inlined
def _exp(x: Lanes, zeros: Lanes) -> Lanes:
    """2ⁿ eʳ, where |r| ≤ ln(2) / 2 and a Taylor series gives eʳ."""
    bounded = minimum(
        maximum(select(x != x, zeros, x), zeros - 105), zeros + 89
    )  # beyond, it is 0 or infinite
    n = _rounded(bounded * (1 / math.log(2)))
    r = bounded - n * _LN2_HIGH - n * _LN2_LOW
    series = zeros + 1
    for term in range(7, 0, -1):
        series = multiply_add(series, r * (1 / term), 1)
    return select(x != x, x, _times_two_to(series, n))


@inlined
def _log(x: Lanes, zeros: Lanes) -> Lanes:
    """n ln(2) + 2 artanh(s), where x = 2ⁿ m, with m within a factor of √2 of 1, and s = (m − 1) / (m + 1)."""
    lift = select(x < 2.0**-100, zeros + 30, 0)  # out of the denormals
    lifted = absolute(x) * power_of_two(lift)
    n = exponent(lifted * math.sqrt(2))
    m = _times_two_to(lifted, 0 - n)
    s = (m - 1) / (m + 1)
    series = zeros + 2 / 9
    for term in range(7, 0, -2):
        series = multiply_add(series, s * s, 2 / term)
    result = (n - lift) * _LN2_HIGH + multiply_add(n - lift, _LN2_LOW, s * series)
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, zeros - math.inf, math.nan))


@inlined
def _sine(x: Lanes, zeros: Lanes, shift: Scalar) -> Lanes:
    """sin(x + shift π) = ±sin r, where x = (n − shift) π + r with |r| ≤ π / 2, by a Taylor series."""
    n = _rounded(x * (1 / math.pi) + shift)
    turns = n - shift
    r = x - turns * _PI_HIGH - turns * _PI_MIDDLE - turns * _PI_LOW
    series = zeros + 1
    for term in range(12, 0, -2):
        series = multiply_add(series, r * r * (-1 / (term * (term + 1))), 1)
    size = minimum(maximum(r * series, zeros - 1), zeros + 1)
    return select(n == 2 * _rounded(n * 0.5), size, 0 - size)


@helper
def sines(function: int, out: Pointer, values: Pointer, count: int) -> None:
    """A large angle goes to the C library, whatever its neighbours are."""
    zeros, shift, lanes = zeros_for(out), np.float32(0.5 if function == COS else 0), lane_count(out)
    large = False
    for i in range(count):
        large |= abs(values[i]) > _LARGEST_ANGLE
    for i in range(0, count, lanes):
        x = load_up_to(values, i, count - i, zeros)
        store_up_to(out, i, count - i, select(absolute(x) > _LARGEST_ANGLE, x, _sine(x, zeros, shift)))
    for i in range(count if large else 0):
        if abs(out[i]) > _LARGEST_ANGLE:
            out[i] = math.cos(out[i]) if function == COS else math.sin(out[i])


@helper
def tanhs(out: Pointer, values: Pointer, count: int) -> None:
    """From 9 on, it is 1 in float32. A NaN fails every comparison, and so passes through."""
    zeros = zeros_for(out)
    for i in range(0, count, lane_count(out)):
        x = load_up_to(values, i, count - i, zeros)
        square, above, below = x * x, zeros + _TANH_ABOVE[0], zeros + _TANH_BELOW[0]
        for term in range(1, len(_TANH_ABOVE)):
            above = multiply_add(above, square, _TANH_ABOVE[term])
            below = multiply_add(below, square, _TANH_BELOW[term])
        ratio = select(absolute(x) > 9, x, x * above / below)
        store_up_to(out, i, count - i, select(ratio > 1, zeros + 1, select(ratio < -1, zeros - 1, ratio)))


@helper
def on_singles(function: int, out: Pointer, values: Pointer, count: int) -> None:
    zeros = zeros_for(out)
    for i in range(0, count, lane_count(out)):
        x = load_up_to(values, i, count - i, zeros)
        result = _exp(x, zeros) if function == EXP else _log(x, zeros) if function == LOG else sqrt(x)
        store_up_to(out, i, count - i, result)
