"""The `cuda`, `cuda-managed` and `cuda-pinned` backends. They differ only in where tensors live."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minitensor.backends.base import Backend, Executable
from minitensor.backends.cuda.memory import Block
from minitensor.backends.cuda.replays import Step, can_mirror, shared_replays
from minitensor.backends.cuda.runtime import EXECUTORS, copy_op, shared_runtime
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op


def _yes_or_no(answer: bool) -> str:
    return "yes" if answer else "no"


class CudaBackend(Backend):
    name = "cuda"
    memory_kind = "device"
    executors = EXECUTORS
    reuses_intermediates = False  # sharing memory would make independent ops wait for each other

    def __init__(self) -> None:
        self._runtime = shared_runtime()
        self._replays = shared_replays()
        if self.memory_kind not in self._runtime.device.properties.memory_kinds:
            raise RuntimeError(
                f"this GPU has no {self.memory_kind} memory, which {self.name!r} needs: use 'cuda'"
            )

    def _works_with(self, executor: str) -> bool:
        if self.memory_kind == "managed" and executor == "persistent":
            return self._runtime.device.properties.concurrent_managed_access
        return True

    def _check_executor(self, executor: str) -> None:
        if not self._works_with(executor):
            raise RuntimeError(
                "'cuda-managed' cannot work with the persistent executor on this GPU: it lacks concurrent "
                "managed access, so the host may not touch managed memory while a kernel runs, and that one "
                "always does. Use 'cuda-pinned' or 'cuda', or the 'graph' executor"
            )

    def describe(self) -> str:
        gpu = self._runtime.device.properties
        major, minor = gpu.capability
        free = self._runtime.device.free_bytes()
        return (
            f"{gpu.name}, compute capability {major}.{minor}, {gpu.processors} multiprocessors, "
            f"{free / 2**30:.1f} of {gpu.total_bytes / 2**30:.1f} GiB free\n"
            f"  {gpu.versions}\n"
            f"  memory: {', '.join(gpu.memory_kinds)}; shared with the CPU: {_yes_or_no(gpu.integrated)}; "
            f"concurrent managed access: {_yes_or_no(gpu.concurrent_managed_access)}"
        )

    def options(self) -> dict[str, Any]:
        return {"executor": self._runtime.executor_name, "threads_per_block": self._runtime.threads}

    def _apply(self, options: dict[str, Any]) -> None:
        with self._runtime.lock:
            self._check_executor(options["executor"])
            self._runtime.configure(options["executor"], options["threads_per_block"])

    # Memory, and the host's access to it.

    def allocate(self, nbytes: int) -> Block:
        with self._runtime.lock:
            return self._runtime.pool.allocate(self.memory_kind, nbytes)

    @contextmanager
    def host_view(self, view: View) -> Iterator[Array]:
        if self.memory_kind == "device":
            raise RuntimeError(
                "the host cannot view a tensor on 'cuda', which is in device memory: "
                "copy it with numpy(), or use 'cuda-managed' or 'cuda-pinned'"
            )
        with self._runtime.lock:
            self._check_executor(self._runtime.executor_name)
            self.synchronize()
            self._runtime.open_views += 1
            try:
                yield view.over(np.asarray(view.buffer.memory))
            finally:
                self._runtime.open_views -= 1

    def read(self, view: View) -> Array:
        with self._runtime.lock:
            values = self._replays.read_clone(view)
        if values is not None:
            return values
        if self.memory_kind == "device":
            return self.read_later(view)()
        with self.host_view(view) as array:
            return array.copy()

    def read_later(self, view: View) -> Callable[[], Array]:
        with self._runtime.lock:
            self._replays.flush()
            staged = self._runtime.download(view) if view.size else np.empty(view.shape, view.dtype)

        def collect() -> Array:
            self.synchronize()
            return staged.copy()

        return collect

    def write(self, view: View, values: Array | float) -> None:
        with self._runtime.lock:
            self._replays.flush()
            host_can_reach = self.memory_kind != "device" and self._works_with(self._runtime.executor_name)
            if host_can_reach and not self._runtime.busy:
                with self.host_view(view) as array:
                    array[...] = values
            elif view.size:  # behind the work in progress, without waiting for it
                self._runtime.upload(view, values)

    def copy(self, target: View, source: View) -> None:
        if target.size:
            self.execute(copy_op(target, source))

    def native_array(self, view: View) -> Any:
        self.close()  # the consumer has streams of its own, and may allocate
        itemsize = view.dtype.itemsize
        offset = view.offset * itemsize
        strides = tuple(stride * itemsize for stride in view.strides)
        return self._runtime.device.array(view.buffer.memory, offset, view.shape, view.dtype, strides)

    # A replay's arguments and results.

    def writer(self, view: View) -> Callable[[Array | float], None]:
        if not can_mirror(view):
            return super().writer(view)
        with self._runtime.lock:
            mirror = self._replays.argument_mirror(view)

        def write(values: Array | float) -> None:
            with self._runtime.lock:
                if not self._replays.write_argument(mirror, values):
                    self.write(view, values)

        return write

    def cloner(self, view: View) -> Callable[[], View]:
        if not can_mirror(view):
            return super().cloner(view)
        with self._runtime.lock:
            mirror = self._replays.result_mirror(view)

        def clone() -> View:
            with self._runtime.lock:
                result = View.new(self, view.shape, view.dtype)
                if not self._replays.clone_later(mirror, result.buffer.memory):
                    self.copy(result, view)
                return result

        return clone

    # Running ops.

    def execute(self, op: Op) -> None:
        with self._runtime.lock:
            self._replays.flush()
            self._runtime.execute(op)
            if op.kind in ("gather", "scatter"):  # so that a bad index raises on its own line
                self._runtime.synchronize()

    def build(self, ops: Sequence[Op], results: Collection[Buffer]) -> Executable:
        with self._runtime.lock:
            step = Step(self._runtime, ops)

        def run(repeats: int) -> None:
            with self._runtime.lock:
                self._replays.run(step, repeats)

        return run

    def synchronize(self) -> None:
        with self._runtime.lock:
            self._replays.flush()
            self._runtime.synchronize()

    def close(self, finish: bool = True) -> None:
        with self._runtime.lock:
            if finish:
                self._replays.flush()
            self._runtime.close(finish)


class ManagedBackend(CudaBackend):
    name = "cuda-managed"
    memory_kind = "managed"


class PinnedBackend(CudaBackend):
    name = "cuda-pinned"
    memory_kind = "pinned"
