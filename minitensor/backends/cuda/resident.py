"""The `persistent` executor: the host's end of the queue that `kernels/resident.cu` serves."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np

from minitensor.backends.cuda.launches import Kernels, Launches
from minitensor.backends.cuda.memory import Block
from minitensor.backends.cuda.plan import Plan
from minitensor.backends.cuda.source import QUEUE_LENGTH, resident_blocks

IDLE_SECONDS = 1.0  # with no job for this long the kernel leaves; the next job launches it again
PATIENCE_SECONDS = 20.0  # for one pass through a Program

# The 64-bit words of `struct Queue`. A job is two words: its plan's address, and its repeats.
_SUBMITTED, _STOP, _COMPLETED, _HEARTBEAT, _FAILED, _JOBS = range(6)
QUEUE_BYTES = 8 * (_JOBS + 2 * QUEUE_LENGTH)
GRID_STATE_BYTES = 32  # `struct GridState`

_SPIN_SECONDS = 1e-3  # a wait spins for this long, and then sleeps between looks
_SLEEP_SECONDS = 5e-5
_fence_lock = threading.Lock()


def _fence() -> None:
    """An ARM core may reorder accesses. Python has no barrier, but a release then an acquire is one."""
    with _fence_lock:
        pass
    with _fence_lock:
        pass


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class Resident(Launches):
    def __init__(self, kernels: Kernels, queue: Block, grid_state: Block) -> None:
        """`queue` is pinned memory, and `grid_state` is zeroed device memory."""
        super().__init__(kernels)
        self._device = kernels.device
        self._grid_state = grid_state
        self._queue_block = queue
        self._queue = np.asarray(queue).view(np.int64)
        self._queue[:] = 0
        self._jobs = self._queue[_JOBS:].reshape(QUEUE_LENGTH, 2)
        self._failure = ""

        fitting = self._device.blocks_that_fit(kernels.module, "run_queue", kernels.threads)
        self._blocks = self._device.properties.processors * min(fitting, resident_blocks(kernels.threads))

    def run_once(self, plan: Plan) -> None:
        self.run(plan, 1)

    def run(self, plan: Plan, repeats: int) -> None:
        """Returns at once, unless the queue is full."""
        if plan.row_kernels:
            raise RuntimeError("the persistent executor cannot launch the emulator's kernels: use 'graph'")
        number = int(self._queue[_SUBMITTED])
        self._run_until(completed=number + 1 - QUEUE_LENGTH)  # then this job's slot is free
        self._jobs[number % QUEUE_LENGTH] = plan.block.address, repeats
        _fence()  # the job is whole before it is counted
        self._queue[_SUBMITTED] = number + 1
        self._launch_if_absent()

    def wait(self) -> None:
        self._run_until(completed=int(self._queue[_SUBMITTED]))

    def leave(self, finish: bool = True) -> None:
        """Without `finish`, the running job ends after its current pass.

        Each job behind it loses its repeats, and runs once when it is next waited for.
        """
        if finish:
            self.wait()
        self._queue[_STOP] = 1
        if self._failure:
            return
        self._poll(self._device.finished)
        self._queue[_STOP] = 0
        repeats = self._jobs[:, 1]
        np.minimum(repeats, 1, out=repeats)

    def _launch_if_absent(self) -> None:
        if not self._device.finished():
            return
        # These are read after the kernel has left, so they are final.
        if self._queue[_FAILED] or self._queue[_COMPLETED] == self._queue[_SUBMITTED]:
            return
        self._queue[_STOP] = 0
        self._kernels.launch(
            "run_queue",
            self._blocks,
            self._queue_block.address,
            self._grid_state.address,
            self._kernels.fault_address,
            _nanoseconds(IDLE_SECONDS),
            _nanoseconds(PATIENCE_SECONDS),
        )

    def _run_until(self, completed: int) -> None:
        """Keep the kernel running until it has completed that many jobs in all."""

        def is_done() -> bool:
            if self._queue[_COMPLETED] >= completed:
                return True
            self._launch_if_absent()  # it may have left just as the last job came
            return False

        if self._failure:
            raise RuntimeError(self._failure)
        try:
            self._poll(is_done)
        except BaseException:  # Ctrl-C too
            self.leave(finish=False)
            raise
        _fence()  # results are read after the count

    def _progress(self) -> tuple[int, int]:
        return self._queue[_COMPLETED], self._queue[_HEARTBEAT]

    def _poll(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition, for as long as the kernel makes progress."""
        began = time.monotonic()
        progress = self._progress()
        progressed_at = began
        while not condition():
            now = time.monotonic()
            if self._progress() != progress:
                progress = self._progress()
                progressed_at = now
            if self._queue[_FAILED] or now - progressed_at > PATIENCE_SECONDS:
                self._failure = (
                    f"the persistent kernel made no progress for {PATIENCE_SECONDS:g} s, and the tensors on "
                    "the GPU cannot be trusted. Start again, with the 'graph' executor if steps are that long"
                )
                raise RuntimeError(self._failure)
            if now - began > _SPIN_SECONDS:
                time.sleep(_SLEEP_SECONDS)
