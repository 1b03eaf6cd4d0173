"""Values and spaces as MessagePack. Reading builds only numbers, text, containers and arrays of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
from gymnasium import spaces

GOAL_FUNCTIONS = ("compute_reward", "compute_terminated")

# MessagePack extension types.
_ARRAY = 1
_SCALAR = 2
_TUPLE = 3
_SET = 4
_OBJECT_ARRAY = 5

_DTYPE_KINDS = "fiubU"  # floats, signed and unsigned integers, booleans and text
_DEEPEST_EXTENSION = 8  # each level takes a large frame of the C stack
_BUFFER_BYTES = 512  # a packer's buffer grows as needed, and the default of 256 KB is slow to allocate


def packed(value: Any) -> bytes:
    content: bytes = msgpack.packb(value, default=_encode, strict_types=True, buf_size=_BUFFER_BYTES)
    return content


def _encode(value: Any) -> Any:
    """For whatever is not exactly one of MessagePack's own types. An arbitrary object becomes nil."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in _DTYPE_KINDS:
            code = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
            content = msgpack.packb([value.dtype.str, value.shape, value.tobytes()], buf_size=_BUFFER_BYTES)
            return msgpack.ExtType(code, content)
        if value.dtype == object:
            return msgpack.ExtType(_OBJECT_ARRAY, packed([list(value.shape), list(value.flat)]))
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, packed(list(value)))
    if isinstance(value, set):
        return msgpack.ExtType(_SET, packed(list(value)))
    if isinstance(value, Mapping):
        return dict(value)
    if type(value) is int:  # MessagePack would have packed a smaller one itself
        raise OverflowError(f"{value} does not fit 64 bits")
    base: Any
    for base in (int, float, str, list):  # a subclass, such as an IntEnum, travels as its base
        if isinstance(value, base):
            return base(value)
    return None


def unpacked(content: bytes) -> Any:
    try:
        return _unpack(content, depth=0)
    except (ValueError, TypeError, LookupError, SyntaxError, msgpack.UnpackException) as error:
        raise ValueError(f"a message is not in minitensor's format: {error!r}") from None


def _unpack(content: bytes, depth: int) -> Any:
    return msgpack.unpackb(content, ext_hook=functools.partial(_decode, depth), strict_map_key=False)


def _decode(depth: int, code: int, content: bytes) -> Any:
    """The value of an extension that lies inside `depth` others."""
    if code in (_ARRAY, _SCALAR):
        dtype, shape, elements = msgpack.unpackb(content)
        array = np.frombuffer(elements, _dtype(dtype)).reshape(shape)
        return array.copy() if code == _ARRAY else array[()]
    if code not in (_TUPLE, _SET, _OBJECT_ARRAY) or depth > _DEEPEST_EXTENSION:
        raise ValueError(f"an extension of type {code}, inside {depth} others")
    items = _unpack(content, depth + 1)
    if code == _OBJECT_ARRAY:
        shape, elements = items
        return np.fromiter(elements, object).reshape(shape)
    return tuple(items) if code == _TUPLE else set(items)


@functools.lru_cache(maxsize=64)
def _dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind not in _DTYPE_KINDS or dtype.itemsize == 0:
        raise ValueError(f"an array cannot have the dtype {name!r}")
    return dtype


def described(space: Any) -> list[Any]:
    """A space as a list that can be packed: its kind, and then its parts."""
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
    """The inverse of `described`."""
    match description:
        case ["Box", low, high]:
            return spaces.Box(low, high, low.shape, low.dtype)
        case ["Discrete", n, start] if n.dtype == np.int64:  # older Gymnasium takes no dtype
            return spaces.Discrete(n, start=start)
        case ["Discrete", n, start]:
            return spaces.Discrete(n, start=start, dtype=n.dtype)
        case ["MultiDiscrete", nvec, start]:
            return spaces.MultiDiscrete(nvec, nvec.dtype, start=start)
        case ["MultiBinary", n]:
            return spaces.MultiBinary(n)
        case ["Dict", *pairs]:  # Gymnasium keeps the order of pairs, but sorts a dict
            return spaces.Dict([(key, space_described(part)) for key, part in pairs])
        case ["Tuple", *parts]:
            return spaces.Tuple(map(space_described, parts))
    raise ValueError(f"the server described an unknown space: {description!r}")
