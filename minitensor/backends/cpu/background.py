"""One thread for work that nobody waits for."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

_idle = threading.Lock()  # held while a job runs

if hasattr(os, "register_at_fork"):  # a child would inherit the locks that a job holds, and not its thread
    os.register_at_fork(before=_idle.acquire, after_in_parent=_idle.release, after_in_child=_idle.release)


def try_to_start(job: Callable[[], None]) -> None:
    """Run `job` in a new thread, unless another job is running or no thread can start."""

    def run() -> None:
        if _idle.acquire(blocking=False):
            try:
                job()
            finally:
                _idle.release()

    if not _idle.locked():
        with contextlib.suppress(RuntimeError):  # a limit on threads, or the interpreter is shutting down
            threading.Thread(target=run, name="minitensor-compiler").start()
