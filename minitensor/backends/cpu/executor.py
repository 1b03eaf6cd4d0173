"""Running a Program in the way that is fastest now.

A new Program starts at once, on the general kernels. Once it has run for a while, a background thread
specialises it: its elementwise ops are fused into generated kernels, and it is scheduled for two threads.
The results have the same bits before and after, so it does not matter when the switch comes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from minitensor.backends.cpu import background, scheduling, sharing
from minitensor.backends.cpu.compiled_ops import CompiledOps, Plan
from minitensor.backends.cpu.tuning import Tuner
from minitensor.backends.fusion import fuse_elementwise
from minitensor.backends.intermediates import assign_memory, without_shared_memory
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.backends.reference import address_of

_WORK_PER_THREAD = 2**20  # the least that is worth a thread, in multiply-adds: about 20 µs
# Specialising takes about 3 ms an op, and saves a fifth or so. It waits until it would have paid for itself.
_HOT_SECONDS_PER_OP = 0.015
_SECONDS_BETWEEN_TRIES = 0.04  # while the background thread is busy
_SECONDS_PER_SMALL_OP = 2e-7  # an estimate, for a step that is too short to time
_MAX_SCHEDULED_OPS = 1000  # scheduling takes quadratic time
_MIN_SCHEDULED_SPEEDUP = 1.25  # below it, a thread is too often idle for the plan to be worth timing
_WHOLE_OPS = Plan(2, by_rows=False)


def _plans_by_rows(max_threads: int) -> list[Plan]:
    powers_of_two = (2**power for power in range(max_threads.bit_length()))
    return [Plan(threads) for threads in sorted({max_threads, *powers_of_two})]


def specialized(ops: Sequence[Op], results: Collection[Buffer], max_threads: int) -> CompiledOps:
    """The same work with generated kernels, and with its plans ready. It reuses the intermediates' memory."""
    separate, spare = without_shared_memory(ops)
    fused = fuse_elementwise(separate, results)
    assign_memory(fused, spare=spare)
    compiled = CompiledOps(fused)
    for plan in _plans_by_rows(max_threads):
        compiled.prepare(plan)
    if max_threads > 1 and len(fused) < _MAX_SCHEDULED_OPS:
        schedule = scheduling.schedule(fused)
        if schedule.speedup > _MIN_SCHEDULED_SPEEDUP:
            compiled.prepare(_WHOLE_OPS, schedule.placed)
    return compiled


class Executor:
    """Call it with a number of repeats. `thread_limit` is read at each call, since the user may change it."""

    def __init__(
        self, ops: Sequence[Op], results: Collection[Buffer], thread_limit: Callable[[], int]
    ) -> None:
        self.compiled = CompiledOps(ops)
        self._results = results
        self._thread_limit = thread_limit
        self._useful_threads = max(sharing.shareable_work(ops) // _WORK_PER_THREAD, 1)
        self._small_step_seconds = len(ops) * _SECONDS_PER_SMALL_OP
        self._seconds_until_hot = len(ops) * _HOT_SECONDS_PER_OP
        self._is_hot = False
        self._shifts: dict[Buffer, int] = {}
        self._tuner = Tuner([Plan(1)])
        self._tuned_for: tuple[CompiledOps, int] | None = None

    def __call__(self, repeats: int) -> None:
        if repeats == self._useful_threads == 1:  # a small step is called too often to be worth timing
            self.compiled.run_alone(1, self._shifts)
            self._note_running(self._small_step_seconds)
            return
        max_threads = self._max_threads()
        while repeats:
            compiled = self.compiled
            if self._tuned_for != (compiled, max_threads):
                self._tuned_for = compiled, max_threads
                ready = [plan for plan in compiled.jobs if plan.threads <= max_threads]
                self._tuner = Tuner({*_plans_by_rows(max_threads), *ready})
            plan = self._tuner.plan
            count = min(repeats, self._tuner.repeats_at_once())
            compiled.prepare(plan)  # before the clock starts
            began = time.perf_counter()
            compiled.run(plan, count, self._shifts)
            seconds = time.perf_counter() - began
            self._tuner.record(count, seconds)
            self._note_running(seconds)
            repeats -= count

    def relocate(self, buffer: Buffer, place: View) -> None:
        """From now on, use the memory from `place` on for one of the `results`. The caller keeps it alive."""
        start = address_of(place.buffer.memory) + place.offset * place.dtype.itemsize
        self._shifts[buffer] = start - address_of(buffer.memory)

    def _max_threads(self) -> int:
        return min(self._useful_threads, self._thread_limit())

    def _note_running(self, seconds: float) -> None:
        self._seconds_until_hot -= seconds
        if self._seconds_until_hot < 0 and not self._is_hot:
            self._seconds_until_hot = _SECONDS_BETWEEN_TRIES
            background.try_to_start(self.specialize)

    def specialize(self) -> None:
        if not self._is_hot:
            self._is_hot = True
            self.compiled = specialized(self.compiled.ops, self._results, self._max_threads())
