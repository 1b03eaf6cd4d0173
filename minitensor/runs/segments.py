"""Segments: the parts of a checkpoint that never change, each written once, to a file of its own.

A segment is an array of bytes, and is known by a digest of them. Its key in a state dict ends with that
digest. In the checkpoint's file the key has an empty array, and the bytes are in segments/DIGEST.safetensors.

New segments are written before the checkpoint that names them, and old ones are deleted after it. So the
checkpoint on disk has all of its segments, whenever the process is killed.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import shutil
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array

FOLDER = "segments"
_KEY = re.compile(r"(?:.*\.)?segment\.\d+\.([0-9a-f]{32})")
_FILE = re.compile(r"([0-9a-f]{32})\.safetensors")
_DRAFT = re.compile(rf"\.{_FILE.pattern}\..*{re.escape(state.DRAFT_SUFFIX)}")
_ELSEWHERE = np.empty(0, np.uint8)

_saved: ContextVar[frozenset[str]] = ContextVar("saved", default=frozenset())


def digest_of(segment: Array) -> str:
    return hashlib.sha256(segment.data).hexdigest()[:32]


def entry(number: int, digest: str, segment: Array) -> state.StateDict:
    """A segment, as a state dict holds it. `number` is for its owner to put them in order."""
    return {f"segment.{number}.{digest}": _ELSEWHERE if digest in _saved.get() else segment}


def entries_in(arrays: state.StateDict) -> list[tuple[int, str, Array]]:
    """Undoes `entry`, in the order of their numbers."""
    found = []
    for name, segment in state.under("segment", arrays).items():
        number, digest = name.split(".")
        found.append((int(number), digest, segment))
    return sorted(found, key=lambda parts: parts[0])


@contextlib.contextmanager
def leaving_out(digests: list[str]) -> Iterator[None]:
    """In the block, `entry` leaves these segments empty. So ranks send one another only the new ones."""
    token = _saved.set(frozenset(digests))
    try:
        yield
    finally:
        _saved.reset(token)


def _digests(arrays: state.StateDict) -> dict[str, str]:
    """The digest in each key that names a segment."""
    return {name: found[1] for name in arrays if (found := _KEY.fullmatch(name))}


def _path(run: Path, digest: str) -> Path:
    if (run / FOLDER).is_symlink():
        raise ValueError(
            f"{run / FOLDER} is a link, and a run writes and deletes files only in its own folder: "
            "put the folder itself there"
        )
    return run / FOLDER / f"{digest}.safetensors"


def _listing(run: Path) -> list[Path]:
    folder = run / FOLDER
    return list(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else []


def saved_in(run: Path) -> list[str]:
    """The digests of the segments in a run's folder."""
    return [found[1] for path in _listing(run) if (found := _FILE.fullmatch(path.name))]


def write(run: Path, arrays: state.StateDict) -> state.StateDict:
    """Write the segments that were not left out. Returns the arrays for the checkpoint's own file."""
    digests = _digests(arrays)
    for name, digest in digests.items():
        if arrays[name].size:
            path = _path(run, digest)
            path.parent.mkdir(exist_ok=True)
            state.write_file(path, {"bytes": arrays[name]}, {"segment": digest})
    return arrays | dict.fromkeys(digests, _ELSEWHERE)


def read(run: Path, arrays: state.StateDict) -> state.StateDict:
    """Undoes `write`. The segments are read-only, so a buffer can keep them without a copy."""
    digests = _digests(arrays)
    found = {digest: _read_one(run, digest) for digest in dict.fromkeys(digests.values())}
    return arrays | {name: found[digest] for name, digest in digests.items()}


def _read_one(run: Path, digest: str) -> Array:
    path = _path(run, digest)
    if not path.is_file():
        raise ValueError(
            f"{path} is missing. It holds part of the checkpoint's replay buffer, so the run cannot go on "
            f"without it: copy a run together with its {FOLDER} folder"
        )
    arrays, header = state.read_file(path)
    if header.get("segment") != digest or "bytes" not in arrays:
        raise ValueError(f"{path} is damaged: it is not the segment that its name says")
    arrays["bytes"].flags.writeable = False
    return arrays["bytes"]


def remove_unused(run: Path, arrays: state.StateDict) -> None:
    """Delete the segments that these arrays do not name, and any that a killed process left half written."""
    used = set(_digests(arrays).values())
    for path in _listing(run):
        if _DRAFT.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
        elif (found := _FILE.fullmatch(path.name)) and found[1] not in used:
            path.unlink()
    with contextlib.suppress(OSError):  # it is in use, or there is none
        (run / FOLDER).rmdir()
