"""Sliding windows over images, which convolution and pooling share.

The user sees images as (N, C, H, W). In here they are channels-last, (N, H, W, C), so that a pixel's channels
fill a vector register. Changing from one to the other is a transposed view, and copies nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from minitensor.backends import recording
from minitensor.backends.dtypes import FLOAT32, DType
from minitensor.backends.memory import Shape, View
from minitensor.checks import whole_number
from minitensor.nn.layer import Layer, check_tensor
from minitensor.tensor import Tensor, wrap

Pair = tuple[int, int]  # for the height, and for the width
Margins = tuple[Pair, Pair]  # (top, bottom), (left, right)
MOST_PIXELS = 2**16  # along one axis of a kernel, a stride or a padding


def pair(name: str, value: Any, least: int = 1) -> Pair:
    """One number stands for both the height and the width, as in PyTorch."""
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} must be a whole number or a (height, width) pair, got {value!r}")
    height, width = (whole_number(name, length, least) for length in both)
    if max(height, width) > MOST_PIXELS:
        raise ValueError(f"{name} must be at most {MOST_PIXELS:,}, got {value!r}")
    return height, width


def check_images(layer: Layer, x: Tensor, channels: int | None = None) -> None:
    """Raise unless `x` is a batch of images or a single one, with that many channels."""
    check_tensor(layer, x)
    if x.ndim in (3, 4) and channels in (None, x.shape[-3]) and 0 not in x.shape[-3:]:
        return
    message = f"{layer} takes images of shape (N, {channels or 'C'}, H, W), got shape {x.shape}"
    if x.ndim == 4 and x.shape[-1] == channels:
        message += ". If the channels come last, use x.transpose(0, 3, 1, 2)"
    elif x.ndim == 3 and channels == 1:
        message += ". If these are grey images, add an axis with x[:, None]"
    raise ValueError(message)


def channels_last(x: Tensor) -> Tensor:
    """(N, C, H, W) to (N, H, W, C). A single image becomes a batch of one."""
    return (x if x.ndim == 4 else x[None]).transpose(0, 2, 3, 1)


def float_images(x: Tensor) -> Tensor:
    """`channels_last`, as floats whose channels lie side by side in memory. It copies only if it must."""
    images = channels_last(x)
    if x.dtype.kind == "f" and (images.view.strides[-1] == 1 or images.shape[-1] == 1):
        return images
    result = empty_beside(images, images.shape, x.dtype if x.dtype.kind == "f" else FLOAT32)
    result[...] = images
    return result


def channels_first(images: Tensor, ndim: int) -> Tensor:
    """Undoes `channels_last`, for an input that had `ndim` axes."""
    x = images.transpose(0, 3, 1, 2)
    return x if ndim == 4 else x[0]


def empty_beside(tensor: Tensor, shape: Shape, dtype: DType | None = None) -> Tensor:
    """Uninitialised row-major memory on the tensor's backend, and by default of its dtype."""
    return wrap(recording.allocate(tensor.view.buffer.backend, shape, dtype or tensor.dtype))


def padded(images: Tensor, margins: Margins, value: float = 0) -> Tensor:
    """The images with `value` around them. With no margins, they are not copied."""
    (top, bottom), (left, right) = margins
    if top == bottom == left == right == 0:
        return images
    count, height, width, channels = images.shape
    result = empty_beside(images, (count, top + height + bottom, left + width + right, channels))
    result[:, :top] = value
    result[:, top + height :] = value
    rows = result[:, top : top + height]
    rows[:, :, :left] = value
    rows[:, :, left + width :] = value
    rows[:, :, left : left + width] = images
    return result


class Window(NamedTuple):
    """A window's shape, and how it moves over an image."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)

    def span(self, axis: int) -> int:
        """The pixels from its first to its last, along the height (0) or the width (1)."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def places(self, axis: int, length: int) -> int:
        """How many times it fits along an axis of that length."""
        return (length - self.span(axis)) // self.stride[axis] + 1

    def check_fits(self, layer: object, x: Tensor, margins: Margins) -> None:
        """Raise unless it fits at least once in `x`, of shape (..., H, W), once that is padded."""
        height, width = (max(self.span(axis) - sum(margins[axis]), 1) for axis in (0, 1))
        if x.shape[-2] < height or x.shape[-1] < width:
            smallest = (*x.shape[:-2], height, width)
            raise ValueError(f"{layer} takes images of at least shape {smallest}, got shape {x.shape}")

    def slide(self, images: Tensor) -> Tensor:
        """Every window of the images, as a view of shape (N, OH, OW, KH, KW, C)."""
        buffer, (count, height, width, channels), strides, offset = images.view
        image_step, row_step, column_step, channel_step = strides
        shape = (count, self.places(0, height), self.places(1, width), *self.size, channels)
        between_windows = (row_step * self.stride[0], column_step * self.stride[1])
        within_window = (row_step * self.dilation[0], column_step * self.dilation[1])
        return wrap(View(buffer, shape, (image_step, *between_windows, *within_window, channel_step), offset))
