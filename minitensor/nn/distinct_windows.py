"""A network's first convolutions, computed once for each distinct window.

Most windows of a game's frames are equal to others: the background, a wall, a paddle at the same height.
Equal windows give equal outputs. So each layer keeps a table of its distinct outputs, and an index that says
which row of the table each position has. The next layer's windows are then equal where their indices are.

This is the same function as the plain convolutions, so its gradient is theirs too: a row of a table gets the
sum of the gradients of the positions that share it. Only the input's gradient is lost, and uint8 has none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import recording
from minitensor.backends.dtypes import FLOAT32, INT32, INT64, UINT8
from minitensor.backends.memory import Shape
from minitensor.backends.ops import MOST_DISTINCT_TERMS, Op
from minitensor.nn.activations import ReLU
from minitensor.nn.convolution import Conv2d
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import Moves, tangent
from minitensor.nn.windows import channels_first, channels_last, check_images, empty_beside, padded
from minitensor.tensor import Tensor, wrap

_IMAGES_PER_PART = 64  # more images have more windows in common, and more parts keep more threads busy
_LEAST_TERMS = 32  # a smaller window costs less to compute than to look up
_PADDING = -1  # the index of a pixel outside the image


class _Rows(NamedTuple):
    """For each part of the batch, a matrix of which only the first `length` rows hold anything."""

    values: Tensor  # (parts, capacity, width)
    length: Tensor  # (parts,)


class DistinctWindows(Layer):
    """Stands in for `Conv2d` layers, each with a ReLU, on a batch of uint8 images."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = list(layers)
        self.convolutions = [layer for layer in layers if isinstance(layer, Conv2d)]
        self.weights = self.parameters()  # so that a backward pass after a step gets its warning

    def forward(self, x: Tensor) -> Tensor:
        self.x = x
        first = self.convolutions[0]
        check_images(first, x, first.in_channels)
        first.window.check_fits(first, x, first.margins)
        self.parts = _parts(len(x))
        windows = first.window.slide(padded(channels_last(x), first.margins))  # (N, OH, OW, KH, KW, C)
        # Windows are quickest to read in the order of their memory.
        self.is_planar = windows.view.strides[-1] != 1
        index, table = self._distinct(windows.transpose(0, 1, 2, 5, 3, 4) if self.is_planar else windows)
        keys = _Rows(
            self._for_each_part(_constant(np.arange(table.values.shape[1], dtype=INT32)[:, None], x)),
            table.length,
        )

        self.inputs: list[tuple[_Rows, _Rows]] = []  # each layer's keys, and the table that they point into
        for conv in self.convolutions:
            if conv is not first:
                image = empty_beside(x, (len(x), table.values.shape[2], *index.shape[1:3]), FLOAT32)
                check_images(conv, image, conv.in_channels)
                conv.window.check_fits(conv, image, conv.margins)
                index, keys = self._distinct(conv.window.slide(padded(index, conv.margins, _PADDING)))
            self.inputs.append((keys, table))
            filters = self._for_each_part(self._matrix(conv).T.copy())  # (parts, terms, F)
            bias = conv.bias if conv.bias is not None else _constant(np.zeros(conv.out_channels, FLOAT32), x)
            y = empty_beside(x, (*keys.values.shape[:2], conv.out_channels), FLOAT32)
            _lookup("relu_product", [y], keys, table.values, filters, _broadcast(bias, y.shape))
            table = _Rows(y, keys.length)

        # Last, each position reads its row.
        positions = index.reshape(self.parts, -1, 1)
        keys = _Rows(positions, _constant(np.full(self.parts, positions.shape[1], INT64), x))
        self.output = keys, table
        y = empty_beside(x, table.values.shape, FLOAT32)
        _lookup("read", [y], keys, table.values)
        return channels_first(y.reshape(*index.shape[:3], -1), 4)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Any:
        if not parameters:
            return None
        keys, table = self.output
        dz = empty_beside(dy, table.values.shape)  # for each distinct output, before its ReLU
        d_positions = channels_last(dy).copy().reshape(dz.shape)
        _lookup("read_gradient", [dz], keys, table.values, table.length, d_positions)

        for conv, (keys, table) in reversed(list(zip(self.convolutions, self.inputs, strict=True))):
            d_matrix = empty_beside(
                dy, (self.parts, conv.out_channels, conv.weight.size // conv.out_channels)
            )
            d_bias = empty_beside(dy, (self.parts, 1, conv.out_channels))
            _lookup("weight_gradient", [d_matrix, d_bias], keys, table.values, dz)
            conv.weight.grad += self._like_weight(conv, d_matrix.sum(axis=0))
            if conv.bias is not None:
                conv.bias.grad += d_bias.sum(axis=(0, 1))
            if conv is not self.convolutions[0]:
                earlier_dz = empty_beside(dy, table.values.shape)
                filters = self._for_each_part(self._matrix(conv))  # (parts, F, terms)
                _lookup("product_gradient", [earlier_dz], keys, table.values, table.length, dz, filters)
                dz = earlier_dz
        return None

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        x = self.x
        for layer in self.layers:
            x = layer(x)
            dx = tangent(layer, dx, moves)
        return dx

    def _distinct(self, windows: Tensor) -> tuple[Tensor, _Rows]:
        """From windows (N, OH, OW, ...): each one's row number (N, OH, OW, 1), and the distinct rows."""
        index = empty_beside(windows, (*windows.shape[:3], 1), INT32)
        capacity = index.size // self.parts
        terms = math.prod(windows.shape[3:])
        whole_words = terms + -terms % (8 // windows.dtype.itemsize)
        rows = empty_beside(windows, (self.parts, capacity, whole_words))
        count = empty_beside(windows, (self.parts,), INT64)
        slots = empty_beside(windows, (self.parts, 1 << (capacity + capacity // 2).bit_length()), INT32)
        outputs = (index.reshape(self.parts, -1).view, rows.view, count.view, slots.view)
        by_part = windows.reshape(self.parts, -1, *windows.shape[1:])
        recording.emit(Op("distinct", "rows", INT64, outputs, (by_part.view,)))
        return index, _Rows(rows[:, :, :terms], count)

    def _term_axes(self, conv: Conv2d) -> tuple[int, ...]:
        """The axes of a weight (F, C, KH, KW), in the order in which its windows hold their terms."""
        return (0, 1, 2, 3) if conv is self.convolutions[0] and self.is_planar else (0, 2, 3, 1)

    def _matrix(self, conv: Conv2d) -> Tensor:
        """(F, terms)"""
        return conv.effective(conv.weight).transpose(self._term_axes(conv)).reshape(conv.out_channels, -1)

    def _like_weight(self, conv: Conv2d, matrix: Tensor) -> Tensor:
        """Undoes `_matrix`, for a gradient."""
        axes = self._term_axes(conv)
        unflattened = matrix.reshape([conv.weight.shape[axis] for axis in axes])
        return conv.effective(unflattened.transpose(np.argsort(axes).tolist()))

    def _for_each_part(self, matrix: Tensor) -> Tensor:
        return _broadcast(matrix, (self.parts, *matrix.shape))


def with_distinct_windows(layers: Sequence[Layer], x: object) -> list[Layer] | None:
    """The same layers, with one `DistinctWindows` for the first few; or None if it does not suit."""
    recorded = recording.active()
    if not recorded or recorded.is_for_export or not recorded.backend.is_host:
        return None
    if not isinstance(x, Tensor) or x.dtype != UINT8 or x.ndim != 4 or not x.size:
        return None
    count = 0
    while length := _relu_convolution_length(layers[count:]):
        count += length
    if not count or len(set(map(id, layers[:count]))) < count:
        return None
    stack = DistinctWindows(layers[:count])
    first = stack.convolutions[0]
    if not _LEAST_TERMS <= first.weight.size // first.out_channels <= MOST_DISTINCT_TERMS:
        return None
    return [stack, *layers[count:]]


def _relu_convolution_length(layers: Sequence[Layer]) -> int:
    """How many of the first layers make up one plain convolution and its ReLU: 1, 2, or 0 if they do not."""
    conv = layers[0] if layers else None
    if type(conv) is not Conv2d or conv.groups > 1 or conv.weight.dtype != FLOAT32:
        return 0
    if math.prod(conv.kernel_size) > MOST_DISTINCT_TERMS:
        return 0
    if conv.activation is None and len(layers) > 1 and type(layers[1]) is ReLU:
        return 2
    return 1 if conv.activation == "relu" else 0


def _parts(count: int) -> int:
    """Into how many equal parts to cut a batch. It must not depend on the threads, or the bits would."""
    most = max(count // _IMAGES_PER_PART, 2)
    return max(parts for parts in range(1, most + 1) if count % parts == 0)


def _lookup(function: str, outputs: list[Tensor], keys: _Rows, *inputs: Tensor) -> None:
    views = tuple(tensor.view for tensor in (*keys, *inputs))
    recording.emit(Op("lookup", function, FLOAT32, tuple(out.view for out in outputs), views))


def _constant(values: np.ndarray, beside: Tensor) -> Tensor:
    return wrap(recording.constant(beside.view.buffer.backend, values))


def _broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    return wrap(tensor.view.broadcast(shape))
