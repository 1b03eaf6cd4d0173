"""A Program made ready to run: alone, or shared among threads when it is large enough and that is faster."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from minitensor.backends import ops
from minitensor.backends.cpu import kernels, sharing, strands
from minitensor.backends.cpu.pacing import Pacer
from minitensor.backends.cpu.team import team
from minitensor.backends.ops import Op

_WORK_A_THREAD = 2**20  # multiply-adds, or about 20 µs


def _placed(program: Sequence[Op], threads: int) -> list[sharing.Placed]:
    """Strands beat rows only where they keep both threads busy. Planning them takes quadratic time."""
    if threads == 2 and len(program) < 1000 and (found := strands.schedule(program, threads)).speedup > 1.8:
        return found.placed
    return sharing.by_rows(program, threads)


class _Job:
    """A Program's shares, laid out as loops.py reads them."""

    def __init__(self, program: Sequence[Op], threads: int) -> None:
        self._placed = _placed(program, threads)  # it owns memory
        shares = sharing.share(self._placed, threads)
        self._shares = [(kernels.instructions(own), cues) for own, cues in shares]
        words = [word for own, cues in self._shares for word in (own.ctypes.data, len(own), cues.ctypes.data)]
        self._words = np.array([threads, len(program) + 1, *words], np.int64)
        self.address: int = self._words.ctypes.data


class CompiledOps:
    def __init__(self, program: Sequence[Op], thread_limit: Callable[[], int]) -> None:
        self._program, self._thread_limit = program, thread_limit
        self._instructions, self._replay = kernels.instructions(program), kernels.loop("replay")
        self._address, self._count = self._instructions.ctypes.data, len(program)
        self._useful_threads = max(sharing.shareable_work(program) // _WORK_A_THREAD, 1)
        self._jobs: dict[int, _Job] = {}
        self._pacer = Pacer(1)

    def __call__(self, repeats: int) -> None:
        if repeats == self._useful_threads == 1:  # a small step is called too often to be worth timing
            if self._replay(self._address, self._count, 1, kernels.scratch.address):
                raise ops.index_error(*kernels.scratch.words[:2])
            return
        most = min(self._useful_threads, self._thread_limit())
        if most != self._pacer.most:
            self._pacer = Pacer(most)
        while repeats:
            threads, count = self._pacer.threads, min(repeats, self._pacer.repeats_at_once())
            if threads > 1:
                self._job(threads)  # so that making it is not timed
            began = time.perf_counter()
            self.run_on(threads, count)
            self._pacer.record(count, time.perf_counter() - began)
            repeats -= count

    def _job(self, threads: int) -> _Job:
        if threads not in self._jobs:
            self._jobs[threads] = _Job(self._program, threads)
        return self._jobs[threads]

    def run_on(self, threads: int, repeats: int) -> None:
        failed = team.run(threads, self._job(threads).address, repeats) if threads > 1 else None
        if failed is None:
            failed = self._replay(self._address, self._count, repeats, kernels.scratch.address)
        if failed:
            raise ops.index_error(*kernels.scratch.words[:2])
