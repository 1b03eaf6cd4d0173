"""The GPU check: the test suite on real hardware, then memory × executor × block size beside the peers.

    python benchmarks/gpu.py [cuda] [cuda-pinned] [cuda-managed] [--minutes 8] [--out DIR]

With no arguments it checks `cuda` and `cuda-pinned`. Each step has a process and a time limit of its own,
so one that fails, crashes or hangs costs only its own results. This process never touches the GPU.

It needs CuPy, Numba and pytest, and no network. Hypothesis adds the tests of each op, PyTorch the peers,
Matplotlib the plot, numba-cuda the Atari emulator, and Gymnasium-Robotics whole FetchReach runs.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]  # so that it runs from a clone with nothing installed

from gpu_report import Outcome, Report  # noqa: E402

from minitensor.backends.cuda.source import THREAD_COUNTS  # noqa: E402

MANAGED = "cuda-managed"
DEFAULT_BACKENDS = ("cuda", "cuda-pinned")
CONSOLES = (64, 256, 1024, 4096, 16_384)
GRACE_SECONDS = 4  # for a step to stop after an interrupt, before it is killed
REPORT_SECONDS = 15  # kept back, for starting up and for the plot


class Step(NamedTuple):
    name: str
    arguments: list[str]  # for Python
    weight: float  # its share of the time


def test_steps(backend: str, args: argparse.Namespace) -> list[Step]:
    """One test runs at a time. Those of the persistent kernel, which can hang, get their own process."""
    if args.skip_tests:
        return []
    pytest = ["-m", "pytest", "tests", f"--gpu={backend}", "-v", "--tb=short", "-rfEs", "--color=no"]
    pytest += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    weight = 20 if backend == args.backends[0] else 9  # the first one also compiles the kernels
    return [
        Step(f"test {backend}", [*pytest, "-m", "not persistent"], weight),
        Step(f"test {backend} persistent", [*pytest, "-m", "persistent"], 3),
    ]


def measurement(args: argparse.Namespace, *what: str) -> list[str]:
    """The arguments that run gpu_measure.py."""
    arguments = [str(ROOT / "benchmarks" / "gpu_measure.py"), *what, "--out", str(args.out)]
    arguments += ["--hidden", str(args.hidden), "--seconds", str(args.seconds)]
    arguments += ["--threads", *map(str, args.threads)]
    if args.steps is not None:
        arguments += ["--steps", str(args.steps)]
    return arguments


def timing_steps(backend: str, args: argparse.Namespace) -> list[Step]:
    launches = measurement(args, "jobs", backend, "--executors", "graph", "eager")
    persistent = measurement(args, "jobs", backend, "--executors", "persistent")
    return [Step(f"time {backend}", launches, 3), Step(f"time {backend} persistent", persistent, 2)]


def steps_for(args: argparse.Namespace) -> list[Step]:
    """Managed memory comes last: a fault in it can stall the whole GPU, and its pages slow other work."""
    unmanaged = [backend for backend in args.backends if backend != MANAGED]
    has_fetch = find_spec("gymnasium_robotics") is not None
    steps = []
    for backend in unmanaged:
        steps += test_steps(backend, args)
    for backend in unmanaged:
        steps += timing_steps(backend, args)
    if find_spec("torch"):
        steps.append(Step("time PyTorch", measurement(args, "peers"), 3))
    steps.append(Step("time cpu", measurement(args, "jobs", "cpu"), 3))
    if "cuda" in args.backends and find_spec("numba_cuda"):
        for backend, counts in (("cuda", args.consoles), ("cpu", args.consoles[:1])):
            arguments = measurement(args, "atari", backend, "--consoles", *map(str, counts))
            steps.append(Step(f"time Atari on {backend}", arguments, 8 if backend == "cuda" else 2))
    if has_fetch:
        steps.append(Step("train FetchReach", measurement(args, "fetch", *unmanaged, "cpu"), 4))
    if MANAGED in args.backends:
        steps += test_steps(MANAGED, args)
        steps += timing_steps(MANAGED, args)
        if has_fetch:
            steps.append(Step(f"train FetchReach {MANAGED}", measurement(args, "fetch", MANAGED), 2))
    return steps


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt lets pytest sum up and a persistent kernel leave. A kill ends the kernel regardless."""
    process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS - 1)
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be waited for
        process.wait(1)


