"""The disk cache of compiled kernels. If it is damaged or cannot be written, they are compiled again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba


def default_folder(package: Path | None = None) -> Path | None:
    """A folder named after the kernels' sources, or None if none can be written.

    The sources are in `package`, or else beside this file.
    Numba notices a change to a cached function's own file, but not to a helper in another.
    """
    here = Path(__file__).parent
    digest = hashlib.sha256(numba.__version__.encode())
    shared = ("dtypes", "encoding", "limits", "ops", "portable", "cuda/row_kernels")
    for source in sorted([*(package or here).glob("*.py"), *(here.parent / f"{name}.py" for name in shared)]):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (numba.config.CACHE_DIR or user_cache, here / "__pycache__"):
        folder = Path(root, "minitensor", digest.hexdigest()[:16])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    return None


class KernelCache:
    """Numba's cache in `folder`, with checksums.

    Numba runs whatever machine code it finds, so a damaged file could crash or give wrong results.
    Each checksum is the name of an empty file, which lets many processes record theirs without a lock.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        if folder is not None:
            with self._disabling_on_failure():
                _delete_damaged_files(folder)

    def compile(self, function: Callable[..., Any], signature: Any, **options: Any) -> Any:
        """The C-callable form of `function`, loaded from the cache if it is there."""
        if self._folder is not None:
            with self._disabling_on_failure(), _numba_caching_in(self._folder):
                native = numba.cfunc(signature, cache=True, **options)(function)
                if not native.cache_hits:
                    _record_checksums(self._folder)
                return native
        return numba.cfunc(signature, **options)(function)

    @contextlib.contextmanager
    def _disabling_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # the second is Numba's, when it cannot make its subfolder
            warnings.warn(
                f"cannot keep the compiled kernels in {self._folder} ({error}), so each run compiles them. "
                "Free some space there, or set NUMBA_CACHE_DIR to another folder",
                stacklevel=1,
            )
            self._folder = None


def _checksums(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each of Numba's index and code files, with the path that records its present checksum."""
    for file in folder.glob("*/*.nb[ic]"):
        try:
            content = file.read_bytes()
        except FileNotFoundError:  # another process has just deleted it
            continue
        checksum = hashlib.sha256(content).hexdigest()[:16]
        yield file, file.with_name(f"{file.name}.{checksum}")


def _record_checksums(folder: Path) -> None:
    for _, record in _checksums(folder):
        record.touch()


def _delete_damaged_files(folder: Path) -> None:
    for file, record in _checksums(folder):
        if not record.exists():
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def _numba_caching_in(folder: Path) -> Iterator[None]:
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = users_folder
