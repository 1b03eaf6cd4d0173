"""The general `map` kernel. A Program that runs for long gets kernels from generated.py in its place.

It works in chunks that fit L1. An operand that is contiguous and of the op's dtype is used where it
lies; any other is first converted into scratch. So each function is written once, for plain vectors,
and needs no variant for broadcasting, strides or mixed dtypes.
"""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.cpu.exponentials import EXPONENTIALS, exponential_or_sqrt, sin_or_cos, tanh_float32
from minitensor.backends.cpu.jit import formula, inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, maximum, minimum, store_up_to, tanh
from minitensor.backends.cpu.staging import F32, F64, I64, copy_long_runs, is_flat, stage
from minitensor.backends.cpu.vector import (
    Lanes,
    Record,
    Scalar,
    absolute,
    advance,
    convert,
    lane_count,
    pointer,
    select,
    splat,
    store,
)
from minitensor.backends.encoding import function_codes

CHUNK = 1024  # elements
_SLOT_BYTES = CHUNK * 8
SCRATCH_BYTES = 5 * _SLOT_BYTES  # the output, three inputs and a spare
_INWARD = 0
_OUTWARD = 1

COPY, NEGATIVE, ABS, SIGN = function_codes("map", "copy", "negative", "abs", "sign")
ADD, SUBTRACT, MULTIPLY, DIVIDE = function_codes("map", "add", "subtract", "multiply", "divide")
MINIMUM, MAXIMUM, CLIP, WHERE = function_codes("map", "minimum", "maximum", "clip", "where")
GATE, LERP = function_codes("map", "gate", "lerp")
EQUAL, NOT_EQUAL, LESS, LESS_EQUAL = function_codes("map", "equal", "not_equal", "less", "less_equal")
AND, OR, XOR = function_codes("map", "bitwise_and", "bitwise_or", "bitwise_xor")
FLOOR_DIVIDE, REMAINDER, POWER, FLOOR = function_codes("map", "floor_divide", "remainder", "power", "floor")
SQRT, EXP, LOG, LOG1P, TANH, SIN, COS = function_codes(
    "map", "sqrt", "exp", "log", "log1p", "tanh", "sin", "cos"
)
SIGMOID, ERF = function_codes("map", "sigmoid", "erf")
_SMALL_SIZE = 16  # elements
# Sets of functions, as masks with a bit for each code.
_SIMPLE = sum(1 << code for code in (COPY, ADD, SUBTRACT, MULTIPLY))
_EXPONENTIAL_OR_SQRT = sum(1 << code for code in EXPONENTIALS)
_ONE_AT_A_TIME = _EXPONENTIAL_OR_SQRT | sum(
    1 << code for code in (AND, OR, XOR, FLOOR_DIVIDE, REMAINDER, POWER, FLOOR, LOG1P, SIN, COS)
)


@formula
def on_vectors(function: int, a: Lanes, b: Lanes, c: Lanes, zero: Lanes) -> Lanes:
    one = zero + 1
    if function == ADD:
        return a + b
    if function == SUBTRACT:
        return a - b
    if function == MULTIPLY:
        return a * b
    if function == DIVIDE:
        return a / b
    if function == GATE:
        return a * select(zero < b, one, zero)
    if function == LERP:
        return a + c * (b - a)
    if function == TANH:
        return tanh(a)
    if function == NEGATIVE:
        return a * -1
    if function == ABS:
        return absolute(a)
    if function == SIGN:
        return select(zero < a, one, select(a < zero, -1, a))
    if function == MINIMUM:
        return minimum(a, b)
    if function == MAXIMUM:
        return maximum(a, b)
    if function == CLIP:
        return minimum(maximum(a, b), c)
    if function == WHERE:
        return select(a != zero, b, c)
    if function == EQUAL:
        return select(a == b, one, zero)
    if function == NOT_EQUAL:
        return select(a != b, one, zero)
    if function == LESS:
        return select(a < b, one, zero)
    if function == LESS_EQUAL:
        return select(a <= b, one, zero)
    return a


