"""The `cpu` backend: eager ops run in NumPy, and Programs in compiled loops."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Collection, Sequence
from typing import Any, cast

from minitensor.backends.base import Executable
from minitensor.backends.limits import MOST_THREADS, available_cores
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.backends.reference import NumpyBackend
from minitensor.checks import whole_number

_LEAST_COMPILED_WORK = {"conv": 2**20, "pool": 2**16}
_WORK_PER_THREAD = 2**24  # an eager op is divided among threads afresh each time, so it must be large


def _work(op: Op) -> int:
    """A convolution's multiply-adds, or the elements of a pooling's windows."""
    windows = cast(View, op.inputs[0])
    return windows.size * op.outputs[0].shape[-1] if op.kind == "conv" else windows.size


@functools.cache
def _has_numba() -> bool:
    try:
        importlib.import_module("minitensor.backends.cpu.executor")
    except ImportError:
        return False
    return True


class CpuBackend(NumpyBackend):
    name = "cpu"

    def __init__(self) -> None:
        text = os.environ.get("MINITENSOR_THREADS", "").strip()
        if text and not (text.isdecimal() and int(text)):
            raise ValueError(f"MINITENSOR_THREADS must be a whole number, at least 1; got {text!r}")
        self._threads = int(text) if text else available_cores()

    def describe(self) -> str:
        from minitensor.backends.cpu.emitter import describe_target

        return f"{describe_target()}; up to {self._thread_limit()} of {available_cores()} cores"

    def options(self) -> dict[str, Any]:
        return {"threads": self._threads}

    def _apply(self, options: dict[str, Any]) -> None:
        self._threads = whole_number("threads", options["threads"])

    def _thread_limit(self) -> int:
        return min(self._threads, MOST_THREADS)

    def execute(self, op: Op) -> None:
        """NumPy runs an eager op, unless it is a convolution or a pooling large enough to be worth Numba."""
        if op.kind in _LEAST_COMPILED_WORK and _work(op) >= _LEAST_COMPILED_WORK[op.kind] and _has_numba():
            from minitensor.backends.cpu.compiled_ops import CompiledOps, Plan

            threads = min(self._thread_limit(), max(_work(op) // _WORK_PER_THREAD, 1))
            CompiledOps([op]).run(Plan(threads), 1)
        else:
            NumpyBackend.execute(self, op)

    def build(self, ops: Sequence[Op], results: Collection[Buffer]) -> Executable:
        try:
            from minitensor.backends.cpu.executor import Executor  # Numba takes long to load
        except ImportError as error:
            raise RuntimeError(
                f"the 'cpu' backend needs Numba, which failed to import ({error}). "
                "Install numba, or choose the slower 'numpy' backend"
            ) from error
        return Executor(ops, results, self._thread_limit)
