"""Every call to CuPy is in this file. The tests put an emulator in its place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import limits
from minitensor.backends.dtypes import DType

NVRTC_OPTIONS = ("--std=c++17",)
COOPERATIVE = {"run_stage": False, "run_queue": True}  # the kernels, and how each is launched

# Values of cudaError_t.
_OUT_OF_MEMORY = 2
_OLD_DRIVER = 35
_NO_DEVICE = 100
_NOT_READY = 600


class Properties(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    total_bytes: int
    integrated: bool  # it shares the host's memory, as on a Jetson
    memory_kinds: tuple[str, ...]
    concurrent_managed_access: bool
    cooperative_launch: bool
    versions: str


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _working_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else f"failed to import ({str(error).strip()})"
        raise RuntimeError(
            f"the CUDA backends need CuPy, which {state}. In minitensor's folder, run "
            'pip install ".[cuda12]", or ".[cuda13]" for CUDA 13'
        ) from None
    runtime = cupy.cuda.runtime
    driver = runtime.driverGetVersion()
    if not driver:
        raise RuntimeError(
            "the CUDA backends need NVIDIA's driver, and none is loaded. Install it, or in a container "
            "pass --gpus all (on a Jetson, --runtime nvidia)"
        )
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _OLD_DRIVER:
            raise RuntimeError(
                f"NVIDIA's driver supports CUDA up to {_version(driver)}, which is too old for this CuPy: "
                "update the driver, or install the CuPy for that version"
            ) from None
        if error.status != _NO_DEVICE:
            raise RuntimeError(f"CUDA failed to start: {error}") from None
        count = 0
    if not count:
        raise RuntimeError(
            "NVIDIA's driver is loaded but finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return cupy


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code. The driver could make it too, but refuses PTX from a toolkit newer than itself."""
    from cuda.core import Program, ProgramOptions

    major, minor = capability
    return bytes(Program(ptx, "ptx", ProgramOptions(arch=f"sm_{major}{minor}")).compile("cubin").code)


class Device:
    """The current GPU, with one stream of our own."""

    def __init__(self) -> None:
        cupy = _working_cupy()
        runtime = cupy.cuda.runtime
        self._cupy = cupy
        self._runtime = runtime
        if limits.place_on_machine is not None:
            runtime.setDevice(limits.place_on_machine % runtime.getDeviceCount())
        self._id = runtime.getDevice()
        found = runtime.getDeviceProperties(self._id)
        # We rely on pinned memory having one address on both sides.
        if not (found["canMapHostMemory"] and found["unifiedAddressing"]):
            raise RuntimeError(
                "the CUDA backends need a GPU that can map host memory at the host's addresses"
            )
        self.properties = Properties(
            name=found["name"].decode(),
            capability=(found["major"], found["minor"]),
            processors=found["multiProcessorCount"],
            total_bytes=found["totalGlobalMem"],
            integrated=bool(found["integrated"]),
            memory_kinds=("device", "managed", "pinned") if found["managedMemory"] else ("device", "pinned"),
            concurrent_managed_access=bool(found["concurrentManagedAccess"]),
            cooperative_launch=bool(found["cooperativeLaunch"]),
            versions=f"CuPy {cupy.__version__}, CUDA runtime {_version(runtime.runtimeGetVersion())}, "
            f"driver for CUDA {_version(runtime.driverGetVersion())}",
        )
        self._stream = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot be captured

    def free_bytes(self) -> int:
        # Where the GPU shares the host's memory, CUDA counts the page cache as used, though it would yield.
        if self.properties.integrated and sys.platform == "linux":
            return int(limits.available_memory())
        return int(self._runtime.memGetInfo()[0])

    def allocate(self, kind: str, nbytes: int) -> tuple[int, Any]:
        """A CuPy array of bytes, straight from the driver, and its address. Dropping the array frees it."""
        cuda = self._cupy.cuda
        try:
            if kind == "pinned":
                host = cuda.PinnedMemory(nbytes, self._runtime.hostAllocMapped)
                memory = cuda.UnownedMemory(host.ptr, nbytes, host, self._id)
            elif kind == "managed":
                memory = cuda.ManagedMemory(nbytes)
            else:
                memory = cuda.Memory(nbytes)
        except self._runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError from None
            raise
        return memory.ptr, self._cupy.ndarray((nbytes,), np.uint8, cuda.MemoryPointer(memory, 0))

    def array(
        self, block: Any, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int]
    ) -> Any:
        """A CuPy array over part of a block, which it keeps alive. The offset and strides are in bytes."""
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(block.address, block.nbytes, block, self._id)
        return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, offset), strides)

    def compile(self, source: str) -> Any:
        """NVRTC compiles it once, and CuPy keeps the result on disk."""
        module = {
            name: self._cupy.RawKernel(source, name, NVRTC_OPTIONS, enable_cooperative_groups=cooperative)
            for name, cooperative in COOPERATIVE.items()
        }
        try:
            for kernel in module.values():
                kernel.compile()
        except Exception as error:  # CuPy raises several unrelated types for a missing or unsuitable NVRTC
            raise RuntimeError(
                "the CUDA kernels did not compile. CuPy needs NVRTC and the CUDA headers: install the CUDA "
                "toolkit (and set CUDA_PATH), or install CuPy with its [ctk] extra, as minitensor's cuda12 "
                f"and cuda13 extras do. CuPy said: {error}"
            ) from error
        return module

    def load(self, ptx: str, name: str) -> Any:
        """A module with the one kernel of that name."""
        module = self._cupy.cuda.Module()
        module.load(assemble(ptx, self.properties.capability))
        return {name: module.get_function(name)}

    def blocks_that_fit(self, module: Any, name: str, threads: int) -> int:
        """On one multiprocessor, at once."""
        occupancy = self._cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return int(occupancy(module[name].kernel.ptr, threads, 0))

    def launch(self, module: Any, name: str, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        """Every argument is an address or a 64-bit number."""
        with self._stream:
            module[name]((blocks,), (threads,), tuple(np.uint64(argument) for argument in arguments))

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record what `launches` launches, and return a function that launches it as one graph."""
        self._stream.begin_capture()
        try:
            launches()
        finally:
            graph = self._stream.end_capture()
        return lambda: graph.launch(self._stream)

    def finished(self) -> bool:
        status = self._runtime.streamQuery(self._stream.ptr)  # `Stream.done` takes a failure for "not yet"
        if status not in (0, _NOT_READY):
            raise self._runtime.CUDARuntimeError(status)
        return bool(status != _NOT_READY)

    def synchronize(self) -> None:
        self._stream.synchronize()
