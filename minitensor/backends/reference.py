"""The `numpy` backend: each op in plain NumPy. Every other backend is tested against it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from minitensor.backends import ops
from minitensor.backends.base import Backend, Executable
from minitensor.backends.dtypes import FLOAT32, Array
from minitensor.backends.memory import Buffer, View, row_major_strides
from minitensor.backends.ops import Op

_CACHE_LINE = 64
_SMALLEST_ALIGNED = 4096  # bytes; below it, aligning costs more than it saves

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


def _function(op: Op) -> Callable[..., Any]:
    function: Callable[..., Any] = _NOT_IN_NUMPY.get(op.function) or getattr(np, op.function)
    return function


def _map(op: Op, out: Array, *inputs: Array | float) -> None:
    out[...] = _function(op)(*[np.asarray(operand, op.dtype) for operand in inputs])


def _matmul(op: Op, out: Array, a: Array, b: Array, addend: Array | None = None) -> None:
    if op.function == "gate":
        out[...] = _function(op)(a @ b, addend)
    else:
        out[...] = _function(op)(a @ b if addend is None else a @ b + addend)


def _conv(op: Op, out: Array, a: Array, b: Array, addend: Array | None = None) -> None:
    for group in range(len(out)):
        product = np.tensordot(a[group], b[group], axes=3)
        out[group] = _function(op)(product if addend is None else product + addend[group])


def _pool(op: Op, out: Array, windows: Array, dy: Array | None = None) -> None:
    if dy is None:
        out[...] = windows.max(axis=(3, 4))
        return
    p, q, r, i, j, n = windows.shape
    first_maximum = windows.reshape(p, q, r, i * j, n).argmax(axis=3, keepdims=True)  # (p, q, r, 1, n)
    is_chosen = np.arange(i * j)[:, None] == first_maximum  # (p, q, r, i * j, n)
    out[...] = np.where(is_chosen, dy[:, :, :, None], 0).reshape(out.shape)


def _reduce(op: Op, out: Array, x: Array) -> None:
    if op.function == "sum" and op.dtype == FLOAT32:
        out[...] = x.sum(axis=1, dtype=np.float64)  # down a column, NumPy's float32 sum drifts
    else:
        out[...] = _function(op)(x, axis=1)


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
    moment[np.abs(moment) < np.finfo(moment.dtype).tiny] = 0


def _sgd(op: Op, parameter: Array, gradient: Array, *rest: Array) -> None:
    *state, steps, received, settings = rest
    if not received:  # no gradient has been written since the last step
        return
    lr, sign, weight_decay, momentum, dampening = settings.tolist()
    step = sign * gradient + weight_decay * parameter
    if state:
        (velocity,) = state
        velocity[...] = step if steps == 1 else momentum * velocity + (1 - dampening) * step
        _flush_denormals(velocity)
        step = step + momentum * velocity if op.function == "nesterov" else velocity
    parameter -= lr * step
    gradient[...] = 0


def _adam(op: Op, parameter: Array, gradient: Array, mean: Array, square: Array, *rest: Array) -> None:
    *largest_square, steps, received, settings = rest
    if not received:
        return
    lr, sign, weight_decay, decoupled_decay, beta1, beta2, eps = settings.tolist()
    step = sign * gradient + weight_decay * parameter
    mean[...] = beta1 * mean + (1 - beta1) * step
    square[...] = beta2 * square + (1 - beta2) * step * step
    _flush_denormals(mean)
    _flush_denormals(square)
    if largest_square:
        square = np.maximum(largest_square[0], square, out=largest_square[0])
    denominator = np.sqrt(square) / (1 - beta2 ** int(steps)) ** 0.5 + eps
    parameter *= 1 - lr * decoupled_decay
    parameter -= lr / (1 - beta1 ** int(steps)) * mean / denominator
    gradient[...] = 0


_KERNELS: dict[str, Callable[..., None]] = {
    "map": _map,
    "matmul": _matmul,
    "conv": _conv,
    "pool": _pool,
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
    "random": _random,
    "sgd": _sgd,
    "adam": _adam,
}


class NumpyBackend(Backend):
    name = "numpy"
    is_host = True

    def allocate(self, nbytes: int) -> Array:
        if nbytes < _SMALLEST_ALIGNED:
            return np.empty(nbytes, np.uint8)
        padded = np.empty(nbytes + _CACHE_LINE, np.uint8)
        start = -padded.ctypes.data % _CACHE_LINE
        return padded[start : start + nbytes]

    def native_array(self, view: View) -> Array:
        return view.over(view.buffer.memory)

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

    def _arrays(self, op: Op) -> list[Array | float]:
        return [x.over(x.buffer.memory) if isinstance(x, View) else x for x in op.outputs + op.inputs]

    def execute(self, op: Op) -> None:
        with np.errstate(all="ignore"):  # compiled kernels cannot warn, and backends must agree
            _KERNELS[op.kind](op, *self._arrays(op))

    def build(self, ops: Sequence[Op]) -> Executable:
        calls = [(_KERNELS[op.kind], op, self._arrays(op)) for op in ops]

        def run(repeats: int) -> None:
            with np.errstate(all="ignore"):
                for _ in range(repeats):
                    for kernel, op, arrays in calls:
                        kernel(op, *arrays)

        return run
