"""What the three CUDA backends share: one device, one ordered stream of work on it, and one executor."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import ops
from minitensor.backends.cuda import device, resident
from minitensor.backends.cuda.launches import Graphs, Kernels, Launches
from minitensor.backends.cuda.memory import Block, Pool
from minitensor.backends.cuda.plan import Plan
from minitensor.backends.cuda.source import DEFAULT_THREADS, THREAD_COUNTS, kernel_source
from minitensor.backends.dtypes import INT64, UINT8, Array, DType
from minitensor.backends.memory import Buffer, Shape, View, row_major_strides
from minitensor.backends.ops import Op
from minitensor.backends.row_kernel import RowKernel
from minitensor.checks import unknown

EXECUTORS = ("graph", "persistent", "eager")

_MAX_STAGED_BYTES = 64 * 2**20
_MAX_STAGED_BLOCKS = 512
_MAX_CACHED_PLANS = 1024
_FAULT_BYTES = 24  # `struct Fault` in program.cuh


class Staging(NamedTuple):
    """Pinned memory that a copy passes through."""

    block: Block
    view: View  # for the GPU
    array: Array  # for the host


def view_of(block: Block, shape: Shape, dtype: DType) -> View:
    """A block that belongs to no backend, as an operand."""
    buffer = Buffer(None, block.nbytes // dtype.itemsize, dtype, memory=block)  # type: ignore[arg-type]
    return View(buffer, shape, row_major_strides(shape))


def copy_op(target: View, source: View) -> Op:
    arithmetic = target.dtype if target.dtype.kind == "f" else INT64
    return Op("map", "copy", arithmetic, (target,), (source,))


def _cache_key(operand: ops.Operand) -> Hashable:
    """All that a plan records of an operand. A number's text tells 0.0 from -0.0."""
    if isinstance(operand, View):
        return operand.buffer.memory.address, operand.dtype, operand.shape, operand.strides, operand.offset
    return repr(operand)


