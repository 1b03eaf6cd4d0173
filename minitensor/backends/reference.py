"""The `numpy` backend: each op in plain NumPy. Every other backend is tested against it."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from minitensor.backends import ops, reference_tables
from minitensor.backends.base import Backend, Executable
from minitensor.backends.dtypes import FLOAT32, FLOAT64, Array, DType
from minitensor.backends.memory import Buffer, View, row_major_strides
from minitensor.backends.ops import Op

_CACHE_LINE = 64
_SMALLEST_ALIGNED = 4096  # bytes; below it, aligning costs more than it saves
_SMALLEST_NORMAL = {dtype: np.array(np.finfo(dtype).tiny) for dtype in (FLOAT32, FLOAT64)}
_ZERO = {dtype: np.zeros((), dtype) for dtype in (FLOAT32, FLOAT64)}
_LARGEST_BLOCK = 2**18  # elements of a convolution's windows that are copied at a time

# Compiled kernels cannot warn, and backends must agree. NumPy keeps its error state in a context variable, so
# `without_warnings().run(function, ...)` does what `np.errstate` does, in a tenth of the time.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
without_warnings = _quiet.copy  # a copy, since two threads cannot be in one context

_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "copy": lambda a: a,
    "identity": lambda a: a,
    "relu": lambda a: np.maximum(a, 0),
    "clip": lambda a, low, high: np.minimum(np.maximum(a, low), high),
    "gate": lambda a, b: a * (b > 0),
    "lerp": lambda a, b, c: a + c * (b - a),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def numpy_function(name: str) -> Callable[..., Any]:
    """One of the op set's functions, on arrays."""
    function: Callable[..., Any] = _NOT_IN_NUMPY.get(name) or getattr(np, name)
    return function


def _map(op: Op, out: Array, *inputs: Array | float) -> None:
    function = numpy_function(op.function)
    arrays = [np.asarray(operand, op.dtype) for operand in inputs]
    if isinstance(function, np.ufunc):
        function(*arrays, out=out, casting="unsafe")
    else:
        out[...] = function(*arrays)


def _matmul(op: Op, out: Array, a: Array, b: Array, addend: Array | None = None) -> None:
    function = numpy_function(op.function)
    if op.function == "gate":
        out[...] = function(a @ b, addend)
    else:
        out[...] = function(a @ b if addend is None else a @ b + addend)


def _window_product(a: Array, b: Array) -> Array:
    """(g, p, q, r, i, j, k) @ (g, i, j, k, n). Reshaping copies the windows, so a large `a` is halved."""
    if a.size <= _LARGEST_BLOCK:
        g, p, q, r, i, j, k = a.shape
        n = b.shape[-1]
        product = a.reshape(g, p * q * r, i * j * k) @ b.reshape(g, i * j * k, n)
        return product.reshape(g, p, q, r, n)
    axis = int(np.argmax(a.shape))
    a_halves = np.array_split(a, 2, axis)
    if axis > 3:  # an axis of the terms, which b has too
        first, second = map(_window_product, a_halves, np.array_split(b, 2, axis - 3))
        return first + second
    b_halves = np.array_split(b, 2) if axis == 0 else [b, b]
    return np.concatenate(list(map(_window_product, a_halves, b_halves)), axis)


def _conv(op: Op, out: Array, a: Array, b: Array, addend: Array | None = None) -> None:
    product = _window_product(a, b)
    out[...] = numpy_function(op.function)(product if addend is None else product + addend)


def _pool(op: Op, out: Array, windows: Array, dy: Array | None = None) -> None:
    if dy is None:
        out[...] = windows.max(axis=(3, 4))
        return
    if op.function == "gated_max_gradient":
        dy = dy * (windows.max(axis=(3, 4)) > 0)
    p, q, r, i, j, n = windows.shape
    first_maximum = windows.reshape(p, q, r, i * j, n).argmax(axis=3, keepdims=True)  # (p, q, r, 1, n)
    is_chosen = np.arange(i * j)[:, None] == first_maximum  # (p, q, r, i * j, n)
    out[...] = np.where(is_chosen, dy[:, :, :, None], 0).reshape(out.shape)


