"""For the functions that a `RowKernel` calls, which Numba compiles for the CPU or for CUDA.

They may use integers, records and constant arrays. They allocate nothing, and check no index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic, register_jitable

from minitensor.backends import dtypes

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any  # one element of a NumPy structured dtype, whose fields are attributes

# Casts to 64 bits. Numba keeps a narrow integer unsigned, and makes a float of a signed and an unsigned one.
signed: Callable[[Any], int] = cast(Any, np.int64)
unsigned: Callable[[Any], int] = cast(Any, np.uint64)  # as an index, it saves the check for a negative one

_OPTIONS = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_ITEM_BYTES = np.array([dtype.itemsize for dtype in dtypes.ALL])


def portable(function: Function) -> Function:
    return cast(Function, register_jitable(forceinline=False, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A portable function for inner loops, which is copied into each caller."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def _forbid_inlining(_: Any) -> Any:
    def mark(context: Any, builder: Any, *_: Any) -> Any:
        builder.function.attributes.add("noinline")
        return context.get_dummy_value()

    return numba.void(), mark


out_of_line: Callable[[], None] = intrinsic(_forbid_inlining)
"""Keeps the function that calls it out of its own callers, whose values can then stay in registers."""


@inlined
def row_address(instruction: Record, position: int, row: int) -> int:
    """Of one row of an operand, in an encoded `rows` op."""
    operand = instruction.operands[position]
    return signed(operand.address + row * operand.strides[0] * _ITEM_BYTES[operand.dtype])
