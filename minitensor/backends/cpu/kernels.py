"""The table of compiled kernels, and each thread's scratch memory.

The kernels take a Program as data: each instruction holds its kernel's address, and its operands'
addresses and shapes. They therefore compile once, for all networks and shapes.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types

from minitensor.backends import encoding
from minitensor.backends.cpu import (
    convolution,
    distinct,
    draws,
    elementwise,
    generated,
    jit,
    lookup,
    loops,
    matmul,
    optimisers,
    pooling,
    reduction,
    row_kernels,
    rows,
)
from minitensor.backends.dtypes import Array
from minitensor.backends.ops import Op

_KERNEL = types.int64(numba.from_dtype(encoding.INSTRUCTION), types.int64)  # (instruction, scratch)
_LOOP = types.int64(*[types.int64] * 4)
_PAGE_WORDS = 512

# Named after the op's kind, with its dtype where that matters.
_KERNELS = (
    *(elementwise.map_float32, elementwise.map_float64, elementwise.map_int64),
    *(matmul.matmul_float32, matmul.matmul_float64),
    *(reduction.reduce_float32, reduction.reduce_float64, reduction.reduce_int64),
    *(rows.gather, rows.scatter, draws.random),
    *(optimisers.sgd_float32, optimisers.sgd_float64, optimisers.adam_float32, optimisers.adam_float64),
)
_IMAGE_KERNELS = (
    *(convolution.conv_float32, convolution.conv_float64, pooling.pool_float32, pooling.pool_float64),
    *(distinct.distinct, lookup.lookup),
)
# Many users never need these sets, so each is compiled only when an op of one of its kinds appears.
_LATER_SETS = {"image": _IMAGE_KERNELS, "row": (row_kernels.rows,)}
_SET_OF_KIND = dict.fromkeys(("conv", "pool", "distinct", "lookup"), "image") | {"rows": "row"}
_LOOPS = (loops.replay, loops.run_job, loops.run_worker)
_loading = threading.Lock()


@functools.cache
def _compile(name: str) -> dict[str, Any]:
    """Compile many kernels at once, so that the user waits once and not at each new kind of step."""
    if name in _LATER_SETS:
        return _compile("CPU") | jit.compile_all([(kernel, _KERNEL) for kernel in _LATER_SETS[name]], name)
    functions = [(loop, _LOOP) for loop in _LOOPS] + [(kernel, _KERNEL) for kernel in _KERNELS]
    return jit.compile_all([*jit.SHARED, *functions], name)


def _compiled(name: str = "CPU") -> dict[str, Any]:
    with _loading:
        return _compile(name)


@functools.cache
def loop(name: str) -> Callable[[int, int, int, int], int]:
    """The function of that name in loops.py, compiled. ctypes releases the GIL for the length of the call."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(_compiled()[name].address)


def instructions(ops: Sequence[Op]) -> Array:
    """The ops, encoded for these kernels."""

    def kernel_of(op: Op) -> int:
        compiled = _compiled(_SET_OF_KIND.get(op.kind, "CPU"))
        return int((compiled.get(op.kind) or compiled[f"{op.kind}_{op.dtype}"]).address)

    def address_of(memory: Array) -> int:
        return memory.ctypes.data

    table = np.zeros(len(ops), encoding.INSTRUCTION)
    general = [at for at, op in enumerate(ops) if op.kind != "fused"]
    table[general] = encoding.encode([ops[at] for at in general], kernel_of, address_of)
    for at, op in enumerate(ops):
        if op.kind == "fused":
            words = generated.instruction(op)
            table[at : at + 1].view(np.int64)[: len(words)] = words
        elif op.kernel:
            table["function"][at] = row_kernels.address_of(op.kernel)
    return table


def aligned_words(count: int) -> Array:
    """`count` uninitialised int64 words that start on a page boundary."""
    padded = np.empty(count + _PAGE_WORDS, np.int64)
    start = -padded.ctypes.data // 8 % _PAGE_WORDS
    return padded[start : start + count]


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.words = aligned_words(
            max(kind.SCRATCH_BYTES for kind in (elementwise, convolution, distinct, lookup)) // 8
        )
        self.address: int = self.words.ctypes.data


scratch = _Scratch()
