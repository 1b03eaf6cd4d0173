"""Row kernels on the host. Each is compiled when it is first used, to a C function of one row."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba

from minitensor.backends.cpu import jit
from minitensor.backends.cpu.vector import Record, call_on_records
from minitensor.backends.portable import row_address
from minitensor.backends.row_kernel import RowKernel


@functools.cache
def _compiled(kernel: RowKernel) -> Any:
    signature = numba.void(*map(numba.from_dtype, kernel.records))
    compiled = jit.compile_all([(kernel.function, signature)], kernel.package.name, kernel.package)
    return compiled[kernel.function.__name__]


def address_of(kernel: RowKernel) -> int:
    return int(_compiled(kernel).address)


@functools.cache
def host_function(kernel: RowKernel) -> Callable[..., None]:
    """It takes the address of each record, and releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(kernel.records))(address_of(kernel))


def rows(op: Record, scratch: int) -> int:
    """The kernel of a `rows` op, whose `function` is an address. A C function ignores spare arguments."""
    for row in range(op.operands[0].shape[0]):
        call_on_records(
            op.function,
            row_address(op, 0, row),
            row_address(op, 1, row),
            row_address(op, 2, row),
            row_address(op, 3, row),
        )
    return 0
