"""Signal handlers that do not get in the way of the processes that an environment forks."""

from __future__ import annotations

import mmap
import os
import signal
from collections.abc import Callable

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
