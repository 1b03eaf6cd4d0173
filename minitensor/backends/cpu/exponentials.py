"""exp, log, sqrt, sigmoid, erf, tanh, sin and cos on float32 vectors, good to a few last places."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.cpu.jit import formula, helper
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

EXP, LOG, SQRT, SIGMOID, ERF, COS = function_codes("map", "exp", "log", "sqrt", "sigmoid", "erf", "cos")
EXPONENTIALS = EXP, LOG, SIGMOID, ERF, SQRT

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# π is split likewise, so that its multiples are exact for angles up to _LARGEST_ANGLE.
_PI_HIGH = 201 / 64
_PI_MIDDLE = 2029 / 2**21
_PI_LOW = math.pi - _PI_HIGH - _PI_MIDDLE
_LARGEST_ANGLE = 4096
# tanh(x) / x as a ratio of polynomials in x², highest power first: a minimax fit on [0, 9], good to 2·10⁻⁸.
_TANH_NUMERATOR = 1.341982438e-08, 2.06612641e-05, 0.003498996159, 0.1338398034, 1.0
_TANH_DENOMINATOR = 7.804730311e-07, 0.0003291038515, 0.02589020668, 0.4671730182, 1.0
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
_ERF_SCALE = 0.3275911
_ERF_POLYNOMIAL = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
_ROUNDER = 1.5 * 2**23  # a float32 this large has no bits after the point


@formula
def _rounded(x: Lanes) -> Lanes:
    return x + _ROUNDER - _ROUNDER


@formula
def _times_two_to(x: Lanes, n: Lanes) -> Lanes:
    """In two steps, since 2ⁿ itself may be out of range."""
    half = _rounded(n * 0.5)
    return x * power_of_two(half) * power_of_two(n - half)


@formula
def _exp_near_zero(r: Lanes, zeros: Lanes) -> Lanes:
    series = zeros + _EXP_SERIES[0]
    for term in range(1, len(_EXP_SERIES)):
        series = multiply_add(series, r, _EXP_SERIES[term])
    return series


@formula
def _exp(x: Lanes, zeros: Lanes) -> Lanes:
    """2ⁿ eʳ, where |r| ≤ ln(2) / 2 and a Taylor series gives eʳ."""
    # Outside these bounds, the result is 0 or infinite. A NaN fails both comparisons, and passes through r.
    bounded = select(x > 89, zeros + 89, x)
    bounded = select(bounded < -105, zeros - 105, bounded)
    n = _rounded(bounded * (1 / math.log(2)))
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, bounded))
    return _times_two_to(_exp_near_zero(r, zeros), select(x != x, zeros, n))


@formula
def _sigmoid(x: Lanes, zeros: Lanes) -> Lanes:
    """1 / (1 + 2ⁿ eʳ), with n and r as in `_exp`. A NaN fails both comparisons, and passes through r."""
    bounded = select(x > 87, zeros + 87, select(x < -89, zeros - 89, x))  # 2¹²⁸ is infinite, which gives 0
    n = _rounded(bounded * (-1 / math.log(2)))
    r = multiply_add(n, -_LN2_LOW, n * -_LN2_HIGH - bounded)
    return 1 / multiply_add(_exp_near_zero(r, zeros), power_of_two(select(x != x, zeros, n)), 1)


@formula
def _log(x: Lanes, zeros: Lanes) -> Lanes:
    """n ln(2) + 2 artanh(s), where x = 2ⁿ m, with m within a factor of √2 of 1, and s = (m − 1) / (m + 1)."""
    boost = select(x < 2.0**-100, zeros + 30, 0)  # scale tiny values by 2³⁰, so that none is denormal
    boosted = absolute(x) * power_of_two(boost)
    n = exponent(boosted * math.sqrt(2))
    m = _times_two_to(boosted, 0 - n)
    s = (m - 1) / (m + 1)
    series = zeros + 2 / 9
    for term in range(7, 0, -2):
        series = multiply_add(series, s * s, 2 / term)
    result = (n - boost) * _LN2_HIGH + multiply_add(n - boost, _LN2_LOW, s * series)
    if_positive = select(x < math.inf, result, x)
    otherwise = select(x == 0, zeros - math.inf, math.nan)
    return select(x > 0, if_positive, otherwise)


@formula
def _erf(x: Lanes, zeros: Lanes) -> Lanes:
    """A Taylor series near 0, and further out formula 7.1.26 of Abramowitz and Stegun, good to 1.5·10⁻⁷."""
    series = zeros + 1
    for n in range(6, 0, -1):
        series = multiply_add(series, x * x * ((1 - 2 * n) / (n * (2 * n + 1))), 1)
    t = 1 / multiply_add(absolute(x), _ERF_SCALE, 1)
    polynomial = zeros
    for coefficient in _ERF_POLYNOMIAL:
        polynomial = (polynomial + coefficient) * t
    magnitude = 1 - polynomial * _exp(0 - x * x, zeros)
    far = select(x < 0, 0 - magnitude, magnitude)
    return select(absolute(x) < 0.5, x * series * (2 / math.sqrt(math.pi)), far)


@formula
def _sine(x: Lanes, zeros: Lanes, shift: Scalar) -> Lanes:
    """sin(x + shift π) = ±sin r, where x = (n − shift) π + r with |r| ≤ π / 2, by a Taylor series."""
    n = _rounded(x * (1 / math.pi) + shift)
    turns = n - shift
    r = x - turns * _PI_HIGH - turns * _PI_MIDDLE - turns * _PI_LOW
    series = zeros + 1
    for term in range(12, 0, -2):
        series = multiply_add(series, r * r * (-1 / (term * (term + 1))), 1)
    sine = minimum(maximum(r * series, zeros - 1), zeros + 1)
    is_even = n == 2 * _rounded(n * 0.5)
    return select(is_even, sine, 0 - sine)


@formula
def tanh(x: Lanes, zeros: Lanes) -> Lanes:
    """Beyond ±9, tanh is ±1 in float32. A NaN fails every comparison, and so passes through."""
    square = x * x
    numerator = zeros + _TANH_NUMERATOR[0]
    denominator = zeros + _TANH_DENOMINATOR[0]
    for term in range(1, len(_TANH_NUMERATOR)):
        numerator = multiply_add(numerator, square, _TANH_NUMERATOR[term])
        denominator = multiply_add(denominator, square, _TANH_DENOMINATOR[term])
    ratio = select(absolute(x) > 9, x, x * numerator / denominator)
    return select(ratio > 1, zeros + 1, select(ratio < -1, zeros - 1, ratio))


@formula
def exponential(function: int, x: Lanes, zeros: Lanes) -> Lanes:
    """The function with that code, which is one of EXPONENTIALS."""
    if function == EXP:
        return _exp(x, zeros)
    if function == LOG:
        return _log(x, zeros)
    if function == SIGMOID:
        return _sigmoid(x, zeros)
    if function == ERF:
        return _erf(x, zeros)
    return sqrt(x)


@helper
def sin_or_cos(function: int, out: Pointer, values: Pointer, count: int) -> None:
    """Large angles are copied through, then given to the C library. No result depends on its neighbours."""
    zeros = zeros_for(out)
    shift = np.float32(0.5 if function == COS else 0)
    lanes = lane_count(out)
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
def tanh_float32(out: Pointer, values: Pointer, count: int) -> None:
    zeros = zeros_for(out)
    for i in range(0, count, lane_count(out)):
        store_up_to(out, i, count - i, tanh(load_up_to(values, i, count - i, zeros), zeros))


@helper
def exponential_or_sqrt(function: int, out: Pointer, values: Pointer, count: int) -> None:
    zeros = zeros_for(out)
    for i in range(0, count, lane_count(out)):
        x = load_up_to(values, i, count - i, zeros)
        store_up_to(out, i, count - i, exponential(function, x, zeros))
