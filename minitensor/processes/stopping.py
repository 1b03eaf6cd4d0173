"""Ctrl-C, SIGTERM and a closed terminal, put off until the work reaches a place where it can stop."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from minitensor.processes.signals import handle_here, stop_is_pending


def stop_as(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def deferred_signals(
    notice: str, react: Callable[[int], object] | None = None, acts: bool = True
) -> Iterator[list[int]]:
    """Yields the list of signals received so far. If it `acts`, it ends by raising for the first one.

    A second Ctrl-C does not wait. A signal that the program already ignores or handles is left alone.
    """
    received: list[int] = []

    def handle(number: int) -> None:
        if react is not None:
            react(number)
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        stop_is_pending[0] = 1
        if notice:
            with contextlib.suppress(OSError):  # print could be in the middle of a line, and refuse
                os.write(2, f"minitensor: {notice}\n".encode())

    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    if sys.platform != "win32":
        defaults[signal.SIGHUP] = signal.SIG_DFL
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in defaults if in_main_thread and signal.getsignal(number) == defaults[number]]
    for number in taken:
        handle_here(number, handle)
    try:
        yield received
    finally:
        if received:
            stop_is_pending[0] = 0
        for number in taken:
            signal.signal(number, defaults[number])  # type: ignore[arg-type]
    if received and acts:
        raise stop_as(received[0])
