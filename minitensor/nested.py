"""A nested checkpoint as the two things that a safetensors file holds: named arrays, and JSON.

In the JSON, None, a bool, an int, a float and a str stand for themselves. The rest are tagged lists:

    ["dict", key, value, ...]    ["list", item, ...]    ["tuple", item, ...]
    ["array", name]              ["tensor", name]       ["scalar", dtype, value]
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.tensor import Tensor

MAX_DEPTH = 64
MAX_TEXT_BYTES = 48_000_000  # safetensors allows a header of 100 MB, and escapes this text once more
RESERVED_NAME = "__metadata__"  # safetensors keeps it for itself

_BYTES_PER_VALUE = 24  # enough for a float, or a tag
_BYTES_PER_ARRAY = 100  # for its dtype, shape and offsets
_LONGEST_NAME = 200
_LARGEST_INT_BITS = 4096  # Python refuses to write a much longer one as text

Place = tuple[Any, ...]  # the keys and positions that lead to a value


def holds_numbers(dtype: np.dtype[Any]) -> bool:
    """Whether a safetensors file can hold this dtype."""
    return dtype.kind in "fiub" and dtype.itemsize <= 8


def split(checkpoint: Mapping[Any, Any]) -> tuple[dict[str, Array], Any]:
    """Its arrays, and the structure that `join` puts them back into."""
    splitter = _Splitter()
    structure = splitter.describe(checkpoint, ())
    return splitter.arrays, structure


def join(arrays: dict[str, Array], structure: Any) -> Any:
    """Undoes `split`. It takes each array out of `arrays`, so that a file cannot claim one many times."""
    match structure:
        case None | bool() | int() | float() | str():
            return structure
        case ["dict", *items]:
            parts = [join(arrays, item) for item in items]
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case ["list", *items]:
            return [join(arrays, item) for item in items]
        case ["tuple", *items]:
            return tuple(join(arrays, item) for item in items)
        case ["array", name]:
            return arrays.pop(name)
        case ["tensor", name]:
            array = arrays.pop(name)
            return Tensor(array, array.dtype)
        case ["scalar", str(dtype), int() | float() as value] if holds_numbers(np.dtype(dtype)):
            return np.dtype(dtype).type(value)
    raise ValueError(f"unknown entry {reprlib.repr(structure)}")


def _cannot_save(place: Place) -> str:
    first, *inner = map(reprlib.repr, place[:8] or ["the checkpoint"])
    return f"cannot save {first}" + "".join(f"[{key}]" for key in inner)


class _Splitter:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._text_bytes = 0

    def describe(self, value: Any, place: Place) -> Any:
        """The JSON for `value`. Its arrays go into `arrays`."""
        if len(place) > MAX_DEPTH:
            raise ValueError(f"{_cannot_save(place)}: it is nested over {MAX_DEPTH} deep, or holds itself")
        self._count(_BYTES_PER_VALUE, place)
        kind = type(value)
        if value is None or kind in (bool, float):
            return value
        if kind is str or (kind is int and value.bit_length() <= _LARGEST_INT_BITS):
            self._count(len(json.dumps(value)), place)
            return value
        if kind in (list, tuple):
            return [kind.__name__, *(self.describe(item, (*place, at)) for at, item in enumerate(value))]
        if isinstance(value, Mapping):
            parts = (self.describe(part, (*place, key)) for key in value for part in (key, value[key]))
            return ["dict", *parts]
        if isinstance(value, np.generic) and holds_numbers(value.dtype):
            self._count(_BYTES_PER_VALUE, place)
            return ["scalar", value.dtype.name, value.item()]
        if hasattr(value, "__array__") and holds_numbers((array := np.asarray(value)).dtype):
            return ["tensor" if isinstance(value, Tensor) else "array", self._add(array, place)]

        what = f"an array of {value.dtype}" if kind is np.ndarray else f"of type {kind.__name__}"
        advice = ". Save its state_dict()" if hasattr(value, "state_dict") else ""
        raise TypeError(
            f"{_cannot_save(place)}: it is {what}, and a checkpoint holds only tensors, arrays of numbers, "
            f"numbers, strings, None, and dicts, lists and tuples of them{advice}"
        )

    def _add(self, array: Array, place: Place) -> str:
        """Name the array by its place, as in "model.0.weight", for other programs that read the file."""
        name = ".".join(str(key)[:_LONGEST_NAME] for key in place)[:_LONGEST_NAME]
        name = name.encode(errors="replace").decode()
        while name in self.arrays or name == RESERVED_NAME:
            name += f"#{len(self.arrays)}"
        self._count(_BYTES_PER_ARRAY + 3 * len(json.dumps(name)), place)
        self.arrays[name] = array
        return name

    def _count(self, text_bytes: int, place: Place) -> None:
        self._text_bytes += text_bytes
        if self._text_bytes > MAX_TEXT_BYTES:
            raise ValueError(
                f"{_cannot_save(place[:1])}: the checkpoint's numbers, strings and keys take more than "
                f"{MAX_TEXT_BYTES // 10**6} MB as text. Put long lists in arrays"
            )
