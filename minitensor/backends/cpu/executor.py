"""A Program made ready to run: alone, or shared among threads when it is large enough and that is faster."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from minitensor.backends import ops
from minitensor.backends.cpu import kernels, scheduling, sharing
from minitensor.backends.cpu.thread_pool import pool
from minitensor.backends.cpu.tuning import ThreadTuner
from minitensor.backends.ops import Op

_WORK_PER_THREAD = 2**20  # the least that is worth a thread, in multiply-adds: about 20 µs
_MAX_SCHEDULED_OPS = 1000  # scheduling takes quadratic time
_MIN_SCHEDULED_SPEEDUP = 1.8  # below it, a thread is often idle and splitting by rows is faster


def _placed(program: Sequence[Op], threads: int) -> list[sharing.Placed]:
    """Assign the work to threads: as whole ops if that keeps two threads busy, and otherwise by rows."""
    if threads == 2 and len(program) < _MAX_SCHEDULED_OPS:
        schedule = scheduling.schedule(program, threads)
        if schedule.speedup > _MIN_SCHEDULED_SPEEDUP:
            return schedule.placed
    return sharing.by_rows(program, threads)


class _Job:
    """Each thread's instructions and sync table, laid out as loops.py reads them."""

    def __init__(self, program: Sequence[Op], threads: int) -> None:
        # The job holds raw addresses, so the objects that own the memory are kept as attributes.
        self._placed = _placed(program, threads)
        shares = sharing.share(self._placed, threads)
        self._shares = [(kernels.instructions(share.ops), share.sync) for share in shares]
        words = [threads, len(program) + 1]
        for instructions, sync in self._shares:
            words += [instructions.ctypes.data, len(instructions), sync.ctypes.data]
        self._words = np.array(words, np.int64)
        self.address: int = self._words.ctypes.data


class CompiledOps:
    """Call it with a number of repeats. `thread_limit` is read at each call, since the user may change it."""

    def __init__(self, program: Sequence[Op], thread_limit: Callable[[], int]) -> None:
        self._program = program
        self._thread_limit = thread_limit
        self._instructions = kernels.instructions(program)
        self._replay = kernels.loop("replay")
        self._address = self._instructions.ctypes.data
        self._count = len(program)
        self._useful_threads = max(sharing.shareable_work(program) // _WORK_PER_THREAD, 1)
        self._jobs: dict[int, _Job] = {}
        self._tuner = ThreadTuner(1)

    def __call__(self, repeats: int) -> None:
        if repeats == self._useful_threads == 1:  # a small step is called too often to be worth timing
            if self._replay(self._address, self._count, 1, kernels.scratch.address):
                raise ops.index_error(*kernels.scratch.words[:2])
            return
        max_threads = min(self._useful_threads, self._thread_limit())
        if max_threads != self._tuner.max_threads:
            self._tuner = ThreadTuner(max_threads)
        while repeats:
            threads = self._tuner.threads
            count = min(repeats, self._tuner.repeats_at_once())
            if threads > 1:
                self._job(threads)  # build it before the clock starts
            began = time.perf_counter()
            self.run_on(threads, count)
            self._tuner.record(count, time.perf_counter() - began)
            repeats -= count

    def _job(self, threads: int) -> _Job:
        if threads not in self._jobs:
            self._jobs[threads] = _Job(self._program, threads)
        return self._jobs[threads]

    def run_on(self, threads: int, repeats: int) -> None:
        failed = None
        if threads > 1:
            failed = pool.run(threads, self._job(threads).address, repeats)
        if failed is None:  # one thread was asked for, or the pool is unavailable
            failed = self._replay(self._address, self._count, repeats, kernels.scratch.address)
        if failed:
            raise ops.index_error(*kernels.scratch.words[:2])
