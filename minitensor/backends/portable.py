"""For the functions that a `RowKernel` calls, which Numba compiles for the CPU or for CUDA.

They may use integers, records and constant arrays. They allocate nothing, and check no index.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils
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


def specialised(function: Callable[..., Any], constants: Sequence[int]) -> Callable[[int, Any], Any]:
    """A fast form of `lambda index, arguments: function(constants[index], *arguments)`.

    The inlined function is copied once for each constant, so all that it decides from that is decided while
    compiling. One jump then picks the copy.
    """

    def typed(typing: Any, index: Any, arguments: Any) -> Any:
        callee = typing.resolve_value_type(function)
        signature = callee.get_call_type(typing, (numba.int64, *arguments), {})

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            call = context.get_function(callee, signature)
            others = cgutils.unpack_tuple(builder, values[1])
            result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
            impossible = builder.append_basic_block()
            done = builder.append_basic_block()
            switch = builder.switch(values[0], impossible)
            for number, constant in enumerate(constants):
                case = builder.append_basic_block()
                switch.add_case(number, case)
                builder.position_at_end(case)
                builder.store(call(builder, [context.get_constant(numba.int64, constant), *others]), result)
                builder.branch(done)
            builder.position_at_end(impossible)
            builder.unreachable()
            builder.position_at_end(done)
            return builder.load(result)

        return signature.return_type(numba.int64, arguments), emit

    return cast(Callable[[int, Any], Any], intrinsic(typed))


@inlined
def row_address(instruction: Record, position: int, row: int) -> int:
    """Of one row of an operand, in an encoded `rows` op."""
    operand = instruction.operands[position]
    return signed(operand.address + row * operand.strides[0] * _ITEM_BYTES[operand.dtype])
