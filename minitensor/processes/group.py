"""Processes that work without waiting for each other, and the tables that they share.

Member 0 is the main process, which reports. The others are its forks, or the other MPI ranks.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.processes.workers import Workers, shared_array

# Takes a member's number and a heartbeat to call often. Its context opens what the member needs, and
# gives the function that does the work.
Member = Callable[[int, Callable[[], None]], AbstractContextManager[Callable[[], None]]]

_MOST_FAILURES = 10  # of one member that is replaced, before the run ends
_FORGETTING_SECONDS = 60.0  # after which a failure no longer counts


class Table(Protocol):
    """A shared matrix with no lock. A process that sees a write also sees that writer's earlier ones."""

    def read(self, rows: slice) -> Array: ...

    def write(self, row: int, values: Array) -> None:
        """table[row, : len(values)] = values"""

    def add(self, row: int, values: Array) -> None:
        """table[row, : len(values)] += values. It is not atomic, so concurrent additions may be lost."""


class MemoryTable:
    """A Table in shared memory."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def _fence(self) -> None:
        """A memory barrier. ARM may reorder stores and loads, but not across a release and an acquire."""
        lock = threading.Lock()
        for _ in range(2):
            with lock:
                pass

    def read(self, rows: slice) -> Array:
        self._fence()
        return self._array[rows].copy()

    def write(self, row: int, values: Array) -> None:
        self._fence()
        self._array[row, : len(values)] = values

    def add(self, row: int, values: Array) -> None:
        self._array[row, : len(values)] += values


class ProcessGroup:
    """The main process, and the processes that it forks."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self._timeout = timeout
        self.member = 0  # a fork is told its number, so this matters only to a rank
        self.signals: list[int] = []  # those received, which ask this member to stop the run
        self._workers: Workers | None = None
        self._replaces = False
        self._failed_at: dict[int, list[float]] = {}  # by member

    def table(self, rows: int, width: int, dtype: Any) -> Table:
        """A new table of zeros. Make every table before `start`."""
        return MemoryTable(shared_array((rows, width), dtype))

    def start(self, member: Member, replaces: bool = False) -> None:
        """Run `member` in every other process. The main process returns once they are ready.

        If it `replaces`, a member that fails is started again.
        """
        self._replaces = replaces

        @contextlib.contextmanager
        def service(number: int, heartbeat: Callable[[], None]) -> Iterator[Callable[[Any], None]]:
            selection.named("cpu").configure(threads=1)
            np.random.seed()  # noqa: NPY002 - or every fork would repeat NumPy's global stream
            with member(number + 1, heartbeat) as work:
                yield lambda _: work()

        self._workers = Workers(self.size - 1, service, self._timeout)
        self._workers.ask(None)

    def make_progress(self) -> None:
        """The main process calls it often. Some MPI libraries serve a table only during an MPI call."""

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def check(self) -> None:
        """Raise if a member has failed, or replace it."""
        if self._workers is None:
            return
        for number, failure in self._workers.failures().items():
            self._excuse(number + 1, failure)
            self._workers.replace(number)
            self._workers.ask(None, only=number)

    def _excuse(self, member: int, failure: Exception) -> None:
        """Raise unless the member is to be replaced. One that keeps failing has a lasting fault."""
        if not self._replaces:
            raise failure
        now = time.monotonic()
        patience = _FORGETTING_SECONDS + 2 * _MOST_FAILURES * self._timeout  # a hang takes that long to see
        recent = [then for then in self._failed_at.get(member, []) if now - then < patience]
        if len(recent) >= _MOST_FAILURES:
            failure.args = (f"{failure}. It has failed {len(recent) + 1} times in a short while",)
            raise failure
        self._failed_at[member] = [*recent, now]
        print(f"minitensor: warning: replacing an actor: {failure}", file=sys.stderr, flush=True)

    def free_tables(self) -> None:
        """Call it after the members have been told to end. Every MPI rank must call it."""

    def close(self) -> None:
        if self._workers:
            self._workers.close()
