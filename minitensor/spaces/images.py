"""Which arrays of an observation are images, and how their pixels are laid out.

Every image is stored as planes, (channels, height, width). The frames of a stack follow one another as
further channels. Bytes stay bytes and floats stay floats: only the encoder's first layer scales them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import concat
from minitensor.spaces.leaves import Leaf
from minitensor.tensor import Tensor

IMAGE_RULES = ("auto", "off", "channels_first", "channels_last")
_SHORTEST_SIDE = 8  # a smaller grid is better served by an MLP


def image_format(box: Any, rule: str) -> dict[str, Any] | None:
    """`Leaf.image` for a Box, or None if it is not an image under this rule."""
    if rule == "off" or len(box.shape) not in (2, 3, 4) or not box.low.size:
        return None
    low = float(box.low.min())
    high = float(box.high.max())
    channels_last = len(box.shape) > 2 and _has_channels_last(box.shape[-3:], rule)
    if rule == "auto":
        sides = box.shape[-3:-1] if channels_last else box.shape[-2:]
        has_pixel_values = box.dtype == np.uint8 or (low, high) in ((0, 1), (0, 255))
        if min(sides) < _SHORTEST_SIDE or not has_pixel_values:
            return None
    largest = max(-low, high)
    return {
        "channels_last": channels_last,
        "is_bytes": bool(box.dtype.kind != "f" and low >= 0 and high <= 255),
        "scale": 1 / largest if 0 < largest < 2**16 else 1.0,  # wider bounds stand for "unbounded"
    }


def _has_channels_last(shape: Sequence[int], rule: str) -> bool:
    """Two equal neighbours are a square's sides. Failing that, the channels are the shorter end."""
    if rule != "auto":
        return rule == "channels_last"
    first, middle, last = shape
    if (first == middle) != (middle == last):
        return first == middle
    return last <= first


class Images:
    """The images of an observation, side by side in one row of `size` pixels. It is false if it has none."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = list(leaves)
        ends = np.cumsum([0, *(math.prod(leaf.shape) for leaf in leaves)]).tolist()
        self.columns = [slice(start, stop) for start, stop in pairwise(ends)]  # each image's
        self.size: int = ends[-1]
        self.dtype = "uint8" if all(leaf.image["is_bytes"] for leaf in leaves) else "float32"

    def __bool__(self) -> bool:
        return bool(self.leaves)

    def encode(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        """A new array (*batch, size), from one observation or from a batch of them."""
        pixels = np.empty((*batch, self.size), self.dtype)
        self._write(observation, pixels)
        return pixels

    def encode_into(self, observations: Sequence[Any], rows: Sequence[Array] | Array) -> None:
        """Write each observation's pixels straight into its row."""
        for observation, row in zip(observations, rows, strict=True):
            self._write(observation, row)

    def _write(self, observation: Any, out: Array) -> None:
        batch = out.shape[:-1]
        for leaf, columns in zip(self.leaves, self.columns, strict=True):
            array = leaf.find(observation)
            leaf.check_shape(array, batch)
            _check_values(leaf, array)
            planes = _channels_first(leaf, array)
            out[..., columns].reshape(planes.shape)[...] = planes

    def encode_tensor(self, observation: Any, count: int) -> Tensor:
        """`encode` in Tensor code, for a batch of `count` observations: (count, size)."""
        parts = []
        for leaf in self.leaves:
            part = _channels_first(leaf, leaf.find_tensor(observation, count)).reshape(count, -1)
            parts.append(part if part.dtype == self.dtype else part.astype(self.dtype))
        return parts[0] if len(parts) == 1 else concat(parts, axis=1)

    def split(self, pixels: Any) -> list[Any]:
        """Rows (n, size) as a view (n, channels, height, width) of each image."""
        parts = zip(self.leaves, self.columns, strict=True)
        return [pixels[:, columns].reshape(len(pixels), *leaf.planes) for leaf, columns in parts]

    def decode(self, pixels: Array) -> list[Array]:
        """Rows (n, size) as each image's (n, *shape), as the environment gives it."""
        arrays = []
        for leaf, planes in zip(self.leaves, self.split(pixels), strict=True):
            if leaf.image["channels_last"]:
                *stack, height, width, channels = leaf.shape
                planes = np.moveaxis(planes.reshape(len(pixels), *stack, channels, height, width), -3, -1)
            arrays.append(planes.reshape(len(pixels), *leaf.shape).astype(leaf.dtype, order="C"))
        return arrays


def _channels_first(leaf: Leaf, images: Any) -> Any:
    """A view of an array or a tensor, whose last three axes are channels, height and width."""
    if not leaf.image["channels_last"]:
        return images
    *leading, height, width, channels = range(images.ndim)
    return images.transpose(*leading, channels, height, width)


def _check_values(leaf: Leaf, array: Array) -> None:
    if array.dtype in (np.uint8, np.bool_) or not array.size:
        return
    if not leaf.image["is_bytes"]:
        if not np.abs(array).max() <= np.finfo(np.float32).max:
            raise ValueError(f"{leaf.name} holds a NaN, an infinity or a number too large for float32")
    elif not (array.min() >= 0 and array.max() <= 255 and (array == np.rint(array)).all()):
        raise ValueError(
            f"{leaf.name} must hold whole numbers from 0 to 255, as its space does, but it has {array.dtype} "
            f"values from {array.min():g} to {array.max():g}. Give the pixels unscaled"
        )