def run(step: Step, seconds: float, folder: Path) -> Outcome:
    """Run a step for at most `seconds`, counting the time that it takes to stop it."""
    if seconds <= GRACE_SECONDS:
        return Outcome(step.name, "out of time", 0, "")
    log = folder / f"{step.name.replace(' ', '-')}.log"
    # The step alone chooses its backend and its executor. Under CI, a missing package would fail a test.
    overrides = {"MINITENSOR_BACKEND": "", "MINITENSOR_EXECUTOR": "", "CI": "", "PYTHONUNBUFFERED": "1"}
    search_path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, **overrides, "PYTHONPATH": os.pathsep.join(search_path)}

    began = time.monotonic()
    with log.open("wb") as output:
        command = [sys.executable, *step.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    try:
        result = "ok" if process.wait(seconds - GRACE_SECONDS) == 0 else "failed"
    except subprocess.TimeoutExpired:
        result = "out of time"
    finally:
        stop(process)
    return Outcome(step.name, result, time.monotonic() - began, log.read_text("utf-8", "replace"))


def run_all(steps: list[Step], deadline: float, report: Report) -> None:
    """Each step may use its share of the time that is left, so what one saves goes to those after it."""
    for position, step in enumerate(steps):
        share = step.weight / sum(later.weight for later in steps[position:])
        seconds = share * (deadline - time.monotonic())
        print(f"{step.name}, for up to {seconds:.0f} s: ", end="", flush=True)
        outcome = run(step, seconds, report.folder)
        print(outcome.result, flush=True)
        report.add(outcome)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", help=f"default: cuda and cuda-pinned; {MANAGED} is the third")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for gpu.md, gpu.png and the logs")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole check")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--hidden", type=int, default=256, help="layer width; the other sizes follow it")
    parser.add_argument("--threads", type=int, nargs="+", default=THREAD_COUNTS, choices=THREAD_COUNTS)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each row")
    parser.add_argument("--consoles", type=int, nargs="+", default=CONSOLES, help="of the Atari emulator")
    parser.add_argument("--steps", type=int, help="of each FetchReach run; default: the preset's")
    return parser


def main() -> int:
    began = time.monotonic()
    parser = make_parser()
    args = parser.parse_args()
    args.out = args.out.resolve()
    args.backends = list(dict.fromkeys(args.backends or DEFAULT_BACKENDS))
    for backend in args.backends:
        if backend not in (*DEFAULT_BACKENDS, MANAGED):
            parser.error(f"{backend!r} is not a CUDA backend: choose from cuda, cuda-pinned and {MANAGED}")
    if not 0.5 <= args.minutes <= 1440:
        parser.error(f"--minutes must be from 0.5 to 1440, got {args.minutes:g}")
    deadline = began + 60 * args.minutes - REPORT_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running step is stopped too

    report = Report(args.out)
    # This compiles the kernels once, so it may take a while.
    start = Step("start the GPU", measurement(args, "describe"), 0)
    started = run(start, (deadline - began) / 3, args.out)
    report.add(started)
    if started.result != "ok":
        parser.error(f"could not {start.name} ({started.result}):\n{started.output.strip()}")

    try:
        run_all(steps_for(args), deadline, report)
    finally:
        print(f"\n{report.text()}\nThe report and each step's log are in {args.out}.")
    if find_spec("matplotlib"):
        report.plot()
    else:
        print("There is no plot, since Matplotlib is not installed.")
    return 0 if report.is_all_ok() else 1


if __name__ == "__main__":
    sys.exit(main())
