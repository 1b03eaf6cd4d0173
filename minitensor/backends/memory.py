"""Buffers, and strided views of them. Nothing here reads or writes an element."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array, DType

if TYPE_CHECKING:
    from minitensor.backends.base import Backend

Shape = tuple[int, ...]

# Images are (N, C, H, W) to the user, and kernels prefer (N, H, W, C). These orders of axes convert.
CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)

_NO_SOURCES: Mapping[int, int] = {}


class RunCount:
    """How many times a recording has been replayed."""

    runs = 0


class Buffer:
    """A flat run of elements on one backend.

    A buffer made while recording is an intermediate: `owner` identifies that recording, and
    `memory` stays empty until the Program is built.
    """

    __slots__ = ("backend", "dtype", "memory", "owner", "replays", "size", "sources", "version", "write_flag")

    version: int  # counts assignments, so a layer can tell that what it kept has changed
    replays: tuple[RunCount, ...]  # the run counts of the recordings that assign to it
    write_flag: View | None  # only on a gradient: a scalar that every assignment sets to 1
    sources: Mapping[int, int]  # by layer, the latest forward pass that it comes from. Never changed in place

    def __init__(
        self, backend: Backend, size: int, dtype: DType, owner: object = None, memory: Any = None
    ) -> None:
        self.backend = backend
        self.size = size
        self.dtype = dtype
        self.owner = owner
        if owner is None and memory is None:
            memory = backend.allocate(self.nbytes)
        self.memory: Any = memory
        self.version = 0
        self.replays = ()
        self.write_flag = None
        self.sources = _NO_SOURCES

    @property
    def writes(self) -> int:
        """A count that rises with every assignment, those of replays included."""
        writes = self.version
        for count in self.replays:
            writes += count.runs
        return writes

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def row_major_strides(shape: Shape) -> Shape:
    strides = []
    step = 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def _in_bytes(strides: Shape, width: int) -> Shape:
    return tuple(stride * width for stride in strides)


class _ViewFields(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0


class View(_ViewFields):
    """Element `index` lies at `offset + dot(index, strides)` in the buffer, counted in elements."""

    array: Array | None = None  # see `keep_array`

    @staticmethod
    def new(backend: Backend, shape: Shape, dtype: DType, owner: object = None) -> View:
        return View(Buffer(backend, math.prod(shape), dtype, owner), shape, row_major_strides(shape))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return self.size <= 1 or self.collapsed().strides == (1,)

    @property
    def channels_last(self) -> bool:
        """Whether it is a batch of images, (N, C, H, W), in which a pixel's channels lie closest together."""
        if len(self.shape) != 4 or self.shape[1] < 2:
            return False
        pixel_strides = [abs(self.strides[axis]) for axis in (2, 3) if self.shape[axis] > 1]
        return 0 < self.strides[1] < min(pixel_strides, default=0)

    def over(self, memory: Array) -> Array:
        """This view as a NumPy array, given its buffer's bytes."""
        buffer, shape, strides, offset = self
        width = buffer.dtype.itemsize
        return np.ndarray(shape, buffer.dtype, memory, offset * width, _in_bytes(strides, width))

    def keep_array(self) -> Array | None:
        """Set and return `array`: this view in NumPy, if its values are on the host and of no recording."""
        buffer = self.buffer
        if buffer.owner is None and buffer.backend.is_host:
            self.array = self.over(buffer.memory)
        return self.array

    def __getstate__(self) -> None:
        """A deep copy has other memory, so it must not take `array` along."""

    def collapsed(self) -> View:
        """The same elements in the same order, in as few dimensions as possible (at least one)."""
        shape: list[int] = []
        strides: list[int] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 1:
                continue
            if shape and strides[-1] == length * stride:
                shape[-1] *= length
                strides[-1] = stride
            else:
                shape.append(length)
                strides.append(stride)
        return View(self.buffer, tuple(shape) or (1,), tuple(strides) or (1,), self.offset)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements under another shape, or None where that takes a copy."""
        if shape == self.shape:
            return self
        if self.size == 0:
            return View(self.buffer, shape, row_major_strides(shape))
        runs = self.collapsed()
        lengths = list(runs.shape)
        steps = list(runs.strides)
        strides = []
        for length in reversed(shape):  # each new dimension is cut from the innermost run left
            if lengths[-1] == 1 and len(lengths) > 1:
                del lengths[-1], steps[-1]
            if lengths[-1] % length:
                return None
            strides.append(steps[-1])
            lengths[-1] //= length
            steps[-1] *= length
        return View(self.buffer, shape, tuple(reversed(strides)), self.offset)

    def permuted(self, axes: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in axes)
        return View(self.buffer, shape, tuple(self.strides[axis] for axis in axes), self.offset)

    def transposed(self) -> View:
        """The view with its axes reversed."""
        buffer, shape, strides, offset = self
        view = tuple.__new__(View, (buffer, shape[::-1], strides[::-1], offset))  # faster than View(...)
        if self.array is not None:
            view.array = self.array.T
        return view

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0 or any(old not in (1, new) for old, new in zip(self.shape, shape[added:], strict=True)):
            raise ValueError(f"shape {self.shape} does not broadcast to {shape}")
        kept = (0 if length == 1 else step for length, step in zip(self.shape, self.strides, strict=True))
        return View(self.buffer, shape, (0,) * added + tuple(kept), self.offset)

    def sliced(self, items: Sequence[int | slice | None]) -> View:
        """NumPy's basic indexing. Dimensions past the last item are kept whole."""
        shape: list[int] = []
        strides: list[int] = []
        offset = self.offset
        axis = 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            length = self.shape[axis]
            stride = self.strides[axis]
            if isinstance(item, slice):
                positions = range(length)[item]
                shape.append(len(positions))
                strides.append(stride * positions.step)
                offset += stride * positions.start
            elif -length <= item < length:
                offset += stride * (item % length)
            else:
                raise IndexError(f"index {item} is out of range for axis {axis} of shape {self.shape}")
            axis += 1
        whole_shape = (*shape, *self.shape[axis:])
        if 0 in whole_shape:
            offset = 0  # an empty slice may start outside the buffer
        return View(self.buffer, whole_shape, (*strides, *self.strides[axis:]), offset)
