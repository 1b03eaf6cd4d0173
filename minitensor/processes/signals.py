"""Signal handlers that do not get in the way of the processes that an environment forks."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1

# Not 0 while a run waits to stop. Its forked workers see it too, so that none begins a long wait.
stop_is_pending = mmap.mmap(-1, 1)


def handle_here(number: int, handler: Callable[[int], object]) -> None:
    """A fork inherits handlers. There SIGTERM must still end it, and other signals are left to its parent."""
    owner = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() == owner:
            handler(number)
        elif number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(number, handle)


def end_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent ends, even by SIGKILL.

    On other systems a child ends when it finds the pipe to its parent closed.
    """
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before the request was made
        os._exit(1)
