"""How many cores and how much memory this process may really use, inside a container too."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOST_THREADS = 64
place_on_machine: int | None = None  # among a job's ranks, which take the machine's GPUs in turn
_GROUPS, _CGROUP_ROOT, _MEMINFO = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"), Path("/proc/meminfo")


def _limits(controller: str, v1_files: tuple[str, ...], v2_file: str) -> Iterator[list[int]]:
    """The numbers in those files, for this process's control group and for each one above it."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # In a container the path may be the host's, with the container's own group at the root.
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUP_ROOT.joinpath(controllers, *group.parts[1:])
            with suppress(OSError, ValueError):  # no such group, or "max"
                texts = [(folder / name).read_text() for name in (v1_files if controllers else [v2_file])]
                yield [int(word) for word in " ".join(texts).split()]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max")
    return max(min([cores, *(quota // period for quota, period in quotas if quota > 0)]), 1)


def available_memory() -> float:
    """In bytes, counting the page cache as free. Where the system does not say, all that there is."""
    free = math.inf
    with suppress(AttributeError, OSError, ValueError, IndexError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        free = 1024 * int(_MEMINFO.read_text().partition("MemAvailable:")[2].split()[0])
    return min([free, *(limit for (limit,) in _limits("memory", ("memory.limit_in_bytes",), "memory.max"))])
