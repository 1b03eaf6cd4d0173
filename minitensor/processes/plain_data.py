"""Plain values, such as those of an `info`, to JSON and back with their types.

A value that JSON lacks is written as {tag: content}, and an arbitrary object as null. Checkpoints hold these
bytes, so the format cannot change.
"""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array

LARGEST_VALUE = 1024  # elements; a camera image in `info` is not kept a million times
_PLAIN = (int, float, np.generic, np.ndarray, str, list, tuple, dict, set, type(None))


def kept(info: Mapping[str, Any]) -> dict[str, Any]:
    """The `info` without large arrays, and without arbitrary objects, which may hold the whole simulator."""
    return {
        key: value
        for key, value in info.items()
        if isinstance(value, _PLAIN) and getattr(value, "size", 0) <= LARGEST_VALUE
    }


def _tagged(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubU":
        dtype = "U" if value.dtype.kind == "U" else value.dtype.name
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.tolist(), dtype]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": [list(value._fields), [_tagged(item) for item in value]]}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    if isinstance(value, set):
        return {"set": [_tagged(item) for item in value]}
    if isinstance(value, dict):  # as pairs, since JSON's keys can only be text
        return {"dict": [_tagged(pair) for pair in value.items()]}
    return value if isinstance(value, str | int | float) else None


@functools.cache
def _namedtuple_class(*fields: str) -> Any:
    return collections.namedtuple("Record", fields, rename=True)


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag == "tuple":
        return tuple(content)
    if tag == "set":
        return set(content)
    if tag == "dict":
        return dict(content)
    if tag == "namedtuple":
        fields, items = content
        return _namedtuple_class(*fields)(*items)
    values, dtype = content
    if dtype != "U" and np.dtype(dtype).kind not in "fiub":
        raise ValueError(f"an info cannot hold the dtype {dtype!r}")
    array = np.array(values, dtype)
    return array if tag == "array" else array[()]


def to_bytes(value: Any) -> Array:
    return np.frombuffer(json.dumps(_tagged(value)).encode(), np.uint8)


def from_bytes(content: Array) -> Any:
    return json.loads(content.tobytes(), object_hook=_untagged)


def is_plain(value: Any) -> bool:
    """Whether `to_bytes` keeps all of it."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if isinstance(value, list | tuple | set):
        return all(map(is_plain, value))
    return value is None or _tagged(value) is not None
