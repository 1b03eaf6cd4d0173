"""The kernels against the real NVRTC, and the seam against the real CuPy. Neither needs a GPU."""

import importlib.util
import inspect
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from minitensor.backends import limits
from minitensor.backends.cuda import device as seam
from minitensor.backends.cuda.source import THREAD_COUNTS, kernel_source, resident_blocks
from tests.conftest import needs
from tests.emulator import REAL_DEVICE, EmulatedDevice


@pytest.fixture
def cupy():
    needs(importlib.util.find_spec("cupy"), "CuPy")
    return importlib.import_module("cupy")


@pytest.mark.parametrize(
    ("architecture", "threads"), [(72, 256), (90, 256), *((87, threads) for threads in THREAD_COUNTS)]
)
@pytest.mark.slow
def test_the_kernels_compile_cleanly_and_fit_with_no_spills(architecture, threads):
    needs(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"), "cuda-bindings")
    from cuda.bindings import nvrtc

    options = [*seam.NVRTC_OPTIONS, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(kernel_source(threads).encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    text = log.decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, text
    assert "warning #" not in text
    assert set(re.findall(r"entry function '(\w+)'", text)) == set(seam.COOPERATIVE)
    assert set(re.findall(r"(\d+) bytes spill", text)) == {"0"}, text

    # A multiprocessor has 65,536 registers, which it hands out 8 a thread at a time.
    registers = max(int(count) for count in re.findall(r"Used (\d+) registers", text))
    assert resident_blocks(threads) * threads * 8 * math.ceil(registers / 8) <= 65536, text


def signature_of(function):
    """Cython functions give theirs in the docstring's first line, with C types before the names."""
    line = (function.__doc__ or "").strip().partition("\n")[0]
    if not (found := re.match(r"[\w.]+\((.*)\)( ->.*)?$", line)):
        return inspect.signature(function)
    untyped = re.sub(r"\b[\w.]+ (?=\w+\s*(=|,|$))", "", found[1])
    return inspect.signature(eval(f"lambda {re.sub(r'=[^,]+', '=None', untyped)}: None"))


class Checked:
    """Stands for something in CuPy. Attributes must exist and calls must fit, but none reaches a GPU."""

    def __init__(self, real, name, answers, calls, is_instance=False):
        vars(self).update(real=real, name=name, answers=answers, calls=calls, is_instance=is_instance)

    def __getattr__(self, name):
        if self.is_instance and name in self.answers:
            set_in_init = name == "ptr" and self.real.__name__ in (
                "PinnedMemory",
                "Stream",
            )  # plain attributes
            assert set_in_init or hasattr(self.real, name), f"{self.name} has no {name}"
            return self.answers[name]
        real = getattr(self.real, name)
        is_plain = isinstance(real, int | str) or name.endswith("Error")
        return real if is_plain else Checked(real, f"{self.name}.{name}", self.answers, self.calls)

    def __call__(self, *args, **kwargs):
        name, function = self.name.rpartition(".")[2], self.real.__call__ if self.is_instance else self.real
        signature = signature_of(function)
        signature.bind(*[None] * (next(iter(signature.parameters), "") == "self"), *args, **kwargs)
        self.calls.append((self.name, args, kwargs))
        if isinstance(self.real, type) and not self.is_instance:
            return Checked(self.real, name, self.answers, self.calls, is_instance=True)
        answer = self.answers.get(f"{name}()")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __enter__(self):
        assert hasattr(self.real, "__enter__")

    def __exit__(self, *_):
        pass


PROPERTIES = {
    "name": b"GPU",
    "major": 8,
    "minor": 7,
    "multiProcessorCount": 8,
    "totalGlobalMem": 2**33,
    **dict.fromkeys(
        ("integrated", "managedMemory", "canMapHostMemory", "unifiedAddressing", "cooperativeLaunch"), 1
    ),
    "concurrentManagedAccess": 0,
}


@pytest.fixture
def checked(cupy, monkeypatch):
    answers, calls = (
        {"ptr": 4096, "streamQuery()": 0, "getDevice()": 0, "getDeviceProperties()": PROPERTIES},
        [],
    )
    answers |= {"driverGetVersion()": 12060, "runtimeGetVersion()": 12060, "getDeviceCount()": 1}
    answers |= {"memGetInfo()": (1, 2), "occupancyMaxActiveBlocksPerMultiprocessor()": 2}
    for name, kind in (("kernel", cupy.cuda.Function), ("end_capture()", cupy.cuda.Graph)):
        answers[name] = Checked(kind, kind.__name__, answers, calls, is_instance=True)
    monkeypatch.setitem(sys.modules, "cupy", Checked(cupy, "cupy", answers, calls))
    return SimpleNamespace(answers=answers, calls=calls, error=cupy.cuda.runtime.CUDARuntimeError)


def test_every_call_fits_the_installed_cupy(checked, monkeypatch):
    monkeypatch.setattr(seam, "assemble", lambda ptx, capability: b"machine code")
    device = REAL_DEVICE()
    module = device.compile("source")
    used = {
        "compile": module,
        "load": device.load("ptx", "run_rows"),
        "free_bytes": device.free_bytes(),
        "allocate": [device.allocate(kind, 256) for kind in device.properties.memory_kinds],
        "array": device.array(SimpleNamespace(address=4096, nbytes=64), 8, (2,), np.dtype("int32"), (4,)),
        "blocks_that_fit": device.blocks_that_fit(module, "run_queue", 64),
        "launch": device.launch(module, "run_queue", 2, 64, (1, 2)),
        "capture": device.capture(lambda: None)(),
        "finished": device.finished(),
        "synchronize": device.synchronize(),
    }
    methods = {name for name in vars(REAL_DEVICE) if not name.startswith("_")}
    assert set(used) == methods
    assert not any("set_allocator" in name for name, *_ in checked.calls)
    for name in methods:  # and the emulator stands in for exactly this
        real, emulated = (
            inspect.signature(getattr(kind, name)).parameters for kind in (REAL_DEVICE, EmulatedDevice)
        )
        assert list(real) == list(emulated)


def test_the_ranks_of_a_machine_take_its_gpus_in_turn(checked, monkeypatch):
    checked.answers["getDeviceCount()"] = 4
    for place in (None, 1, 6):
        monkeypatch.setattr(limits, "place_on_machine", place)
        REAL_DEVICE()
    assert [arguments for name, arguments, *_ in checked.calls if "setDevice" in name] == [(1,), (2,)]


def test_a_failed_kernel_is_not_taken_for_a_running_one(checked):
    device = REAL_DEVICE()
    assert device.finished()
    checked.answers["streamQuery()"] = seam._NOT_READY
    assert not device.finished()
    checked.answers["streamQuery()"] = 700
    with pytest.raises(checked.error, match="cudaErrorIllegalAddress"):
        device.finished()


def test_on_a_jetson_the_page_cache_counts_as_free(checked, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_MEMINFO", tmp_path / "meminfo")
    limits._MEMINFO.write_text("MemTotal: 90 kB\nMemFree: 1 kB\nMemAvailable:   70 kB\nBuffers: 2 kB\n")
    assert REAL_DEVICE().free_bytes() == 70 * 1024
    checked.answers["getDeviceProperties()"] = PROPERTIES | {"integrated": 0}
    assert REAL_DEVICE().free_bytes() == 1


def test_the_check_itself_notices_a_wrong_call(checked):
    cuda = sys.modules["cupy"].cuda
    with pytest.raises(TypeError):
        cuda.UnownedMemory(1, 2)
    with pytest.raises(AttributeError):
        cuda.Stream().start_capture()


def test_the_property_names_are_cupys(cupy):
    read = re.findall(r'found\["(\w+)"\]', inspect.getsource(seam))
    binary = Path(sys.modules[cupy.cuda.runtime.getDeviceProperties.__module__].__file__).read_bytes()
    assert set(read) == set(PROPERTIES)
    assert [name for name in read if name.encode() not in binary] == []


def test_each_missing_piece_has_its_own_message(checked, monkeypatch):
    for status, message in (
        (35, r"CUDA up to 12\.6, which is too old"),
        (100, "finds no GPU"),
        (999, "failed to start"),
    ):
        checked.answers["getDeviceCount()"] = checked.error(status)
        with pytest.raises(RuntimeError, match=message):
            REAL_DEVICE()
    checked.answers["driverGetVersion()"] = 0
    with pytest.raises(RuntimeError, match="driver, and none is loaded"):
        REAL_DEVICE()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"need CuPy, which is not installed.*\[cuda12\]"):
        REAL_DEVICE()


def test_a_failed_compilation_names_nvrtc_and_the_headers(checked):
    checked.answers["compile()"] = OSError("libnvrtc.so.12: cannot open shared object file")
    with pytest.raises(RuntimeError, match=r"NVRTC and the CUDA headers.*libnvrtc"):
        REAL_DEVICE().compile("source")


def test_the_error_numbers_are_cudas(cupy):
    names = [
        str(cupy.cuda.runtime.CUDARuntimeError(n))
        for n in (seam._OUT_OF_MEMORY, seam._OLD_DRIVER, seam._NO_DEVICE, seam._NOT_READY)
    ]
    expected = ["cudaErrorMemoryAllocation", "cudaErrorInsufficientDriver", "cudaErrorNoDevice"]
    assert [name.partition(":")[0] for name in names] == [*expected, "cudaErrorNotReady"]
