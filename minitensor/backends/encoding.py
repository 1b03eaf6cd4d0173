"""Ops as fixed-size records of addresses, shapes and strides, for compiled executors to walk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor.backends import dtypes
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import View
from minitensor.backends.ops import FUNCTIONS, Op

MAX_DIMS = 8
MAX_OPERANDS = 8

OPERAND = np.dtype(
    [
        ("address", np.int64),  # of the first element; 0 for a number
        ("dtype", np.int64),  # position in dtypes.ALL
        ("size", np.int64),
        ("ndim", np.int64),
        ("real", np.float64),  # a number's value, in the field that suits the op's dtype
        ("integer", np.int64),
        ("shape", np.int64, MAX_DIMS),
        ("strides", np.int64, MAX_DIMS),  # in elements
    ]
)
INSTRUCTION = np.dtype(
    [
        ("kernel", np.int64),  # the executor's own handle
        ("function", np.int64),  # position in FUNCTIONS[kind]
        ("count", np.int64),
        ("operands", OPERAND, MAX_OPERANDS),  # outputs, then inputs
    ]
)


def function_codes(kind: str, *names: str) -> tuple[int, ...]:
    """The numbers that stand for these functions in an instruction."""
    return tuple(FUNCTIONS[kind].index(name) for name in names)


def _describe(view: View, address: int) -> tuple[Any, ...]:
    """An OPERAND record for `view`, whose buffer starts at `address`."""
    ndim = len(view.shape)
    if ndim > MAX_DIMS:
        raise ValueError(f"compiled kernels take up to {MAX_DIMS} strided dimensions, got shape {view.shape}")
    padding = (0,) * (MAX_DIMS - ndim)
    first = address + view.offset * view.dtype.itemsize
    dtype = dtypes.ALL.index(view.dtype)
    return first, dtype, view.size, ndim, 0.0, 0, view.shape + padding, view.strides + padding


def encode(ops: Sequence[Op], kernel_of: Callable[[Op], int], address_of: Callable[[Any], int]) -> Array:
    """One INSTRUCTION for each op. `address_of` takes a buffer's memory."""
    table = np.zeros(len(ops), INSTRUCTION)
    table["kernel"] = [kernel_of(op) for op in ops]
    table["function"] = [FUNCTIONS[op.kind].index(op.function) for op in ops]
    table["count"] = [len(op.outputs) + len(op.inputs) for op in ops]
    for op, slots in zip(ops, table["operands"], strict=True):
        for position, operand in enumerate(op.outputs + op.inputs):
            if not isinstance(operand, View):
                slots["real" if op.dtype.kind == "f" else "integer"][position] = operand
                continue
            if op.kind == "map":  # a map walks each operand in row-major order, whatever its shape
                operand = operand.broadcast(op.outputs[0].shape).collapsed()
            slots[position] = _describe(operand, address_of(operand.buffer.memory))
    return table
