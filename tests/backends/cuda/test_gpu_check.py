"""benchmarks/gpu.py, with the emulator as its GPU, on a machine that lacks most packages."""

import importlib
import os
import sys

import pytest

from tests.processes import ROOT, is_running, python

ABSENT = ("gymnasium", "gymnasium_robotics", "mujoco", "websockets", "tomli_w", "pydantic", "ale_py")
WITHOUT_EXTRAS = {
    "also_absent": ("hypothesis", "torch", "matplotlib"),
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Hypothesis is hidden, but its plugin is still installed
}

# Every process of the check runs this first. It hides packages, and notes any use of managed memory.
STARTUP = """
import sys
sys.modules.update(dict.fromkeys({absent!r}))
from tests import emulator
emulator.install()
allocate = emulator.EmulatedDevice.allocate

def noting_allocate(self, kind, nbytes):
    if kind == "managed":
        open({marker!r}, "w").close()
    return allocate(self, kind, nbytes)

emulator.EmulatedDevice.allocate = noting_allocate
"""


@pytest.fixture
def bare_python(emulated, tmp_path):
    def run(*arguments, also_absent=(), **variables):
        startup = STARTUP.format(absent=ABSENT + also_absent, marker=str(tmp_path / "managed"))
        (tmp_path / "sitecustomize.py").write_text(startup)
        return python(*arguments, PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)]), **variables)

    return run


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    return importlib.import_module("gpu")


def test_the_suite_collects_and_its_persistent_tests_can_be_kept_apart(bare_python):
    flags = "--collect-only", "-q", "--gpu=cuda,cuda-pinned", "-m", "not persistent"
    result = bare_python("-m", "pytest", *flags)
    assert result.returncode == 0, result.stdout
    for name in ("test_matmul", "test_both_whole_losses", "test_strategies", "test_hindsight_learns"):
        assert name in result.stdout
    assert "cuda-managed" not in result.stdout
    assert "persistent" not in result.stdout


def test_the_suite_collects_without_hypothesis_or_pytorch(bare_python):
    result = bare_python("-m", "pytest", "--collect-only", "-q", "--gpu=cuda", **WITHOUT_EXTRAS)
    assert result.returncode == 0, result.stdout
    assert "test_hindsight_learns" in result.stdout


def test_a_failing_test_and_no_hypothesis_still_give_the_table(bare_python, tmp_path):
    # The emulator has no CuPy arrays, so the test of DLPack fails on it.
    chosen = "-k 'dlpack or leaves_on_close' -o python_files=test_cuda.py"
    small = "--hidden", 8, "--threads", 64, "--seconds", 0.01, "--consoles", 2, "--minutes", 60
    result = bare_python(
        *("benchmarks/gpu.py", *small, "--out", tmp_path),
        PYTEST_ADDOPTS=chosen,
        MINITENSOR_BACKEND="cuda-managed",
        **WITHOUT_EXTRAS,
    )
    assert result.returncode == 1, result.stderr
    report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    for backend in ("cuda", "cuda-pinned"):
        assert f"| test {backend} | failed |" in report
        assert f"test_cupy_shares_a_tensor_through_dlpack[{backend}]" in report
        assert f"| test {backend} persistent | ok |" in report
        for executor in ("graph", "persistent", "eager"):
            assert report.count(f"| {backend}, {executor} | 64 |") == 5
    assert "| cuda | random drawing | 2 |" in report
    assert "`hypothesis` is not installed" in report
    assert not (tmp_path / "managed").exists()


def test_managed_memory_comes_last_and_tests_come_before_timings(gpu):
    args = gpu.make_parser().parse_args(["cuda-managed", "cuda", "cuda-pinned"])
    steps = gpu.steps_for(args)
    is_managed = ["cuda-managed" in " ".join(step.arguments) for step in steps]
    assert is_managed == sorted(is_managed)
    names = [step.name for step in steps]
    assert names.index("test cuda-pinned persistent") < names.index("time cuda")
    assert names.index("test cuda-managed persistent") < names.index("time cuda-managed")


def test_a_step_that_hangs_is_killed_and_the_next_one_runs(gpu, tmp_path, monkeypatch):
    hang = "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.getpid()); time.sleep(600)"
    steps = [gpu.Step("hang", ["-uc", hang], 1), gpu.Step("next", ["-c", "print('done')"], 199)]
    monkeypatch.setattr(gpu, "GRACE_SECONDS", 1.1)
    report = gpu.Report(tmp_path)
    gpu.run_all(steps, gpu.time.monotonic() + 600, report)
    text = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert "| hang | out of time |" in text
    assert "| next | ok |" in text
    assert not report.is_all_ok()
    assert not any(is_running(pid) for pid in (tmp_path / "hang.log").read_text().split())


def test_no_step_starts_after_the_deadline(gpu, tmp_path):
    report = gpu.Report(tmp_path)
    gpu.run_all([gpu.Step("late", ["-c", "pass"], 1)], gpu.time.monotonic(), report)
    assert "| late | out of time |" in report.text()
    assert not (tmp_path / "late.log").exists()
