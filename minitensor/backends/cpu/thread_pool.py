"""The process's worker threads, started when first needed. One caller at a time can use them."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading

from minitensor.backends.cpu import kernels, loops
from minitensor.backends.limits import MOST_THREADS

# Python's own locks are portable, and compiled code can sleep on them without the GIL.
_ALLOCATE, _ACQUIRE, _RELEASE = (
    ctypes.cast(ctypes.pythonapi[f"PyThread_{verb}_lock"], ctypes.c_void_p).value or 0
    for verb in ("allocate", "acquire", "release")
)


def _held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_ALLOCATE)()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_ACQUIRE)(lock, 1)
    return lock


class ThreadPool:
    def __init__(self) -> None:
        self._in_use = threading.RLock()
        self._slots = kernels.aligned_words(MOST_THREADS * loops.SLOT_WORDS).reshape(MOST_THREADS, -1)
        self._slots[:] = 0
        self._slots[:, loops.ACQUIRE] = _ACQUIRE
        self._slots[:, loops.RELEASE] = _RELEASE
        self._slots[0, loops.LOCK] = _held_lock()
        self._address = self._slots.ctypes.data
        self._workers: list[threading.Thread] = []
        # The kernels are unloaded at exit, and a child would have no workers: stop them first.
        atexit.register(self._stop_workers)
        if hasattr(os, "register_at_fork"):
            resume = self._in_use.release
            os.register_at_fork(before=self._stop_workers, after_in_parent=resume, after_in_child=resume)

    def run(self, threads: int, job: int, repeats: int) -> int | None:
        """Run a job, and return 1 after a bad index or else 0.

        If the pool is busy or cannot start enough threads, run nothing and return None.
        """
        if not self._in_use.acquire(blocking=False):
            return None
        try:
            while len(self._workers) < threads - 1:
                if not self._start_worker(len(self._workers) + 1):
                    return None
            self._slots[0, loops.SCRATCH] = kernels.scratch.address
            return kernels.loop("run_job")(self._address, threads, job, repeats)
        finally:
            self._in_use.release()

    def _start_worker(self, number: int) -> bool:
        """Returns whether it started."""
        slot = self._slots[number]
        run_worker = kernels.loop("run_worker")
        slot[loops.LOCK] = slot[loops.LOCK] or _held_lock()
        last_job = int(slot[loops.JOB_NUMBER])

        def work() -> None:
            slot[loops.SCRATCH] = kernels.scratch.address
            run_worker(self._address, number, last_job, 0)

        worker = threading.Thread(target=work, name=f"minitensor-{number}", daemon=True)
        try:
            with contextlib.suppress(RuntimeError):  # a limit on threads, or the interpreter is shutting down
                worker.start()
        finally:  # Ctrl-C may land before or after the thread began
            if worker in threading.enumerate():
                self._workers.append(worker)
        return len(self._workers) == number

    def _stop_workers(self) -> None:
        """The lock stays held afterwards, so that no caller starts new workers."""
        self._in_use.acquire()
        if self._workers:
            kernels.loop("run_job")(self._address, len(self._workers) + 1, 0, 0)
        while self._workers:
            self._workers.pop().join()


pool = ThreadPool()
