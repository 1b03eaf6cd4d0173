"""How many cores and how much memory this process may really use, inside a container too."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOST_THREADS = 64
place_on_machine: int | None = None  # this process's rank among those on its machine, which picks its GPU

_GROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")
_STATM = Path("/proc/self/statm")


def _limits(controller: str, v1_files: tuple[str, ...], v2_file: str) -> Iterator[list[int]]:
    """The numbers in those files, for this process's control group and for each one above it.

    Slurm and systemd set their limits on an inner group. loky and joblib read only the outermost one.
    """
    if not _GROUPS.exists():
        return
    for line in _GROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        names = v1_files if controllers else [v2_file]
        # In a container the path may be the host's, with the container's own group at the root.
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUP_ROOT.joinpath(controllers, *group.parts[1:])
            with suppress(OSError, ValueError):  # no such group, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                yield [int(word) for word in text.split()]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota, period in _limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max"):
        if quota > 0:
            cores = min(cores, quota // period)
    return max(cores, 1)


def available_memory() -> float:
    """Free bytes, counting the page cache as free. Where the system does not report that, the total."""
    free = math.inf
    with suppress(AttributeError, OSError, ValueError, IndexError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        kibibytes = _MEMINFO.read_text().partition("MemAvailable:")[2].split()[0]
        free = 1024 * int(kibibytes)
    for (limit,) in _limits("memory", ("memory.limit_in_bytes",), "memory.max"):
        free = min(free, limit)
    return free


def available_address_space() -> float:
    """The bytes that this process may still map under RLIMIT_AS, which `ulimit -v` sets."""
    if not _STATM.exists():
        return math.inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    mapped_pages = int(_STATM.read_text().split()[0])
    return max(limit - mapped_pages * resource.getpagesize(), 0)
