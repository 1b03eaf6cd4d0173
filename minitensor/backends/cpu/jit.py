"""How kernels are compiled."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
from numba.core import event
from numba.extending import register_jitable

from minitensor.backends.cpu.cache import KernelCache, default_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels use raw pointers and allocate nothing, so they need no reference counts and raise nothing.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
SHARED: list[tuple[Callable[..., Any], Any]] = []


def helper(function: Function) -> Function:
    """A function for kernels to call, compiled for each set of argument types that it meets."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A helper for inner loops: its vectors stay in registers."""
    compile_ = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, compile_(function))


def formula(function: Function) -> Function:
    """An inlined helper on vectors alone. Python can also run it, on the `Traced` vectors of emitter.py."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def pasted(function: Function) -> Function:
    """A large helper with one caller. Numba inlines it before typing, so it is not also compiled alone."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def shared(signature: Any) -> Callable[[Function], Function]:
    """A helper that is compiled once and called by name. Others are compiled again into each caller."""

    def declare(function: Function) -> Function:
        SHARED.append((function, signature))
        return cast(Function, numba.types.ExternalFunction(_symbol(function), signature))

    return declare


def _symbol(function: Callable[..., Any]) -> str:
    return f"minitensor_{function.__name__}"


def compile_all(
    functions: Sequence[tuple[Callable[..., Any], Any]], name: str, package: Path | None = None
) -> dict[str, Any]:
    """C-callable forms of (function, signature) pairs by name, from the disk cache where it has them.

    `package` is the folder of their sources, if it is not this one.
    """
    folder = default_folder(package)
    cache = KernelCache(folder)
    later = f"Later runs load them from {folder}" if folder else "Set NUMBA_CACHE_DIR to keep them"
    announcer = _Announcer(f"minitensor: compiling the {name} kernels (up to 30 s). {later}.")
    compiled = {}
    with event.install_listener("numba:compile", announcer), _without_collecting():
        for function, signature in functions:
            native = cache.compile(function, signature, **_OPTIONS)
            llvm.add_symbol(_symbol(function), native.address)
            compiled[function.__name__] = native
    return compiled


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector. Numba makes so many objects that collection slows compiling markedly."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Announcer(event.Listener):  # type: ignore[misc]
    """Prints its message once, if anything is compiled."""

    def __init__(self, message: str) -> None:
        self.message = message

    def on_start(self, _: object) -> None:
        if self.message:
            print(self.message, file=sys.stderr, flush=True)
            self.message = ""

    def on_end(self, _: object) -> None:
        pass
