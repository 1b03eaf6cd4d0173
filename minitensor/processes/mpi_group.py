"""MPI ranks as a process group. Its tables lie in rank 0's memory, and are reached by one-sided messages."""

from __future__ import annotations

from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util.dtlib import from_numpy_dtype

from minitensor.backends.dtypes import Array
from minitensor.processes.group import Member, MemoryTable, ProcessGroup, Table
from minitensor.processes.mpi import MpiRanks
from minitensor.processes.stopping import deferred_signals


class WindowTable:
    """A Table in an MPI window. Every access is an accumulate, since MPI lets only those overlap."""

    def __init__(self, window: MPI.Win, rows: int, width: int, dtype: Any) -> None:
        self._window = window
        self._rows = range(rows)
        self._width = width
        self._dtype = np.dtype(dtype)
        self._element = from_numpy_dtype(self._dtype)

    def _span(self, row: int, values: Array) -> tuple[int, int, MPI.Datatype]:
        """MPI's description of the target: offset, count and datatype."""
        return row * self._width, values.size, self._element

    def read(self, rows: slice) -> Array:
        values = np.empty((len(self._rows[rows]), self._width), self._dtype)
        span = self._span(self._rows[rows].start, values)
        self._window.Get_accumulate(values[:0], values, 0, span, MPI.NO_OP)
        self._window.Flush(0)
        return values

    def _combine(self, row: int, values: Array, operation: MPI.Op) -> None:
        values = np.ascontiguousarray(values, self._dtype)
        self._window.Accumulate(values, 0, self._span(row, values), operation)
        self._window.Flush(0)

    def write(self, row: int, values: Array) -> None:
        self._combine(row, values, MPI.REPLACE)

    def add(self, row: int, values: Array) -> None:
        self._combine(row, values, MPI.SUM)


class MpiGroup(ProcessGroup):
    """A rank that fails starts again or ends the job by itself, so there is nothing to check."""

    def __init__(self, ranks: MpiRanks) -> None:
        super().__init__(ranks.size, 0)
        self.member = ranks.rank
        self._ranks = ranks
        self._windows: list[MPI.Win] = []

    def table(self, rows: int, width: int, dtype: Any) -> Table:
        ranks = self._ranks
        unit = np.dtype(dtype).itemsize
        allocate = MPI.Win.Allocate_shared if ranks.on_one_machine else MPI.Win.Allocate
        nbytes = rows * width * unit if ranks.rank == 0 else 0
        window = allocate(nbytes, unit, comm=ranks.world)
        memory: Any = window.Shared_query(0)[0] if ranks.on_one_machine else window.tomemory()
        if ranks.rank == 0:
            np.frombuffer(memory, np.uint8)[...] = 0
        ranks.barrier()
        window.Lock_all(MPI.MODE_NOCHECK)
        self._windows.append(window)
        if ranks.on_one_machine:
            return MemoryTable(np.frombuffer(memory, dtype, rows * width).reshape(rows, width))
        return WindowTable(window, rows, width, dtype)

    def start(self, member: Member, replaces: bool = False) -> None:
        """Rank 0 returns once the others are ready. They run `member`, and return when the run is over."""
        if self._ranks.rank == 0:
            self._ranks.barrier()
            return
        # The other ranks only note a signal. Rank 0 acts on it, and reports it in its exit status.
        self._replaces = replaces
        has_started = False
        with deferred_signals("", acts=False) as self.signals:
            while True:
                try:
                    with member(self._ranks.rank, lambda: None) as work:
                        if not has_started:
                            self._ranks.barrier()
                            has_started = True
                        work()
                    return
                except Exception as failure:
                    if not has_started:
                        raise
                    self._excuse(self._ranks.rank, failure)

    def make_progress(self) -> None:
        if not self._ranks.on_one_machine:
            self._ranks.world.Iprobe()

    def sleep(self, seconds: float) -> None:
        """Across machines it only yields, since the other ranks' accesses would wait for it to wake."""
        self.make_progress()
        super().sleep(seconds if self._ranks.on_one_machine else 0)

    def free_tables(self) -> None:
        for window in self._windows:
            window.Unlock_all()
            window.Free()
        self._windows.clear()
