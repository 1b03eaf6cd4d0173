"""ONNX has no strides. This rearranges a value with Reshape, Slice, Transpose and Expand instead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minitensor.backends.dtypes import INT64, Array
from minitensor.backends.memory import Shape
from minitensor.policy.export.onnx_graph import Graph, integers


class _Axis(NamedTuple):
    length: int
    stride: int


def positions_of(shape: Shape, strides: Sequence[int], offset: int) -> Array:
    """Where each element of a view lies."""
    positions = np.array(offset, INT64)
    for length, stride in zip(shape, strides, strict=True):
        positions = np.add.outer(positions, np.arange(length) * stride)
    return positions


def _axes_of(positions: Array) -> list[_Axis] | None:
    """The axes of a view that has these positions in this order, if there is one."""
    axes: list[_Axis] = []
    starts = positions.ravel()
    while len(starts) > 1:
        # The innermost axis ends where the step first changes.
        steps = np.diff(starts)
        changes = np.flatnonzero(steps != steps[0])
        length = int(changes[0]) + 1 if len(changes) else len(starts)
        if len(starts) % length or (np.diff(starts.reshape(-1, length)) != steps[0]).any():
            return None
        axes.insert(0, _Axis(length, int(steps[0])))
        starts = starts[::length]
    return axes


def _indices(size: int, axes: Sequence[_Axis], offset: int) -> list[tuple[int, Array]]:
    """Cut a flat array into axes that a view indexes one by one: the length of each, and its index.

    The view's `axes` come widest stride first. Those that overlap, as windows do, share one index.
    """
    result = []
    group: list[_Axis] = []
    for at, axis in enumerate(axes):
        group.append(axis)
        block = math.gcd(size, *(member.stride for member in group))  # the elements in one step of the index
        spans = [(inner.length - 1) * inner.stride for inner in axes[at + 1 :]]
        lowest = offset % block + sum(span for span in spans if span < 0)
        highest = offset % block + sum(span for span in spans if span > 0)
        if lowest >= 0 and highest < block:
            lengths, strides = zip(*group, strict=True)
            result.append((size // block, positions_of(lengths, strides, offset) // block))
            size = block
            offset %= block
            group = []
    if size > 1:
        result.append((size, np.array([offset])))
    return result


def _indexed(graph: Graph, x: str, axis: int, length: int, index: Array) -> str:
    """`x[index]` along one axis. Only overlapping windows need a Gather."""
    if index.ndim > 1:
        return graph.add("Gather", x, index.ravel().astype(np.int32), axis=axis)
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    if len(index) == length and step == 1:
        return x
    stop = index[-1] + step if index[-1] + step >= 0 else -length - 1
    return graph.add("Slice", x, *(integers([number]) for number in (index[0], stop, axis, step)))


def picked(graph: Graph, x: str, shape: Shape, positions: Array) -> str:
    """(batch, *positions.shape): the elements at those flat positions in each row of x, (batch, *shape)."""
    size = math.prod(shape)
    axes = _axes_of(positions)
    if axes is None:
        return graph.add("Gather", graph.reshaped(x, shape, (size,)), positions.astype(np.int32), axis=1)

    # 1. Take the elements, in the order in which they lie in x.
    moving = [at for at, axis in enumerate(axes) if axis.stride]
    in_memory = sorted(moving, key=lambda at: -abs(axes[at].stride))
    indices = _indices(size, [axes[at] for at in in_memory], int(positions.flat[0]))
    if any(not np.array_equal(index.ravel(), np.arange(length)) for length, index in indices):
        x = graph.reshaped(x, shape, tuple(length for length, _ in indices))
        for at, (length, index) in enumerate(indices):
            x = _indexed(graph, x, at + 1, length, index)
        shape = tuple(index.size for _, index in indices)

    # 2. Put the axes in the order that is wanted.
    if in_memory != moving:
        x = graph.reshaped(x, shape, tuple(axes[at].length for at in in_memory))
        x = graph.transposed(x, [in_memory.index(at) for at in moving])
        shape = tuple(axes[at].length for at in moving)

    # 3. Repeat along the axes that have no stride.
    if len(moving) < len(axes):
        x = graph.reshaped(x, shape, tuple(axis.length if axis.stride else 1 for axis in axes))
        shape = tuple(axis.length for axis in axes)
        x = graph.expanded(x, shape)
    return graph.reshaped(x, shape, positions.shape)
