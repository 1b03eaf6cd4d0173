"""Two-dimensional convolution. The forward pass and both gradients are products over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from minitensor.backends import recording
from minitensor.backends.dtypes import UINT8
from minitensor.backends.ops import Op
from minitensor.checks import real_number, whole_number
from minitensor.nn.activations import activate_and_save, activation_gradient, check_activation
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import Moves
from minitensor.nn.windows import (
    Margins,
    Pair,
    Window,
    channels_first,
    channels_last,
    check_images,
    empty_beside,
    padded,
    pair,
)
from minitensor.parameter import Parameter
from minitensor.random import rand
from minitensor.tensor import Tensor

_LEAST_TERMS = 1024  # in each partial sum of the weight's gradient


class Conv2d(Layer):
    """y[n, f, h, w] = activation(bias[f] + Σ weight[f, c, i, j] · x[n, c, h·stride + i, w·stride + j])

    The arguments are PyTorch's. `padding` adds zeros, and may be "same" or "valid". The input may be uint8.
    It is multiplied by `input_scale`, such as 1 / 255, with no float copy of it. With `center_windows`, each
    window's mean is subtracted from it, so a uniform area of any brightness gives only the bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | str = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        activation: str | None = None,
        input_scale: float = 1.0,
        center_windows: bool = False,
        dtype: Any = None,
    ) -> None:
        check_activation(activation)
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = pair("stride", stride)
        self.padding = padding if isinstance(padding, str) else pair("padding", padding, least=0)
        self.dilation = pair("dilation", dilation)
        self.groups = whole_number("groups", groups)
        self.activation = activation
        self.input_scale = real_number("input_scale", input_scale, "(0, inf)")
        self.center_windows = bool(center_windows)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide the channels, {in_channels} and {out_channels}")
        self.window = Window(self.kernel_size, self.stride, self.dilation)
        self.margins = _margins(self.padding, self.window)

        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = Parameter((2 * rand(shape, dtype=dtype) - 1) * bound, dtype)
        """(out_channels, in_channels / groups, *kernel_size). It starts uniform in ±1/√fan_in."""
        self.bias = Parameter((2 * rand(out_channels, dtype=dtype) - 1) * bound, dtype) if bias else None
        """(out_channels,), or None."""

    def forward(self, x: Tensor) -> Tensor:
        """(N, in_channels, H, W) to (N, out_channels, OH, OW). A single image needs no N."""
        check_images(self, x, self.in_channels)
        self.window.check_fits(self, x, self.margins)
        if x.dtype not in (self.weight.dtype, UINT8):
            wanted = self.weight.dtype
            raise TypeError(f"{self} takes {wanted} or uint8 inputs, got {x.dtype}: use x.astype('{wanted}')")
        self.input_shape = x.shape
        self.windows = self._windows(x)  # (G, N, OH, OW, KH, KW, C)
        z = _convolve(self.windows, self._filters(self.weight))  # (G, N, OH, OW, F)
        if self.bias is not None:
            z = z + self.bias.reshape(self.groups, 1, 1, 1, -1)
        y, self._saved = activate_and_save(self.activation, z)
        return self._images(y)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Any:
        """A uint8 input has no gradient, and gives None."""
        dz = self._by_group(channels_last(dy))  # (G, N, OH, OW, F)
        dz = activation_gradient(self.activation, self._saved, dz)
        if parameters:
            self.weight.grad += self._weight_gradient(dz)
        if parameters and self.bias is not None:
            # Each image is summed alone first, so that threads can share the batch.
            self.bias.grad += dz.sum(axis=(2, 3)).sum(axis=1).reshape(-1)
        if self.windows.dtype == UINT8:
            return None
        return channels_first(self._input_gradient(dz), dy.ndim)

    def _weight_gradient(self, dz: Tensor) -> Tensor:
        """dW[f, c, i, j] = Σ window[n, h, w, i, j, c] · dz[n, h, w, f], over n, h and w."""
        # The sum is long and its result is small, so parts of the batch are summed side by side.
        parts = _batch_parts(self.windows) if self.groups == 1 else 1
        leading = (self.groups * parts, dz.shape[1] // parts)
        windows = self.windows.reshape(*leading, *self.windows.shape[2:])
        dz = dz.reshape(*leading, *dz.shape[2:])
        d_filters = _convolve(windows.transpose(0, 4, 5, 6, 1, 2, 3), dz)  # (G · parts, KH, KW, C, F)
        if parts > 1:
            d_filters = d_filters.sum(axis=0, keepdims=True)
        return self.effective(d_filters.transpose(0, 4, 3, 1, 2).reshape(self.weight.shape))

    def _input_gradient(self, dz: Tensor) -> Tensor:
        """dx is dz convolved with the flipped filters: once for each phase, if there is a stride."""
        height, width = self.input_shape[-2:]
        row_phases = list(_phases(self.window, 0, height, self.margins[0][0]))
        column_phases = list(_phases(self.window, 1, width, self.margins[1][0]))
        top, bottom = _overhang(row_phases, dz.shape[2])
        left, right = _overhang(column_phases, dz.shape[3])
        dz = padded(self._joined(dz), ((top, bottom), (left, right)))  # (N, ..., ..., out_channels)

        dx = empty_beside(dz, (len(dz), height, width, self.in_channels))
        if len(row_phases) < self.stride[0] or len(column_phases) < self.stride[1]:
            dx[...] = 0  # the kernel steps over some pixels
        filters = self._filters(self.weight).transpose(0, 1, 2, 4, 3)  # (G, KH, KW, F, C)
        for rows, columns in product(row_phases, column_phases):
            flipped = filters[:, rows.taps, columns.taps]
            window = Window((flipped.shape[1], flipped.shape[2]), dilation=(rows.dilation, columns.dilation))
            reached = dz[:, top + rows.start : top + rows.stop, left + columns.start : left + columns.stop]
            out = self._by_group(dx[:, rows.pixels, columns.pixels])
            _convolve(self._by_group(window.slide(reached)), flipped, out)
        return dx

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        dz = _convolve(self._windows(dx), self._filters(self.weight))
        dz = dz + _convolve(self.windows, self._filters(moves[id(self.weight)]))
        if self.bias is not None:
            dz = dz + moves[id(self.bias)].reshape(self.groups, 1, 1, 1, -1)
        return self._images(activation_gradient(self.activation, self._saved, dz))

    # Layouts. G is the number of groups, and C and F are one group's input and output channels.

    def _windows(self, x: Tensor) -> Tensor:
        return self._by_group(self.window.slide(padded(channels_last(x), self.margins)))

    def _filters(self, weight: Tensor) -> Tensor:
        """(G · F, C, KH, KW) to (G, KH, KW, C, F)."""
        return self.effective(weight).reshape(self.groups, -1, *weight.shape[1:]).transpose(0, 3, 4, 2, 1)

    def effective(self, weight: Tensor) -> Tensor:
        """Centring and scaling the filters is the same as doing so to every window, and much less work.

        The map is linear and symmetric, so it also turns the filters' gradient into the weight's.
        """
        if self.center_windows:
            weight = weight - weight.mean(axis=(1, 2, 3), keepdims=True)
        return weight if self.input_scale == 1 else weight * self.input_scale

    def _by_group(self, tensor: Tensor) -> Tensor:
        """(..., G · C) to (G, ..., C), as a view."""
        *leading, channels = tensor.shape
        split = tensor.reshape(*leading, self.groups, channels // self.groups)
        return split.transpose(len(leading), *range(len(leading)), -1)

    def _joined(self, z: Tensor) -> Tensor:
        """(G, N, OH, OW, F) to (N, OH, OW, G · F)."""
        return z.transpose(1, 2, 3, 0, 4).reshape(*z.shape[1:4], self.out_channels)

    def _images(self, z: Tensor) -> Tensor:
        return channels_first(self._joined(z), len(self.input_shape))

    def __repr__(self) -> str:
        defaults = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
        defaults |= {"activation": None, "input_scale": 1, "center_windows": False}
        options = [
            f", {name}={vars(self)[name]!r}" for name in defaults if vars(self)[name] != defaults[name]
        ]
        if self.bias is None:
            options.append(", bias=False")
        return f"Conv2d({self.in_channels}, {self.out_channels}, {self.kernel_size}{''.join(options)})"


def _convolve(windows: Tensor, filters: Tensor, out: Tensor | None = None) -> Tensor:
    """(g, p, q, r, i, j, k) times (g, i, j, k, n) gives (g, p, q, r, n), summing over i, j and k."""
    if out is None:
        out = empty_beside(filters, (*windows.shape[:4], filters.shape[-1]))
    if windows.size:
        recording.emit(Op("conv", "identity", out.dtype, (out.view,), (windows.view, filters.view)))
    else:  # the batch is empty
        out[...] = 0
    return out


def _margins(padding: Pair | str, window: Window) -> Margins:
    if not isinstance(padding, str):
        return (padding[0], padding[0]), (padding[1], padding[1])
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        raise ValueError(f"padding must be a number, a pair, 'same' or 'valid', got {padding!r}")
    if window.stride != (1, 1):
        raise ValueError(
            f"padding='same' needs a stride of 1, got {window.stride}: give the padding in pixels"
        )
    # An even kernel's extra pixel goes after the image, as in PyTorch.
    height, width = window.span(0), window.span(1)
    return ((height - 1) // 2, height // 2), ((width - 1) // 2, width // 2)


def _batch_parts(windows: Tensor) -> int:
    """Into how many equal parts to cut the batch. The partial sums never take more memory than dz."""
    count = windows.shape[1]
    terms = math.prod(windows.shape[1:4])
    most = terms // max(_LEAST_TERMS, math.prod(windows.shape[4:]))
    return max((parts for parts in range(1, min(most, count) + 1) if count % parts == 0), default=1)


class _Phase(NamedTuple):
    """Along one axis, pixels that lie a whole number of strides apart meet the same taps of the kernel."""

    pixels: slice  # of x
    taps: slice  # of the kernel, flipped
    dilation: int  # the distance in dz from one tap to the next
    start: int  # the part of dz that they reach, which may overhang it
    stop: int


def _phases(window: Window, axis: int, length: int, margin: int) -> Iterator[_Phase]:
    """Tap i joins pixel h to output (h + margin − i · dilation) / stride, if that is a whole number."""
    stride = window.stride[axis]
    dilation = window.dilation[axis]
    common = math.gcd(stride, dilation)
    for first in range(min(stride, length)):
        taps = [i for i in range(window.size[axis]) if (first + margin - i * dilation) % stride == 0]
        if taps:
            last = range(first, length, stride)[-1]
            yield _Phase(
                pixels=slice(first, None, stride),
                taps=slice(taps[-1], None, -stride // common),
                dilation=dilation // common,
                start=(first + margin - taps[-1] * dilation) // stride,
                stop=(last + margin - taps[0] * dilation) // stride + 1,
            )


def _overhang(phases: list[_Phase], length: int) -> Pair:
    """How far the phases reach before and after an axis of dz."""
    before = max([0, *(-phase.start for phase in phases)])
    after = max([0, *(phase.stop - length for phase in phases)])
    return before, after
