"""Resizing images, one axis after the other."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import real_number, unknown
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import Moves
from minitensor.nn.windows import (
    MOST_PIXELS,
    Pair,
    Window,
    channels_first,
    check_images,
    empty_beside,
    float_images,
    pair,
)
from minitensor.tensor import Tensor, as_tensor

# For each new pixel along an axis: the old pixel that it reads, and with what weight.
Tap = tuple[Array, Array]
_MODES = ("nearest", "bilinear")


class Upsample(Layer):
    """Resizes images to `size`, or by `scale_factor`, with PyTorch's "nearest" or "bilinear" arithmetic."""

    def __init__(
        self,
        size: int | Pair | None = None,
        scale_factor: float | tuple[float, float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample needs either a size or a scale_factor, as in Upsample(scale_factor=2)")
        if mode not in _MODES:
            raise unknown("mode", mode, _MODES)
        if align_corners and mode == "nearest":
            raise ValueError("align_corners is for mode='bilinear'")
        self.size = None if size is None else pair("size", size)
        self.scale_factor = None if scale_factor is None else _factors(scale_factor)
        self.mode = mode
        self.align_corners = bool(align_corners)

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, H, W) to (N, C, new H, new W)."""
        check_images(self, x)
        self.old_size = height, width = x.shape[-2:]
        if self.size:
            self.new_size = self.size
            self.factors = self.size[0] / height, self.size[1] / width
        elif self.scale_factor:
            self.new_size = (
                math.floor(height * self.scale_factor[0]),
                math.floor(width * self.scale_factor[1]),
            )
            self.factors = self.scale_factor
        if not 0 < min(self.new_size) <= max(self.new_size) <= MOST_PIXELS:
            raise ValueError(f"{self} cannot resize images of shape {x.shape} to {self.new_size}")
        return self._resized(x)

    def _resized(self, x: Tensor) -> Tensor:
        images = float_images(x)  # (N, H, W, C)
        if block := self._block():
            resized = empty_beside(images, (len(images), *self.new_size, x.shape[-3]))
            block.slide(resized)[...] = images[:, :, :, None, None]
        else:
            rows = _resample(images.transpose(1, 2, 0, 3), self._taps(0))  # (new H, W, N, C)
            resized = _resample(rows.transpose(1, 0, 2, 3), self._taps(1)).transpose(2, 1, 0, 3)
        return channels_first(resized, x.ndim)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """Each old pixel gets the weighted gradients of the new pixels that read it."""
        images = float_images(dy)  # (N, new H, new W, C)
        if block := self._block():
            dx = block.slide(images).sum(axis=(3, 4))
        else:
            d_rows = _resample_gradient(images.transpose(2, 1, 0, 3), self._taps(1), self.old_size[1])
            dx = _resample_gradient(d_rows.transpose(1, 0, 2, 3), self._taps(0), self.old_size[0])
            dx = dx.transpose(2, 0, 1, 3)
        return channels_first(dx, dy.ndim)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return self._resized(dx)

    def _block(self) -> Window | None:
        """In the usual case, each old pixel is only repeated over a block of new ones."""
        if self.mode != "nearest" or not all(factor.is_integer() for factor in self.factors):
            return None
        size = int(self.factors[0]), int(self.factors[1])
        return Window(size, stride=size)

    def _taps(self, axis: int) -> list[Tap]:
        old = self.old_size[axis]
        new = self.new_size[axis]
        pixels = np.arange(new)
        if self.mode == "nearest":
            # PyTorch rounds down a float32 product, and its weights were trained on that choice of pixels.
            nearest = (pixels.astype(np.float32) * np.float32(1 / self.factors[axis])).astype(np.int64)
            return [(np.minimum(nearest, old - 1), np.ones(new))]
        if self.align_corners or old == new:
            position = np.linspace(0, old - 1, new)
        else:
            position = np.clip((pixels + 0.5) / self.factors[axis] - 0.5, 0, old - 1)
        before = position.astype(np.int64)
        fraction = position - before
        return [(before, 1 - fraction), (np.minimum(before + 1, old - 1), fraction)]

    def __repr__(self) -> str:
        target = f"size={self.size}" if self.size else f"scale_factor={self.scale_factor}"
        return f"Upsample({target}, mode={self.mode!r})"


def _factors(value: Any) -> tuple[float, float]:
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"scale_factor must be a number or a (height, width) pair, got {value!r}")
    height, width = (real_number("scale_factor", factor, f"(0, {MOST_PIXELS}]") for factor in both)
    return height, width


def _resample(x: Tensor, taps: list[Tap]) -> Tensor:
    """Along the first of four axes, y[i] = Σ weight[i] · x[index[i]], over the taps."""
    first, *others = [x[index] * as_tensor(weight.reshape(-1, 1, 1, 1), x) for index, weight in taps]
    return sum(others, first)


def _resample_gradient(dy: Tensor, taps: list[Tap], length: int) -> Tensor:
    dx = empty_beside(dy, (length, *dy.shape[1:]))
    dx[...] = 0
    for index, weight in taps:
        dx.add_at(index, dy * as_tensor(weight.reshape(-1, 1, 1, 1), dy))
    return dx
