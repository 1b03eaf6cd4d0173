"""Row kernels on the GPU. numba-cuda compiles each to PTX, as a kernel with a thread for each row."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.extending import intrinsic

from minitensor.backends import encoding
from minitensor.backends.cpu.cache import default_folder
from minitensor.backends.portable import inlined, row_address
from minitensor.backends.row_kernel import RowKernel

_WHOLE = "\n// end\n"  # the last line of a cached file that was not cut short


def _numba_cuda() -> Any:
    try:
        importlib.import_module("numba_cuda")  # without it, numba.cuda is an older and unmaintained one
    except ImportError:
        raise RuntimeError(
            "the emulator needs numba-cuda to run on a GPU. In minitensor's folder, run "
            'pip install ".[atari-cuda12]", or ".[atari-cuda13]" for CUDA 13'
        ) from None
    return importlib.import_module("numba.cuda")


def _on_rows(kernel: RowKernel) -> Callable[..., None]:
    """The kernel's function, taking a tuple of addresses in place of its records."""
    function = inlined(kernel.function)
    records = numba.types.Tuple(list(map(numba.from_dtype, kernel.records)))

    @intrinsic  # type: ignore[untyped-decorator]
    def records_at(_: Any, addresses: Any) -> Any:
        def cast(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            pointers = [
                builder.inttoptr(builder.extract_value(arguments[0], at), context.get_value_type(record))
                for at, record in enumerate(records)
            ]
            return context.make_tuple(builder, records, pointers)

        return records(addresses), cast

    return inlined(lambda addresses: function(*records_at(addresses)))


def compile_ptx(kernel: RowKernel, capability: tuple[int, int]) -> str:
    """The kernel `run_rows`, whose argument is the address of an encoded `rows` op."""
    cuda = _numba_cuda()
    on_rows = _on_rows(kernel)

    def run_rows(op: Any) -> None:
        row = cuda.grid(1)
        if row < op.operands[0].shape[0]:
            first = row_address(op, 0, row)
            on_rows((first, row_address(op, 1, row), row_address(op, 2, row), row_address(op, 3, row)))

    signature = numba.void(numba.from_dtype(encoding.INSTRUCTION))
    ptx, _ = cuda.compile_ptx(run_rows, signature, cc=capability)
    (mangled_name,) = re.findall(r"\.entry (\w+)", ptx)
    # Numba puts tables in constant memory. That holds only 64 KB, and is slow where threads read apart.
    return str(ptx).replace(mangled_name, "run_rows").replace(".const", ".global")


@functools.cache
def ptx_of(kernel: RowKernel, capability: tuple[int, int]) -> str:
    """`compile_ptx`, through the disk cache."""
    folder = default_folder(kernel.package)
    major, minor = capability
    path = folder and folder / f"{kernel.function.__name__}.sm_{major}{minor}.ptx"
    if path and path.exists() and (ptx := path.read_text()).endswith(_WHOLE):
        return ptx
    print(f"minitensor: compiling the {kernel.package.name} kernels for CUDA (up to 60 s).", file=sys.stderr)
    ptx = compile_ptx(kernel, capability) + _WHOLE
    if path:
        with suppress(OSError):
            path.write_text(ptx)
    return ptx
