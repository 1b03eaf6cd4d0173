"""Timing that stays fair on a noisy machine: the contenders take turns, and each reports its median."""

from __future__ import annotations

import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

Work = Callable[[int], object]  # does the job that many times; one that does more returns how many
Name = TypeVar("Name")


def repeated(job: Callable[[], object]) -> Work:
    def work(count: int) -> None:
        for _ in range(count):
            job()

    return work


def _seconds(work: Work, count: int, pause: float = 0) -> float:
    time.sleep(pause)  # until the last contender's idle threads have stopped spinning
    began = time.perf_counter()
    done = work(count)
    return (time.perf_counter() - began) / (done if isinstance(done, int) else count)


def warmed_up(work: Work, seconds: float) -> Work:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        work(10)
    return work


def race(
    contenders: Mapping[Name, Work],
    rounds: int = 15,
    seconds_a_turn: float = 0.2,
    pause: float = 0.05,
) -> dict[Name, float]:
    """Median seconds for one job. The first calls are not counted."""
    counts = {}
    for name, work in contenders.items():
        work(3)
        counts[name] = 3
        for _ in range(3):
            counts[name] = max(round(seconds_a_turn / _seconds(work, counts[name])), 1)
    turns = [
        {name: _seconds(work, counts[name], pause) for name, work in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def machine(*packages: str) -> str:
    cpu, cpuinfo = platform.machine(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        text = cpuinfo.read_text()
        names = [
            line.partition(":")[2].strip() for line in text.splitlines() if line.startswith("model name")
        ]
        vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if f" {flag}" in text), "no SIMD flag")
        cpu = f"{names[0] if names else cpu} ({vectors})"
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{cpu}; Python {platform.python_version()}, {versions}"


def timed(*arguments: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True)
    return time.perf_counter() - began, done.stdout
