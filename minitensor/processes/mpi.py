"""Ranks over MPI. Only buffers are sent: mpi4py's lower-case methods would pickle."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from minitensor.backends import limits
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra
from minitensor.processes.ranks import Ranks
from minitensor.state import StateDict

_LONGEST_MESSAGE = 2**30  # bytes; before MPI 4, a count is a C int


@functools.cache
def _abort_if_the_program_fails() -> None:
    """Between two runs, a rank that ended quietly would leave the others waiting in the second."""
    from mpi4py.run import set_abort_status

    earlier = sys.excepthook

    def hook(kind: type[BaseException], *rest: Any) -> None:
        earlier(kind, *rest)
        set_abort_status(int(issubclass(kind, Exception)))

    sys.excepthook = hook


class MpiRanks(Ranks):
    def __init__(self, launched: int) -> None:
        super().__init__()
        try:
            mpi = needs_extra("mpi4py.MPI", "mpi", f"training on {launched} ranks")
        except RuntimeError as error:  # mpi4py raises this too, when it finds no MPI library
            raise RuntimeError(f"{error}. To train alone, set mpi=false") from None
        self.mpi = mpi
        self.world = mpi.COMM_WORLD
        self.rank = self.world.Get_rank()
        self.size = self.world.Get_size()
        self.finished = False
        if self.size != launched:
            library = " ".join(mpi.Get_library_version().splitlines()[0].strip("\0").split())
            raise RuntimeError(
                f"the launcher started {launched} processes, but MPI sees a world of {self.size}: it is not "
                f"the launcher of the library that mpi4py loaded ({library}). Use that library's mpiexec, or "
                "srun --mpi=pmi2. To train alone, set mpi=false"
            )
        _abort_if_the_program_fails()
        self.world = self.world.Dup()  # the program's own messages cannot get among ours
        machine = self.world.Split_type(mpi.COMM_TYPE_SHARED)
        self.on_one_machine = machine.Get_size() == self.size
        limits.place_on_machine = machine.Get_rank()

        # A neighbour is a rank whose first core is one that this rank may use too.
        own_cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        first_cores = np.empty(machine.Get_size(), np.int64)
        machine.Allgather(np.array([min(own_cores)]), first_cores)
        machine.Free()
        self.neighbours = sum(core in own_cores for core in first_cores.tolist())
        self._is_crowded = self.neighbours > limits.available_cores()

    def limited_threads(self) -> contextlib.AbstractContextManager[object]:
        limit: contextlib.AbstractContextManager[object]
        limit = threadpool_limits(max(limits.available_cores() // self.neighbours, 1))
        return limit

    def _wait(self, request: Any) -> None:
        """MPI spins while it waits, which on a shared core holds up the very rank that it waits for."""
        while self._is_crowded and not request.Test():
            os.sched_yield()
        request.Wait()

    def _reduce(self, array: Array, operation: Any) -> None:
        began = time.perf_counter()
        self._wait(self.world.Iallreduce(self.mpi.IN_PLACE, array, operation))
        self.seconds += time.perf_counter() - began

    def add_up(self, array: Array) -> None:
        self._reduce(array, self.mpi.SUM)

    def take_largest(self, array: Array) -> None:
        self._reduce(array, self.mpi.MAX)

    def _move(self, start: Any, array: Array, other: int) -> Array:
        content = array.reshape(-1).view(np.uint8)
        for first in range(0, len(content), _LONGEST_MESSAGE):
            self._wait(start(content[first : first + _LONGEST_MESSAGE], other))
        return array

    def _send(self, arrays: StateDict, to: int) -> None:
        """The length of a table of contents, that table in JSON, and each array's bytes."""
        table = json.dumps([[name, array.shape, array.dtype.str] for name, array in arrays.items()]).encode()
        for array in (np.array(len(table)), np.frombuffer(table, np.uint8), *arrays.values()):
            self._move(self.world.Isend, np.ascontiguousarray(array), to)

    def _receive(self, source: int) -> StateDict:
        def next_array(shape: Sequence[int], dtype: str) -> Array:
            if np.dtype(dtype).kind not in "fiub":
                raise ValueError(f"rank {source} sent an array of {dtype}, which are not numbers")
            return self._move(self.world.Irecv, np.empty(shape, dtype), source)

        table_length = int(next_array([], "int64"))
        table = json.loads(next_array([table_length], "uint8").tobytes())
        return {name: next_array(shape, dtype) for name, shape, dtype in table}

    def scatter(self, parts: Sequence[StateDict]) -> StateDict:
        if self.rank:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(parts[rank], rank)
        return parts[0]

    def gather(self, own: StateDict) -> list[StateDict]:
        if self.rank:
            self._send(own, 0)
            return []
        return [own, *map(self._receive, range(1, self.size))]

    def finish(self) -> None:
        self.largest(0)  # a barrier
        self.finished = True
        self.world.Free()

    def abort(self, status: int) -> None:
        time.sleep(0.1)  # or the launcher may end before it has passed on the message
        self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)  # MPICH may return while the launcher is still ending the job