@inlined
def _on_scalars(function: int, a: Scalar, b: Scalar) -> Scalar:
    if function == EXP:
        return convert(math.exp(a), a)
    if function == LOG:
        return convert(math.log(a), a)
    if function == LOG1P:
        return convert(math.log1p(a), a)
    if function == SIGMOID:
        return convert(1 / (1 + math.exp(-a)), a)
    if function == ERF:
        return convert(math.erf(a), a)
    if function == SQRT:
        return convert(math.sqrt(a), a)
    if function == SIN:
        return convert(math.sin(a), a)
    if function == COS:
        return convert(math.cos(a), a)
    if function == POWER:
        return convert(math.pow(np.float64(a), np.float64(b)), a)
    if function == FLOOR:
        return convert(np.floor(a), a)
    if function == FLOOR_DIVIDE:
        return convert(a // b, a)
    if function == REMAINDER:
        return np.remainder(a, b)
    if function == AND:
        return convert(np.int64(a) & np.int64(b), a)
    if function == OR:
        return convert(np.int64(a) | np.int64(b), a)
    return convert(np.int64(a) ^ np.int64(b), a)


@inlined
def _element(operand: Record, at: int, zero: Scalar, dtype: int) -> Scalar:
    if operand.address == 0:
        return convert(operand.integer, zero) if dtype == I64 else convert(operand.real, zero)
    return pointer(operand.address, zero)[at * operand.strides[0]]


@inlined
def _is_direct(operand: Record, dtype: int) -> bool:
    """Whether `_element` can read it: a number, or one strided dimension of the right dtype."""
    return bool(operand.address == 0 or (operand.ndim == 1 and operand.dtype == dtype))


@inlined
def _is_one_value(operand: Record) -> bool:
    """Whether it is a number, or a broadcast scalar such as a learning rate."""
    return bool(operand.address == 0 or (operand.ndim == 1 and operand.strides[0] == 0))


@inlined
def _repeat_one_value(operand: Record, count: int, staged: int, spare: int, zero: Scalar, dtype: int) -> None:
    values = pointer(staged, zero)
    if _is_direct(operand, dtype):
        values[0] = _element(operand, 0, zero, dtype)
    else:
        stage(operand, 0, 1, staged, spare, dtype, _INWARD)
    repeated = splat(values[0])
    for i in range(0, count, lane_count(values)):
        store(values, i, repeated)


@pasted
def _map_small(op: Record, zero: Scalar, dtype: int) -> bool:
    """Simple arithmetic on a few elements, without the cost of staging. Returns whether it ran."""
    function = op.function
    result = op.operands[0]
    first = op.operands[1]
    last = op.operands[op.count - 1]
    if result.size > _SMALL_SIZE or not _SIMPLE >> function & 1:
        return False
    if not (_is_direct(result, dtype) and _is_direct(first, dtype) and _is_direct(last, dtype)):
        return False
    for i in range(result.size):
        a = _element(first, i, zero, dtype)
        b = _element(last, i, zero, dtype)
        value = a * b if function == MULTIPLY else a + b if function == ADD else a - b
        pointer(result.address, zero)[i * result.strides[0]] = a if function == COPY else value
    return True


@pasted
def _map(op: Record, scratch: int, zero: Scalar, dtype: int) -> int:
    if _map_small(op, zero, dtype):
        return 0
    function = op.function
    result = op.operands[0]
    spare = scratch + 4 * _SLOT_BYTES
    zeros = splat(zero)
    a = b = c = out = pointer(scratch, zero)
    for start in range(0, result.size, CHUNK):
        count = min(CHUNK, result.size - start)
        # Point out, a, b and c at this chunk of each operand. `c` is the current one, and ends as the last.
        for position in range(op.count):
            operand = op.operands[position]
            staged = scratch + position * _SLOT_BYTES
            c = pointer(staged, zero)
            if is_flat(operand) and operand.dtype == dtype:
                c = advance(pointer(operand.address, zero), start)
            elif position > 0 and _is_one_value(operand):
                if start == 0:  # later chunks reuse it
                    _repeat_one_value(operand, count, staged, spare, zero, dtype)
            elif position > 0:
                stage(operand, start, count, staged, spare, dtype, _INWARD)
            # A missing input repeats the last one, so that all three can be loaded.
            out = c if position == 0 else out
            a = c if position <= 1 else a
            b = c if position <= 2 else b
        if dtype == F32 and _EXPONENTIAL_OR_SQRT >> function & 1:
            exponential_or_sqrt(function, pointer(out, np.float32(0)), pointer(a, np.float32(0)), count)
        elif dtype == F32 and function in (SIN, COS):
            sin_or_cos(function, pointer(out, np.float32(0)), pointer(a, np.float32(0)), count)
        elif dtype == F32 and function == TANH:
            tanh_float32(pointer(out, np.float32(0)), pointer(a, np.float32(0)), count)
        elif _ONE_AT_A_TIME >> function & 1:
            for i in range(count):
                out[i] = _on_scalars(function, a[i], b[i])
        else:
            for i in range(0, count, lane_count(out)):
                left = count - i
                x = load_up_to(a, i, left, zeros)
                y = load_up_to(b, i, left, zeros)
                z = load_up_to(c, i, left, zeros)
                store_up_to(out, i, left, on_vectors(function, x, y, z, zeros))
        if not (is_flat(result) and result.dtype == dtype):
            stage(result, start, count, scratch, spare, dtype, _OUTWARD)
    return 0


def map_float32(op: Record, scratch: int) -> int:
    return _map(op, scratch, np.float32(0), F32)


def map_float64(op: Record, scratch: int) -> int:
    return _map(op, scratch, np.float64(0), F64)


def map_int64(op: Record, scratch: int) -> int:
    if op.function == COPY and copy_long_runs(op.operands[0], op.operands[1]):
        return 0
    return _map(op, scratch, np.int64(0), I64)
