"""State dicts: filling tensors from one, and keeping one in a safetensors file."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from minitensor import nested
from minitensor.backends.dtypes import Array
from minitensor.tensor import Tensor

StateDict = dict[str, Array]
PathLike = str | os.PathLike[str]
Entry = TypeVar("Entry")

FORMAT_VERSION = 2  # runs/migrations.py says what each version changed
DRAFT_SUFFIX = ".tmp"
_METADATA_KEY = "minitensor"
_MOST_LISTED_NUMBERS = 10**8  # in the lists that make one array


def snapshot(tensors: Mapping[str, Tensor]) -> StateDict:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def restore(tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Copy `state` into `tensors`, in place. If any entry does not fit, nothing changes."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"a state dict maps names to arrays, got {type(state).__name__}; read files with load()"
        )
    missing = [name for name in tensors if name not in state]
    unexpected = [name for name in state if name not in tensors]
    if missing or unexpected:
        raise ValueError(f"the state dict does not fit: missing keys {missing}, unexpected keys {unexpected}")
    arrays = {name: np.asarray(state[name]) for name in tensors}
    for name, array in arrays.items():
        tensor = tensors[name]
        if array.shape != tensor.shape:
            raise ValueError(f"{name!r} has shape {array.shape} in the state dict, but needs {tensor.shape}")
        if not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
            raise TypeError(f"{name!r} has dtype {array.dtype} in the state dict, but needs {tensor.dtype}")
    for name, array in arrays.items():
        tensors[name][...] = array


def prefixed(prefix: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {f"{prefix}.{name}": entry for name, entry in entries.items()}


def under(prefix: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Undoes `prefixed`, and leaves out the other entries."""
    start = f"{prefix}."
    return {name.removeprefix(start): entry for name, entry in entries.items() if name.startswith(start)}


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Add `path` to an OSError. One from a write, such as a full disk, does not name its file."""
    try:
        yield
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def write_atomically(path: PathLike, write: Callable[[Path], object]) -> None:
    """`write` fills a draft. A reader sees the old file or the new one, whole, whatever interrupts it.

    A link at `path` is replaced and not followed, since a downloaded folder may hold links to anywhere.
    """
    target = Path(path).absolute()
    with naming(path):
        # The draft gets a folder, since a library may leave temporary files of its own beside it.
        drafts = Path(tempfile.mkdtemp(DRAFT_SUFFIX, f".{target.name}.", target.parent))
        try:
            draft = drafts / target.name
            draft.touch()
            usual_mode = draft.stat().st_mode
            write(draft)
            _set_mode(draft, usual_mode, target.parent)
            with open(draft, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)


def _set_mode(draft: Path, mode: int, folder: Path) -> None:
    """A library may have made the draft private. Some cluster file systems refuse chmod."""
    try:
        draft.chmod(mode)
    except OSError as error:
        warnings.warn(
            f"cannot set the permissions of files in {folder} ({error.strerror}), so other users may be "
            "unable to read them",
            stacklevel=1,
        )


def _checksum(arrays: Mapping[str, Array], header: Mapping[str, Any]) -> int:
    total = zlib.crc32(json.dumps(header).encode())
    for array in arrays.values():
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total


def check_format(path: PathLike, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this minitensor reads versions 1 to {FORMAT_VERSION}. "
            "Upgrade minitensor to open it"
        )


def write_file(path: PathLike, state: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    """Save arrays with a JSON header, which gains the format version, the arrays' order and a checksum."""
    from safetensors import SafetensorError
    from safetensors import numpy as safetensors

    # safetensors ignores strides, so each array must be row-major.
    arrays = {name: np.asarray(value, order="C") for name, value in state.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or array.dtype.kind not in "fiub":
            raise TypeError(f"cannot save {name!r}: a state dict maps strings to arrays of numbers")
        arrays[name] = array.astype(array.dtype.newbyteorder("<"), copy=False)
    header = {"format": FORMAT_VERSION, "order": list(arrays), **header}
    metadata = json.dumps(header | {"crc32": _checksum(arrays, header)})

    def write(draft: Path) -> None:
        try:
            safetensors.save_file(arrays, draft, {_METADATA_KEY: metadata})
        except SafetensorError as error:  # it holds the system's error only as text
            found = re.search(r"(?:os error|code:) (\d+)", str(error))
            if not found:
                raise
            errno = int(found[1])
            raise OSError(errno, os.strerror(errno)) from None

    write_atomically(path, write)


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # for the system's own message on a missing or unreadable file
    try:
        with safe_open(os.fspath(path), "np") as file:
            yield file
    except (SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a safetensors file that NumPy can read: {error}"
        ) from None


def _header_of(file: Any) -> dict[str, Any]:
    metadata = file.metadata() or {}
    return dict(json.loads(metadata.get(_METADATA_KEY, "{}")))


def read_header(path: PathLike) -> dict[str, Any]:
    """The header alone. It is quick, since it neither reads the arrays nor verifies the checksum."""
    with _opened(path) as file:
        header = _header_of(file)
    check_format(path, header.get("format", FORMAT_VERSION))
    return header


def read_file(path: PathLike) -> tuple[StateDict, dict[str, Any]]:
    """The arrays and the header, verified against the checksum if there is one."""
    with _opened(path) as file:
        header = _header_of(file)
        names = dict.fromkeys([*header.get("order", ()), *file.keys()])
        state = {name: file.get_tensor(name) for name in names}
    check_format(path, header.get("format", FORMAT_VERSION))  # other programs' files have no version
    if "crc32" in header and header.pop("crc32") != _checksum(state, header):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents")
    return state, header


def _as_array(value: Any) -> Array | None:
    """`value` as an array of numbers, or None if it is not one."""
    # NumPy would never finish reading a list that holds itself, so look at the shape first.
    first = value
    shape: list[int] = []
    while isinstance(first, list | tuple) and first:
        shape.append(len(first))
        if len(shape) > nested.MAX_DEPTH or math.prod(shape) > _MOST_LISTED_NUMBERS:
            return None
        first = first[0]
    if isinstance(first, Mapping | str) or hasattr(first, "state_dict"):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # rows of different lengths
        return None
    return array if nested.holds_numbers(array.dtype) else None


def _as_flat(state: Mapping[Any, Any]) -> StateDict | None:
    """The state as named arrays, or None if it holds anything else."""
    arrays = {}
    for name, value in state.items():
        if not isinstance(name, str) or name == nested.RESERVED_NAME or (array := _as_array(value)) is None:
            return None
        arrays[name] = array
    return arrays


def save(state: Mapping[Any, Any], path: PathLike) -> None:
    """Write a state dict, or a checkpoint that nests several, as a safetensors file. Nothing is pickled.

    A checkpoint may hold tensors, arrays, numbers, strings and None, in dicts, lists and tuples.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"save(state, path) takes a state dict first, got {type(state).__name__}")
    if (arrays := _as_flat(state)) is not None:
        write_file(path, arrays, {})
    else:
        arrays, structure = nested.split(state)
        write_file(path, arrays, {"structure": structure})


def load(path: PathLike) -> dict[Any, Any]:
    """Read what `save` wrote, in the same order, or any other safetensors file.

    A dict of nothing but named arrays, numbers and lists of numbers comes back as NumPy arrays. Any other
    checkpoint keeps its structure and its types.
    """
    arrays, header = read_file(path)
    if "structure" not in header:
        return arrays
    try:
        return dict(nested.join(arrays, header["structure"]))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its structure cannot be read ({error})") from None
