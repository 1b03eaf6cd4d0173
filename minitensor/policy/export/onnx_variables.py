"""A trace's variables as ONNX values, which never change.

Each write makes a new value, and every element of a variable notes which value holds it, and where. So a
write adds no node, and a read costs only as much as its view, however long a buffer it is a slice of.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.backends.memory import Buffer, Shape, View, row_major_strides
from minitensor.policy.export.onnx_graph import Graph
from minitensor.policy.export.onnx_layout import picked
from minitensor.policy.trace import is_variable, values

# For each element: the number of the value that holds it, and its flat position in a row of that value.
_SOURCE = np.dtype([("value", np.int32), ("position", np.int32)])
_MOST_BLOCKS = 16  # that a read joins, for each value that it draws on


class _Value(NamedTuple):
    name: str  # of a node's output, (batch, *shape)
    shape: Shape
    fill: float | None  # the number that all of it is, if that is known


def _cuts(sources: Array) -> list[list[int]]:
    """Along each axis, the places where one value gives way to another."""
    cuts = []
    for axis in range(sources.ndim):
        others = tuple(other for other in range(sources.ndim) if other != axis)
        changes = np.diff(sources["value"], axis=axis).any(axis=others)
        cuts.append((np.flatnonzero(changes) + 1).tolist())
    return cuts


def _is_fragmented(sources: Array) -> bool:
    blocks = math.prod(len(cuts) + 1 for cuts in _cuts(sources))
    return blocks > _MOST_BLOCKS and blocks > _MOST_BLOCKS * len(np.unique(sources["value"]))


def _whole_buffer(part: View) -> View:
    """All of a buffer, in the axes that the strides of a part of it suggest."""
    shape = []
    size = part.buffer.size
    strides = [abs(stride) for length, stride in zip(part.shape, part.strides, strict=True) if length > 1]
    for stride in [*sorted(strides, reverse=True), 1]:
        block = math.gcd(size, stride)
        shape.append(size // block)
        size = block
    return View(part.buffer, tuple(shape), row_major_strides(tuple(shape)))


class Variables:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: list[_Value] = []
        self._sources: dict[Buffer, Array] = {}
        self._latest_write: dict[Buffer, View] = {}

    def _sources_of(self, view: View) -> Array:
        """A NumPy view, of the view's shape."""
        if view.buffer not in self._sources:
            self._sources[view.buffer] = np.zeros(view.buffer.size, _SOURCE)
        width = _SOURCE.itemsize
        strides = [stride * width for stride in view.strides]
        return np.ndarray(view.shape, _SOURCE, self._sources[view.buffer], view.offset * width, strides)

    def write(self, view: View, x: str, shape: Shape | None = None) -> None:
        """`x` is (batch, *shape), with the view's elements in order. `shape` is the view's by default."""
        value = _Value(x, view.shape if shape is None else shape, None)
        self._note(view, value, np.arange(view.size).reshape(view.shape))

    def write_broadcast(self, view: View, x: str, shape: Shape, fill: float | None) -> None:
        """`x` is (batch, *shape), and `shape` broadcasts to the view's."""
        self._note(view, _Value(x, shape, fill), np.arange(math.prod(shape)).reshape(shape))

    def _note(self, view: View, value: _Value, positions: Array) -> None:
        sources = self._sources_of(view)
        sources["value"] = len(self._values)
        sources["position"] = positions
        self._values.append(value)
        self._latest_write[view.buffer] = view

    def release(self, buffer: Buffer) -> None:
        """Forget a variable that no later op needs."""
        self._sources.pop(buffer, None)

    def read(self, view: View, shape: Shape | None = None) -> str:
        """(batch, *shape) for a variable, and (*shape) for a constant. `shape` is the view's by default."""
        shape = view.shape if shape is None else shape
        if not is_variable(view):
            return self._graph.constant(values(view).reshape(shape))
        sources = self._sources_of(view)
        if _is_fragmented(sources):  # as the windows of a padded image are: join the image first
            whole = _whole_buffer(self._latest_write[view.buffer])
            all_sources = self._sources_of(whole)
            join = self._gathered if _is_fragmented(all_sources) else self._concatenated
            self.write(whole, join(all_sources))
        return self._graph.reshaped(self._concatenated(sources), view.shape, shape)

    def read_batch(self, view: View) -> str:
        """(batch, *shape), for a constant too."""
        return self.read(view) if is_variable(view) else self._graph.expanded(self.read(view), view.shape)

    def _concatenated(self, sources: Array) -> str:
        for axis, cuts in enumerate(_cuts(sources)):
            if cuts:
                spans = pairwise([0, *cuts, sources.shape[axis]])
                blocks = [sources[(slice(None),) * axis + (slice(*span),)] for span in spans]
                return self._graph.add("Concat", *map(self._concatenated, blocks), axis=axis + 1)
        value = self._values[sources["value"].flat[0]]
        return picked(self._graph, value.name, value.shape, sources["position"])

    def _gathered(self, sources: Array) -> str:
        """The general way: lay the values end to end, and pick each element by its own index."""
        numbers, which = np.unique(sources["value"], return_inverse=True)
        parts = [self._values[number] for number in numbers]
        sizes = [math.prod(part.shape) for part in parts]
        rows = [self._graph.reshaped(part.name, part.shape, (math.prod(part.shape),)) for part in parts]
        starts = np.cumsum([0, *sizes])
        positions = starts[which].reshape(sources.shape) + sources["position"]
        return picked(self._graph, self._graph.add("Concat", *rows, axis=1), (sum(sizes),), positions)

    def axis_order(self, view: View) -> list[int]:
        """The order of the view's axes in the value that holds it. Reading it so takes no Transpose."""
        positions = self._sources_of(view)["position"]
        first = int(positions.flat[0])

        def stride(axis: int) -> int:
            second = tuple(min(1, length - 1) if at == axis else 0 for at, length in enumerate(view.shape))
            return abs(int(positions[second]) - first)

        return sorted(range(len(view.shape)), key=stride, reverse=True)

    def is_filled_with(self, view: View, number: float) -> Array:
        """For each element, whether it is known to be that number."""
        held_by = self._sources_of(view)["value"]
        return np.isin(held_by, [at for at in np.unique(held_by) if self._values[at].fill == number])
