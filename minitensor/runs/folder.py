"""One run's folder: the names of its files, and the lock that lets one process write them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal
from weakref import WeakSet

from minitensor.processes.ranks import Ranks
from minitensor.runs import segments
from minitensor.state import DRAFT_SUFFIX, PathLike

SETTINGS_FILE = "settings.toml"
METRICS_FILE = "metrics.csv"
POLICY_FILE = "policy.safetensors"
BEST_FILE = "best.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
_FILES = (SETTINGS_FILE, METRICS_FILE, POLICY_FILE, BEST_FILE, CHECKPOINT_FILE)
_LOCK_FILE = ".lock"

_open_locks: WeakSet[BinaryIO] = WeakSet()


def _close_locks() -> None:
    """In a fork, which would otherwise keep a folder locked after its parent was killed."""
    for lock in _open_locks:
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_locks)


def new_folder(name: str) -> Path:
    """Make the first free one of runs/name, runs/name-2…"""
    name = re.sub(r"[^\w.-]+", "_", name)
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", f"{name}-{number}" if number > 1 else name)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextlib.contextmanager
def shared_by(ranks: Ranks, out: PathLike | Literal[True], new_name: str) -> Iterator[Path]:
    """Give every rank the folder of rank 0. With `out=True` it is new, and is removed if it stays empty."""
    is_new = out is True and ranks.rank == 0
    if out is True:
        out = new_folder(new_name) if is_new else ""
    folder = Path(ranks.broadcast(os.fspath(out)))
    try:
        yield folder
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def remove_link(path: Path) -> None:
    """Call it before writing to `path`, since a downloaded folder may hold links to anywhere."""
    if path.is_symlink():
        path.unlink()


def _lock(descriptor: int) -> None:
    """Lock a file without waiting. The system releases it when the process ends, however it ends."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def claimed(out: PathLike) -> Iterator[Path]:
    """Make the folder if need be, and lock it. It must hold either no run or one that can be resumed."""
    folder = Path(out)
    if folder.is_file():
        raise NotADirectoryError(f"{out} is a file, and a run needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    found = [name for name in _FILES if (folder / name).exists()]
    if found and CHECKPOINT_FILE not in found:  # a run writes its checkpoint before any other file
        raise FileExistsError(
            f"{out} already holds a run's {found[0]}, with no {CHECKPOINT_FILE} to go on from: "
            "choose another folder, so that nothing is overwritten"
        )
    remove_link(folder / _LOCK_FILE)
    with open(folder / _LOCK_FILE, "ab") as lock:
        _open_locks.add(lock)
        try:
            _lock(lock.fileno())
        except (BlockingIOError, PermissionError):
            raise RuntimeError(
                f"another process is training in {out}: wait for it, or choose another folder"
            ) from None
        except OSError as error:  # many cluster file systems have no locks
            warnings.warn(
                f"cannot lock {out} ({error.strerror}): make sure that no other process trains in it",
                stacklevel=3,
            )
        for name in _FILES:  # what a killed process was in the middle of writing
            for draft in folder.glob(f".{name}.*{DRAFT_SUFFIX}"):
                shutil.rmtree(draft, ignore_errors=True)
        yield folder


def abandon(folder: Path) -> None:
    """Remove a run that never got going, so that the folder is free for other settings."""
    for name in (*_FILES, _LOCK_FILE):
        with contextlib.suppress(OSError):
            os.remove(folder / name)
    with contextlib.suppress(OSError):
        segments.remove_unused(folder, {})
    with contextlib.suppress(OSError):  # it holds the user's own files, or is the current folder
        folder.rmdir()
