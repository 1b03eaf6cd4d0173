"""Values and spaces as MessagePack. Reading builds only numbers, text, containers and arrays of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
from gymnasium import spaces

_ARRAY, _SCALAR, _TUPLE, _SET, _OBJECTS = range(1, 6)  # extension types
_FIRST_BYTES = 512  # of a packer's buffer, which grows; the usual 256 KB comes fresh from the system
_KINDS = "fiubU"
_PLAIN: tuple[Any, ...] = int, float, str, list


def _extension(value: Any) -> Any:
    """For whatever is not exactly one of MessagePack's own types. An arbitrary object becomes nil."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in _KINDS:
            content = msgpack.packb([value.dtype.str, value.shape, value.tobytes()], buf_size=_FIRST_BYTES)
            return msgpack.ExtType(_ARRAY if isinstance(value, np.ndarray) else _SCALAR, content)
        if value.dtype == object:
            return msgpack.ExtType(_OBJECTS, packed([list(value.shape), list(value.flat)]))
    if isinstance(value, tuple | set):
        return msgpack.ExtType(_TUPLE if isinstance(value, tuple) else _SET, packed(list(value)))
    if isinstance(value, Mapping):
        return dict(value)
    if type(value) is int:
        raise OverflowError(f"{value} does not fit 64 bits")
    return next((kind(value) for kind in _PLAIN if isinstance(value, kind)), None)


def packed(value: Any) -> bytes:
    content: bytes = msgpack.packb(value, default=_extension, strict_types=True, buf_size=_FIRST_BYTES)
    return content


@functools.lru_cache(maxsize=64)
def _dtype(name: str) -> np.dtype[Any]:
    if (dtype := np.dtype(name)).kind not in _KINDS or not dtype.itemsize:
        raise ValueError(f"an array cannot have the dtype {name!r}")
    return dtype


def _extended(depth: int, code: int, content: bytes) -> Any:
    if code in (_ARRAY, _SCALAR):
        dtype, shape, elements = msgpack.unpackb(content)
        array = np.frombuffer(elements, _dtype(dtype)).reshape(shape)
        return array.copy() if code == _ARRAY else array[()]
    if code not in (_TUPLE, _SET, _OBJECTS) or depth > 8:  # each level takes a large frame of the C stack
        raise ValueError(f"an extension of type {code}, inside {depth} others")
    items = _unpacked(content, depth + 1)
    if code == _OBJECTS:
        return np.fromiter(items[1], object).reshape(items[0])
    return tuple(items) if code == _TUPLE else set(items)


def _unpacked(content: bytes, depth: int) -> Any:
    return msgpack.unpackb(content, ext_hook=functools.partial(_extended, depth), strict_map_key=False)


def unpacked(content: bytes) -> Any:
    try:
        return _unpacked(content, 0)
    except (ValueError, TypeError, LookupError, SyntaxError, msgpack.UnpackException) as error:
        raise ValueError(f"a message is not in minitensor's format: {error!r}") from None


def described(space: Any) -> list[Any]:
    if isinstance(space, spaces.Box):
        return ["Box", space.low, space.high]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", space.n, space.start]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec, space.start]
    if isinstance(space, spaces.MultiBinary):
        return ["MultiBinary", space.n]
    if isinstance(space, spaces.Dict):
        return ["Dict", *([key, described(part)] for key, part in space.items())]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", *map(described, space)]
    raise TypeError(
        f"the space {space!r} cannot be served. Use a Gymnasium Box, Discrete, MultiDiscrete or MultiBinary, "
        "or a Dict or Tuple of them"
    )


def space_described(description: list[Any]) -> spaces.Space[Any]:
    kind, *parts = description
    if kind == "Box":
        return spaces.Box(parts[0], parts[1], parts[0].shape, parts[0].dtype)
    if kind == "Discrete":
        options: dict[str, Any] = {} if parts[0].dtype == np.int64 else {"dtype": parts[0].dtype}
        return spaces.Discrete(parts[0], start=parts[1], **options)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(parts[0], parts[0].dtype, start=parts[1])
    if kind == "Dict":  # from pairs, which keep their order
        return spaces.Dict([(key, space_described(part)) for key, part in parts])
    return (
        spaces.MultiBinary(parts[0]) if kind == "MultiBinary" else spaces.Tuple(map(space_described, parts))
    )
