"""Primitives for threads that share memory. Every access is sequentially consistent."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from minitensor.backends.cpu.emitter import TRIPLE, Emitter, primitive


@primitive(lambda words, at: types.int64)
def read(emit: Emitter, words: Any, at: Any) -> Any:
    return emit.ir.load_atomic(emit.ir.gep(words, [at]), "seq_cst", 8)


@primitive(lambda words, at, value: types.int64)
def exchange(emit: Emitter, words: Any, at: Any, value: Any) -> Any:
    """Store `value`, and return the word that it replaces."""
    return emit.ir.atomic_rmw("xchg", emit.ir.gep(words, [at]), value, "seq_cst")


@primitive(lambda: types.none)
def relax(emit: Emitter) -> None:
    """Idle for some tens of nanoseconds, leaving the core to its other hardware thread."""
    if TRIPLE.startswith("x86"):
        emit.call("llvm.x86.sse2.pause", ir.VoidType())
    elif TRIPLE.startswith(("aarch64", "arm64")):
        emit.call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