def _reduce(op: Op, out: Array, x: Array) -> None:
    if op.function == "sum" and op.dtype == FLOAT32:
        out[...] = x.sum(axis=1, dtype=np.float64)  # down a column, NumPy's float32 sum drifts
    else:
        out[...] = numpy_function(op.function)(x, axis=1)


def _check_rows(index: Array, lowest: int, rows: int) -> None:
    outside = (index < lowest) | (index >= rows)
    if outside.any():
        raise ops.index_error(index[outside][0], rows)


def _gather(op: Op, out: Array, table: Array, index: Array) -> None:
    _check_rows(index, -len(table) if op.function == "wrap" else 0, len(table))
    out[...] = table[index]


def _scatter(op: Op, table: Array, values: Array, index: Array) -> None:
    _check_rows(index, -len(table), len(table))
    if op.function == "add":
        np.add.at(table, index, values)
    else:
        table[index] = values


def _random(op: Op, out: Array, state: Array) -> None:
    key, counter = state.view(np.uint64)
    bits = key + (counter + np.arange(out.size, dtype=np.uint64)) * np.uint64(ops.RANDOM_STEP)
    bits = (bits ^ (bits >> 30)) * np.uint64(ops.RANDOM_MULTIPLIERS[0])
    bits = (bits ^ (bits >> 27)) * np.uint64(ops.RANDOM_MULTIPLIERS[1])
    bits ^= bits >> 31
    if op.function == "uniform":
        precision = 24 if op.dtype == FLOAT32 else 53  # any more could round up to 1
        draws = (bits >> (64 - precision)) * 2.0**-precision
    else:  # Box–Muller, on the two halves of the hash
        radius = np.sqrt(-2 * np.log(((bits >> 32) + 1) * 2.0**-32))
        draws = radius * np.cos(2 * np.pi * (bits & 0xFFFFFFFF) * 2.0**-32)
    out[...] = draws.reshape(out.shape)


def _flush_denormals(moment: Array) -> None:
    # A moment that only decays would end as a denormal, which many CPUs handle far more slowly.
    np.putmask(moment, np.abs(moment) < _SMALLEST_NORMAL[moment.dtype], _ZERO[moment.dtype])


@functools.lru_cache(maxsize=64)
def _scalars(dtype: DType, *numbers: float) -> list[Array]:
    """NumPy converts a Python float at every call, which on a small array takes as long as the arithmetic."""
    return [np.array(number, dtype) for number in numbers]


def _descent_direction(parameter: Array, gradient: Array, sign: float, weight_decay: float) -> Array:
    """sign · gradient + weight_decay · parameter, which is usually the gradient itself."""
    direction = gradient if sign == 1 else sign * gradient
    return direction + weight_decay * parameter if weight_decay else direction


def _sgd(op: Op, parameter: Array, gradient: Array, *rest: Array) -> None:
    *state, steps, received, settings = rest
    if not received:  # no gradient has been written since the last step
        return
    lr, sign, weight_decay, momentum, dampening = settings.tolist()
    step = _descent_direction(parameter, gradient, sign, weight_decay)
    if state:
        (velocity,) = state
        velocity[...] = step if int(steps) == 1 else momentum * velocity + (1 - dampening) * step
        _flush_denormals(velocity)
        step = step + momentum * velocity if op.function == "nesterov" else velocity
    parameter -= lr * step
    gradient.fill(0)


def _adam(op: Op, parameter: Array, gradient: Array, mean: Array, square: Array, *rest: Array) -> None:
    *largest_square, steps, received, settings = rest
    if not received:
        return
    lr, sign, weight_decay, decoupled_decay, beta1, beta2, eps = settings.tolist()
    step = _descent_direction(parameter, gradient, sign, weight_decay)
    t = int(steps)
    decay1, gain1, decay2, gain2, step_size, correction, epsilon = _scalars(
        op.dtype, beta1, 1 - beta1, beta2, 1 - beta2, lr / (1 - beta1**t), (1 - beta2**t) ** 0.5, eps
    )
    mean *= decay1
    mean += gain1 * step
    square *= decay2
    square += gain2 * step * step
    _flush_denormals(mean)
    np.putmask(square, square < _SMALLEST_NORMAL[op.dtype], _ZERO[op.dtype])  # likewise; it is never negative
    if largest_square:
        square = np.maximum(largest_square[0], square, out=largest_square[0])
    denominator = np.sqrt(square) / correction + epsilon
    if decoupled_decay:
        parameter *= 1 - lr * decoupled_decay
    parameter -= step_size * mean / denominator
    gradient.fill(0)


