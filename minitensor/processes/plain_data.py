"""What is kept of an `info`, and that to JSON and back with its types. Other objects inside become None."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array

LARGEST_VALUE = 1024  # elements; a camera image in `info` is not kept a million times
_CONTAINERS = {"tuple": tuple, "set": set, "dict": dict}
_PLAIN = (int, float, np.generic, np.ndarray, str, list, tuple, dict, set, type(None))


def kept(info: Mapping[str, Any]) -> dict[str, Any]:
    """Without large arrays, and arbitrary objects, which may be handles on the whole simulator."""
    return {
        key: value
        for key, value in info.items()
        if isinstance(value, _PLAIN) and getattr(value, "size", 0) <= LARGEST_VALUE
    }


def _tagged(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubU":
        dtype = "U" if value.dtype.kind == "U" else value.dtype.name
        return {"array" if isinstance(value, np.ndarray) else "scalar": [value.tolist(), dtype]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": [list(value._fields), [_tagged(item) for item in value]]}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    for tag, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return {tag: [_tagged(item) for item in (value.items() if isinstance(value, dict) else value)]}
    return value if isinstance(value, str | int | float) else None


@functools.cache
def _record(*fields: str) -> Any:
    return collections.namedtuple("Record", fields, rename=True)


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](content)
    if tag == "namedtuple":
        return _record(*content[0])(*content[1])
    values, dtype = content
    if dtype != "U" and np.dtype(dtype).kind not in "fiub":
        raise ValueError(f"an info cannot hold the dtype {dtype!r}")
    return np.array(values, dtype) if tag == "array" else np.array(values, dtype)[()]


def to_bytes(value: Any) -> Array:
    return np.frombuffer(json.dumps(_tagged(value)).encode(), np.uint8)


def from_bytes(content: Array) -> Any:
    return json.loads(content.tobytes(), object_hook=_untagged)
