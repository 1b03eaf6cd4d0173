"""Pooling: each window of an image becomes one pixel, channel by channel."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends import recording
from minitensor.backends.ops import Op
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import Moves
from minitensor.nn.windows import (
    Margins,
    Pair,
    Window,
    channels_first,
    check_images,
    empty_beside,
    float_images,
    padded,
    pair,
)
from minitensor.tensor import Tensor, as_tensor


class _Pool(Layer):
    """A subclass turns windows into pixels, and a pixel's gradient into its window's."""

    def __init__(
        self,
        kernel_size: int | Pair,
        stride: int | Pair | None,
        padding: int | Pair,
        dilation: int | Pair,
        ceil_mode: bool,
    ) -> None:
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else pair("stride", stride)
        self.padding = pair("padding", padding, least=0)
        self.ceil_mode = ceil_mode
        self.window = Window(self.kernel_size, self.stride, pair("dilation", dilation))
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(f"padding must be at most half of the kernel, {self.kernel_size}; got {padding}")

    def _margin(self, axis: int, length: int) -> Pair:
        """With `ceil_mode`, a last window may overhang the padding, if it starts before the image's end."""
        margin = self.padding[axis]
        stride = self.stride[axis]
        next_start = self.window.places(axis, length + 2 * margin) * stride - margin
        overhang = next_start + self.window.span(axis) - length - margin
        if self.ceil_mode and next_start + margin >= 0 and next_start < length and overhang < stride:
            return margin, margin + overhang
        return margin, margin

    def _start(self, x: Tensor) -> None:
        check_images(self, x)
        self.input_shape = x.shape
        self.margins: Margins = self._margin(0, x.shape[-2]), self._margin(1, x.shape[-1])
        self.window.check_fits(self, x, self.margins)

    def _windows(self, x: Tensor, fill: float) -> Tensor:
        """(N, OH, OW, KH, KW, C)"""
        return self.window.slide(padded(float_images(x), self.margins, fill))

    def _write_window_gradients(self, d_windows: Tensor, dy: Tensor) -> None:
        raise NotImplementedError

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """A pixel's gradient is the sum of those that it has in each window that covers it."""
        dy = float_images(dy)  # (N, OH, OW, C)
        (top, bottom), (left, right) = self.margins
        channels, height, width = self.input_shape[-3:]
        dx = empty_beside(dy, (len(dy), top + height + bottom, left + width + right, channels))
        places = self.window.slide(dx)  # (N, OH, OW, KH, KW, C)
        windows_overlap = any(self.window.span(axis) > self.stride[axis] for axis in (0, 1))
        if windows_overlap or places.size < dx.size:
            dx[...] = 0
        if windows_overlap:
            d_windows = empty_beside(dy, places.shape)
            self._write_window_gradients(d_windows, dy)
            for i, j in np.ndindex(self.kernel_size):
                place = places[:, :, :, i, j]
                place += d_windows[:, :, :, i, j]
        else:
            self._write_window_gradients(places, dy)
        return channels_first(dx[:, top : top + height, left : left + width], len(self.input_shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.kernel_size}, stride={self.stride}, padding={self.padding})"


class MaxPool2d(_Pool):
    """The largest value in each window. The first of equal ones gets the gradient, as in PyTorch."""

    def __init__(
        self,
        kernel_size: int | Pair,
        stride: int | Pair | None = None,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, H, W) to (N, C, OH, OW). The stride is the kernel's size unless one is given."""
        self._start(x)
        self.windows = self._windows(x, -math.inf)
        y = empty_beside(self.windows, (*self.windows.shape[:3], x.shape[-3]))
        recording.emit(Op("pool", "max", y.dtype, (y.view,), (self.windows.view,)))
        return channels_first(y, x.ndim)

    def _write_window_gradients(self, d_windows: Tensor, dy: Tensor) -> None:
        recording.emit(Op("pool", "max_gradient", dy.dtype, (d_windows.view,), (self.windows.view, dy.view)))

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        is_largest = empty_beside(self.windows, self.windows.shape)
        ones = empty_beside(self.windows, (*self.windows.shape[:3], dx.shape[-3]))
        ones[...] = 1
        self._write_window_gradients(is_largest, ones)
        return channels_first((self._windows(dx, 0) * is_largest).sum(axis=(3, 4)), dx.ndim)


class AvgPool2d(_Pool):
    """The mean of each window. The padding's zeros count, unless `count_include_pad` is False."""

    def __init__(
        self,
        kernel_size: int | Pair,
        stride: int | Pair | None = None,
        padding: int | Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, H, W) to (N, C, OH, OW). The stride is the kernel's size unless one is given."""
        self._start(x)
        return self._means(x)

    def _means(self, x: Tensor) -> Tensor:
        sums = self._windows(x, 0).sum(axis=(3, 4))  # (N, OH, OW, C)
        return channels_first(sums / self._counts(sums), x.ndim)

    def _counts(self, like: Tensor) -> Tensor | float:
        """How many pixels each window averages: (OH, OW, 1), or one number if they all agree."""
        along_axes = []
        for axis, length in enumerate(self.input_shape[-2:]):
            starts = np.arange(like.shape[1 + axis]) * self.stride[axis] - self.padding[axis]
            counted = self.padding[axis] if self.count_include_pad else 0
            stops = np.minimum(starts + self.kernel_size[axis], length + counted)
            along_axes.append(stops - np.maximum(starts, -counted))
        counts = np.outer(*along_axes).astype(float)
        return counts.item(0) if counts.min() == counts.max() else as_tensor(counts[:, :, None], like)

    def _write_window_gradients(self, d_windows: Tensor, dy: Tensor) -> None:
        d_windows[...] = (dy / self._counts(dy))[:, :, :, None, None]

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return self._means(dx)
