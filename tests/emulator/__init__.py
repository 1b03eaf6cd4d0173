"""A stand-in for `backends/cuda/device.py` that runs the real kernels on the CPU.

It enforces what a large GPU would forgive. Launches wait until a sync, so a missing one reads stale values.
The host cannot touch device memory, nor managed memory between a launch and a sync. Nothing may allocate,
free or sync during capture or while a resident kernel runs. New memory is full of garbage.

It cannot catch a missing `volatile`, fence or atomic. Page permissions hold for a whole process, so while a
resident kernel runs, memory is open to the host too.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import time
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from minitensor.backends.cuda import device as seam
from minitensor.backends.cuda import row_kernels
from tests.emulator.ptx import translate

HERE = Path(__file__).parent
KINDS = ("device", "managed", "pinned")
REAL_DEVICE = seam.Device
REAL_COMPILE_PTX = row_kernels.compile_ptx
U64 = ctypes.c_uint64


def _library(text, *flags):
    """Compile and load C++, or load it from an earlier run."""
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing"]
    command += [f"-I{HERE}", *flags, "-pthread", "-x", "c++", "-"]
    digest = hashlib.sha256(repr((command, text, (HERE / "cuda.h").read_text())).encode()).hexdigest()[:16]
    path = HERE / "__pycache__" / f"{digest}.so"
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        os.lockf(lock.fileno(), os.F_LOCK, 0)  # so that test workers do not each build the same library
        if not path.exists():
            unfinished = path.with_suffix(".part")
            subprocess.run([*command, "-o", unfinished], input=text, text=True, check=True)
            unfinished.replace(path)
    return str(path)


@functools.cache
def machine():
    library = ctypes.CDLL(_library((HERE / "machine.cpp").read_text()), ctypes.RTLD_GLOBAL)
    library.arena.restype = U64
    library.run_launches.argtypes = (U64, U64)
    library.start_cooperative.argtypes = (U64,)
    return library


class _Allocation:
    pass


class EmulatedDevice:
    """An Orin, unless a test says otherwise: the host and a kernel cannot use managed memory at once."""

    capacity = 2**30
    concurrent = False
    edit_source = staticmethod(lambda source: source)  # for planting faults

    def __init__(self):
        self.properties = seam.Properties(
            name="emulator",
            capability=(8, 7),
            processors=1,
            total_bytes=self.capacity,
            integrated=True,
            memory_kinds=KINDS,
            concurrent_managed_access=self.concurrent,
            cooperative_launch=True,
            versions="no CuPy",
        )
        self.calls = Counter()
        self._used = dict.fromkeys(KINDS, 0)
        self._live, self._pending, self._capturing, self._resident = 0, [], None, False
        self._broken_rule = None

    def _permit(self, kind, allowed):
        machine().permit(KINDS.index(kind), allowed)

    def _forbid_if_capturing_or_resident(self, action):
        assert self._capturing is None, f"emulator: {action} during capture"
        assert not machine().cooperative_running(), f"emulator: {action} would wait for the resident kernel"

    def free_bytes(self):
        return self.capacity - self._live

    def allocate(self, kind, nbytes):
        self.calls["allocate"] += 1
        self._forbid_if_capturing_or_resident("an allocation")
        if kind != "managed" and nbytes > self.free_bytes():  # as the driver does, it oversubscribes managed
            raise MemoryError
        address = machine().arena(KINDS.index(kind)) + self._used[kind]
        self._used[kind] += -(-nbytes // 65536) * 65536
        self._live += nbytes
        self._permit(kind, True)
        ctypes.memset(address, 0xFF, min(nbytes, 2**22))
        self._permit(kind, kind == "pinned" or (kind == "managed" and not self._pending))
        allocation = _Allocation()
        weakref.finalize(allocation, self._free, nbytes).atexit = False
        return address, allocation

    def _free(self, nbytes):
        self._live -= nbytes
        if self._pending or self._capturing is not None or machine().cooperative_running():
            self._broken_rule = "emulator: memory was freed while the GPU had work"

    def array(self, block, offset, shape, dtype, strides):
        return np.ndarray(shape, dtype, np.asarray(block), offset, strides)

    def compile(self, source):
        self._forbid_if_capturing_or_resident("loading a module")
        machine()
        return ctypes.CDLL(_library(self.edit_source(source), "-include", "cuda.h"))

    def load(self, ptx, name):
        self._forbid_if_capturing_or_resident("loading a module")
        machine()
        return ctypes.CDLL(_library(translate(ptx), "-include", "cuda.h", "-O0", "-w"))

    def blocks_that_fit(self, module, name, threads):
        return 2

    def launch(self, module, name, blocks, threads, arguments):
        cooperative = name != "run_rows" and seam.COOPERATIVE[name]
        assert 0 < blocks < 2**31 and 0 < threads <= 1024
        kernel = ctypes.cast(getattr(module, name), ctypes.c_void_p).value
        launch = [kernel, blocks, threads, *arguments, *[0] * (5 - len(arguments))]
        if self._capturing is not None:
            self._capturing.append(launch)
            return
        self.calls["cooperative launch" if cooperative else "launch"] += 1
        if not cooperative:
            self._enqueue([launch])
            return
        assert blocks <= self.properties.processors * self.blocks_that_fit(module, name, threads)
        self.synchronize()
        self._permit("device", True)
        self._resident, table = True, np.array(launch, np.uint64)
        machine().start_cooperative(table.ctypes.data)

    def _enqueue(self, launches):
        self._forbid_if_capturing_or_resident("a launch")
        if not self._pending:
            self._permit("managed", False)
        self._pending += launches

    def capture(self, launches):
        self._forbid_if_capturing_or_resident("a capture")
        graph = self._capturing = []
        try:
            launches()
        finally:
            self._capturing = None

        def launch_graph():
            self.calls["graph launch"] += 1
            self._enqueue(graph)

        return launch_graph

    def finished(self):
        if self._resident and not machine().cooperative_running():
            self._resident = False
            self._permit("device", False)
        return not self._resident and not self._pending

    def synchronize(self):
        self.calls["synchronize"] += 1
        assert self._capturing is None, "emulator: a sync during capture"
        assert not self._broken_rule, self._broken_rule
        while not self.finished() and self._resident:
            time.sleep(1e-3)
        if self._pending:
            table = np.array(self._pending, np.uint64)
            self._permit("device", True)
            self._permit("managed", True)
            machine().run_launches(table.ctypes.data, len(table))
            self._permit("device", False)
            self._pending.clear()


def compile_without_a_gpu(kernel, capability):
    """numba-cuda asks the GPU for its capability when one function calls another."""
    device = SimpleNamespace(compute_capability=capability)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        return REAL_COMPILE_PTX(kernel, capability)


def install():
    seam.Device = EmulatedDevice
    row_kernels.compile_ptx = compile_without_a_gpu
