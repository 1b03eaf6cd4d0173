"""Which backend new tensors are made on."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from minitensor.backends.base import Backend
from minitensor.checks import unknown

# Imported on first use, so that nobody pays for a backend that they do not run.
_CLASSES = {
    "cpu": ("minitensor.backends.cpu", "CpuBackend"),
    "numpy": ("minitensor.backends.reference", "NumpyBackend"),
    "cuda": ("minitensor.backends.cuda", "CudaBackend"),
    "cuda-managed": ("minitensor.backends.cuda", "ManagedBackend"),
    "cuda-pinned": ("minitensor.backends.cuda", "PinnedBackend"),
}
NAMES = tuple(_CLASSES)

_chosen: Backend | None = None
_override: ContextVar[Backend | None] = ContextVar("backend", default=None)


@functools.cache
def named(name: str) -> Backend:
    if name not in _CLASSES:
        raise unknown("backend", name, NAMES)
    module, class_name = _CLASSES[name]
    backend: Backend = getattr(importlib.import_module(module), class_name)()
    return backend


def current() -> Backend:
    if backend := _override.get() or _chosen:
        return backend
    name = os.environ.get("MINITENSOR_BACKEND", "").strip() or "cpu"
    if name not in NAMES:
        raise ValueError(f"MINITENSOR_BACKEND: {unknown('backend', name, NAMES)}")
    set_backend(name)
    return named(name)


def set_backend(
    name: str,
    *,
    threads: int | None = None,
    executor: str | None = None,
    threads_per_block: int | None = None,
) -> None:
    """Make new tensors on the backend `name`. Existing tensors stay where they are.

    `threads` is the most that a captured step may use on "cpu". The CUDA backends share one `executor`
    ("graph", "persistent" or "eager") and one `threads_per_block`. Each stays as it is unless given.
    """
    global _chosen
    backend = named(name)
    backend.configure(threads=threads, executor=executor, threads_per_block=threads_per_block)
    _chosen = backend


def synchronize() -> None:
    """Wait for the current backend to finish. Reading a value does so too; this is for timing."""
    current().synchronize()


def close_backend() -> None:
    """Finish the current backend's work, and take its persistent kernel off the GPU until there is more."""
    current().close()


def get_backend() -> str:
    """The name of the backend that new tensors are made on."""
    return current().name


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Choose a backend for this thread, for the length of a block."""
    token = _override.set(backend)
    try:
        yield
    finally:
        _override.reset(token)


@contextmanager
def configured(backend: Backend, **options: Any) -> Iterator[None]:
    """Use `backend` with these options for a block, and stop its background work when the block ends."""
    earlier = backend.options()
    backend.configure(**options)
    try:
        with using(backend):
            yield
        backend.close()
    except BaseException:
        backend.close(finish=False)
        raise
    finally:
        with suppress(RuntimeError):  # the earlier options may suit only another backend
            backend.configure(**earlier)