class Runtime:
    def __init__(self) -> None:
        self.device = device.Device()
        self.lock = threading.RLock()  # held around every use
        self.pool = Pool(self.device, self.close)
        self.busy = False  # whether anything has been submitted since the last wait
        self.waits = 0  # how many times the host has waited for the GPU to finish
        self.open_views = 0  # while the host holds one, nothing is left running
        self.executor_name = ""
        self.threads = DEFAULT_THREADS
        self._executor: Launches | None = None
        self._modules: dict[int, Any] = {}  # by threads per block
        self._row_modules: dict[RowKernel, Any] = {}
        self._cached_plans: dict[Hashable, Plan] = {}  # of single ops
        self._staged: list[Block] = []  # held until the work that uses them has run
        self._staged_bytes = 0
        self._fault_block = self.pool.allocate("staging", _FAULT_BYTES)
        self._fault = np.asarray(self._fault_block).view(np.int64)  # raised, index, rows
        self._fault[:] = 0

        executor = os.environ.get("MINITENSOR_EXECUTOR", "").strip() or "graph"
        try:
            self.configure(executor, self.threads)
        except ValueError as error:
            raise ValueError(f"MINITENSOR_EXECUTOR: {error}") from None
        atexit.register(self.close, finish=False)

    def configure(self, executor: str, threads: int) -> None:
        if executor not in EXECUTORS:
            raise unknown("executor", executor, EXECUTORS)
        if threads not in THREAD_COUNTS:
            raise ValueError(f"threads_per_block must be one of {THREAD_COUNTS}, got {threads!r}")
        if executor == "persistent" and not self.device.properties.cooperative_launch:
            raise RuntimeError(
                "the persistent executor needs cooperative launches, which this GPU lacks: use 'graph'"
            )
        if executor == self.executor_name and threads == self.threads:
            return

        self.close()
        threads = int(threads)
        if threads not in self._modules:
            self._modules[threads] = self.device.compile(kernel_source(threads))
        module = self._modules[threads]
        kernels = Kernels(self.device, module, threads, self._fault_block.address, self._row_modules)
        self.threads = threads
        self._executor = Graphs(kernels) if executor == "graph" else Launches(kernels)
        if executor == "persistent":
            grid_state = self._zeroed_on_device(resident.GRID_STATE_BYTES)  # by a plain launch
            queue = self.pool.allocate("staging", resident.QUEUE_BYTES)
            self._executor = resident.Resident(kernels, queue, grid_state)
        self.executor_name = executor

    def _zeroed_on_device(self, nbytes: int) -> Block:
        block = self.pool.allocate("device", nbytes)
        self.upload(view_of(block, (nbytes,), UINT8), 0)
        self.synchronize()
        return block

    def synchronize(self) -> None:
        if not self.busy or self._executor is None:
            return
        self._executor.wait()
        self.busy = False
        self.waits += 1
        self._staged.clear()
        self._staged_bytes = 0
        if self._fault[0]:
            self._fault[0] = 0
            index, rows = self._fault[1:]
            raise ops.index_error(index, rows)

    def close(self, finish: bool = True) -> None:
        """Leave the GPU with no kernel on it. Any later work starts things again."""
        if finish:
            self.synchronize()
        if self._executor is not None:
            self._executor.leave(finish)

    # Submitting work. `staged` is the pinned memory that the work reads or writes.

    def execute(self, op: Op, staged: Sequence[Block] = ()) -> None:
        """Run one op as a Program of its own, which the GPU reads from pinned memory."""
        assert self._executor
        plan = self._plan_of(op)
        self._staged.append(plan.block)
        self._hold(staged)
        self._executor.run_once(plan)
        self._wait_if_needed()

    def _new_plan(self, program: Sequence[Op], memory_kind: str) -> Plan:
        plan = Plan(program, self.threads, functools.partial(self.pool.allocate, memory_kind))
        for kernel in plan.row_kernels - self._row_modules.keys():
            from minitensor.backends.cuda.row_kernels import ptx_of  # Numba takes long to load

            ptx = ptx_of(kernel, self.device.properties.capability)
            self.close()  # loading waits for every kernel to end
            self._row_modules[kernel] = self.device.load(ptx, "run_rows")
        return plan

    def _plan_of(self, op: Op) -> Plan:
        """A loop gets the same addresses from the pool each time round, so its plans are worth keeping."""
        key = (
            self.threads,
            op.kind,
            op.kernel or op.function,
            op.dtype,
            *map(_cache_key, op.outputs + op.inputs),
        )
        plan = self._cached_plans.get(key)
        if plan is None:
            plan = self._new_plan([op], "staging")
            np.asarray(plan.block)[:] = plan.content
            if len(self._cached_plans) == _MAX_CACHED_PLANS:
                oldest = next(iter(self._cached_plans))
                del self._cached_plans[oldest]
            self._cached_plans[key] = plan
        return plan

    def prepare(self, program: Sequence[Op]) -> Plan:
        """A plan in device memory, to be run many times."""
        plan = self._new_plan(program, "device")
        self.upload(view_of(plan.block, plan.content.shape, UINT8), plan.content)
        return plan

    def run(self, plan: Plan, repeats: int, staged: Sequence[Block] = ()) -> None:
        assert self._executor
        if plan.stages:
            self._hold(staged)
            self._executor.run(plan, repeats)
            self._wait_if_needed()

    def _hold(self, staged: Sequence[Block]) -> None:
        """Called before the work is submitted, so that an interrupt cannot free memory under the GPU."""
        self.busy = True
        for block in staged:
            self._staged.append(block)
            self._staged_bytes += block.nbytes

    def _wait_if_needed(self) -> None:
        holds_too_much = len(self._staged) > _MAX_STAGED_BLOCKS or self._staged_bytes > _MAX_STAGED_BYTES
        if self.open_views or holds_too_much:
            self.synchronize()

    # Transfers are copy ops to or from pinned memory. So they take any strides, wait for nothing, and go
    # through the persistent kernel's queue like any other work.

    def staging_for(self, view: View) -> Staging:
        block = self.pool.allocate("staging", view.size * view.dtype.itemsize)
        array = np.asarray(block).view(view.dtype).reshape(view.shape)
        return Staging(block, view_of(block, view.shape, view.dtype), array)

    def upload(self, target: View, values: Array | float) -> None:
        staging = self.staging_for(target)
        staging.array[...] = values
        self.execute(copy_op(target, staging.view), [staging.block])

    def download(self, source: View) -> Array:
        """An array that will hold the values after the next `synchronize`."""
        staging = self.staging_for(source)
        self.execute(copy_op(staging.view, source), [staging.block])
        return staging.array


@functools.cache
def shared_runtime() -> Runtime:
    return Runtime()