def _rows(op: Op, *tables: Array) -> None:
    from minitensor.backends.cpu.row_kernels import host_function  # it is compiled on every backend

    assert op.kernel
    function = host_function(op.kernel)
    for rows in zip(*tables, strict=True):
        function(*[row.ctypes.data for row in rows])


_KERNELS: dict[str, Callable[..., None]] = {
    "map": _map,
    "matmul": _matmul,
    "conv": _conv,
    "pool": _pool,
    "distinct": reference_tables.distinct,
    "lookup": reference_tables.lookup,
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
    "random": _random,
    "sgd": _sgd,
    "adam": _adam,
    "rows": _rows,
}


def _arguments(op: Op) -> list[Array | float]:
    """The op's outputs and inputs, with arrays in place of views."""
    arguments: list[Array | float] = []
    for operand in op.outputs + op.inputs:
        if not isinstance(operand, View):
            arguments.append(operand)
        elif (array := operand.array) is not None or (array := operand.keep_array()) is not None:
            arguments.append(array)
        else:  # an intermediate of a Program
            arguments.append(operand.over(operand.buffer.memory))
    return arguments


def optimizer_step(ops: Sequence[Op]) -> Callable[[], None]:
    """A function that runs these `sgd` or `adam` ops, counts their steps and clears their gradient flags."""
    calls: list[Any] = [(_KERNELS[op.kind], op, _arguments(op)) for op in ops]

    def run() -> None:
        for kernel, op, arguments in calls:
            steps, received, _ = arguments[-3:]
            steps.fill(steps.item() + received.item())
            kernel(op, *arguments)
            received.fill(0)

    return lambda: without_warnings().run(run)


def address_of(memory: Array) -> int:
    """It is faster than `memory.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory.data))


class NumpyBackend(Backend):
    name = "numpy"
    is_host = True

    def allocate(self, nbytes: int) -> Array:
        if nbytes < _SMALLEST_ALIGNED:
            return np.empty(nbytes, np.uint8)
        padded = np.empty(nbytes + _CACHE_LINE, np.uint8)
        start = -address_of(padded) % _CACHE_LINE
        return padded[start : start + nbytes]

    def native_array(self, view: View) -> Array:
        return view.over(view.buffer.memory)  # not `view.array`: the caller may change its shape or flags

    def host_view(self, view: View) -> AbstractContextManager[Array]:
        return nullcontext(self.native_array(view))

    def read(self, view: View) -> Array:
        buffer, shape, strides, offset = view
        memory: Array = buffer.memory
        if (
            not offset
            and memory.shape == shape
            and memory.dtype is buffer.dtype
            and strides == row_major_strides(shape)
        ):
            return memory.copy()  # a replay's small result is already such an array
        return view.over(memory).copy()

    def write(self, view: View, values: Array | float) -> None:
        self.native_array(view)[...] = values

    def copy(self, target: View, source: View) -> None:
        self.native_array(target)[...] = self.native_array(source)

    def writer(self, view: View) -> Callable[[Array | float], None]:
        return functools.partial(self.native_array(view).__setitem__, ...)

    def cloner(self, view: View) -> Callable[[], View]:
        shape = view.shape
        strides = row_major_strides(view.shape)
        size = view.size
        dtype = view.dtype
        if size * dtype.itemsize >= _SMALLEST_ALIGNED:
            return super().cloner(view)
        copy = self.native_array(view).copy
        # This runs for every result of every replay, and tuple.__new__ is faster than View's constructor.
        return lambda: tuple.__new__(View, (Buffer(self, size, dtype, None, copy()), shape, strides, 0))

    def execute(self, op: Op) -> None:
        without_warnings().run(_KERNELS[op.kind], op, *_arguments(op))

    def build(self, ops: Sequence[Op], results: Collection[Buffer]) -> Executable:
        calls = [(_KERNELS[op.kind], op, _arguments(op)) for op in ops]

        def run(repeats: int) -> None:
            for _ in range(repeats):
                for kernel, op, arguments in calls:
                    kernel(op, *arguments)

        return lambda repeats: without_warnings().run(run, repeats)
