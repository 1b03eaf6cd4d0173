"""Processes that work without waiting for each other, and the tables that they share.

Member 0 leads: it is the process that reports. The others are its forks, or the other MPI ranks.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.processes.workers import Workers, shared_array

# From a member's number and a function to call often, to the member's work, with all that it needs opened.
Member = Callable[[int, Callable[[], None]], AbstractContextManager[Callable[[], None]]]


class Table(Protocol):
    """Rows of numbers, with no lock. Whoever sees a write also sees that writer's earlier ones."""

    def read(self, rows: slice) -> Array: ...

    def write(self, row: int, values: Array) -> None:
        """From the row's start, as many as there are."""

    def add(self, row: int, values: Array) -> None:
        """Two at the same moment may lose an element of one."""


class MemoryTable:
    def __init__(self, array: Array) -> None:
        self._array = array

    def _fence(self) -> None:
        """ARM may reorder plain stores and loads, but not across a release and the next acquire."""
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
    """A leader, and the processes that it forks."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self._timeout = timeout
        self.member = 0  # a fork is told its number, so this matters only to a rank
        self.signals: list[int] = []  # that ask this member to stop the run
        self._workers: Workers | None = None

    def table(self, rows: int, width: int, dtype: Any) -> Table:
        """Zeros. Every table is made before `start`."""
        return MemoryTable(shared_array((rows, width), dtype))

    def start(self, member: Member) -> None:
        """In the leader it returns when the others are ready."""

        @contextlib.contextmanager
        def service(number: int, heartbeat: Callable[[], None]) -> Iterator[Callable[[Any], None]]:
            selection.named("cpu").configure(threads=1)
            np.random.seed()  # noqa: NPY002 - or environments that use NumPy's own stream would draw alike
            with member(number + 1, heartbeat) as work:
                yield lambda _: work()

        self._workers = Workers(self.size - 1, service, self._timeout)
        self._workers.ask(None)

    def poke(self) -> None:
        """The leader calls this often, for tables that answer only while it is looking."""

    def nap(self, seconds: float) -> None:
        time.sleep(seconds)

    def check(self) -> None:
        """Raise if a member has failed."""
        if self._workers:
            self._workers.check()

    def free_tables(self) -> None:
        """After the members have been told to end. Every MPI rank must call it."""

    def close(self) -> None:
        if self._workers:
            self._workers.close()
