"""The nodes and constants of an ONNX graph, as it is built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import INT64, Array, DType
from minitensor.backends.memory import Shape


def integers(numbers: Sequence[int]) -> Array:
    """A shape or a list of axes, as a node takes it."""
    return np.array(numbers, INT64)


class Graph:
    """A value is known by its name. The graph's own names start with a slash, which no input's does.

    In `reshaped`, `transposed` and `expanded`, a value is (batch, *shape), and the batch is not counted.
    """

    def __init__(self, onnx: Any) -> None:
        self._onnx = onnx
        self._nodes: dict[tuple[Any, ...], Any] = {}  # by what each computes, so that none is made twice
        self._constants: dict[tuple[Any, ...], Any] = {}
        self._before_reshape: dict[str, tuple[str, Shape]] = {}
        self.batch: str | Array = integers([1])  # the batch's size

    def add(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """A node, whose inputs are the names of values, or arrays."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        key = (kind, name, repr(attributes), *names)
        if key not in self._nodes:
            output = name or f"/{kind}{len(self._nodes)}"
            self._nodes[key] = self._onnx.helper.make_node(kind, names, [output], **attributes)
        return str(self._nodes[key].output[0])

    def constant(self, values: Any) -> str:
        array = np.asarray(values)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"/constant{len(self._constants)}"
            self._constants[key] = self._onnx.numpy_helper.from_array(array, name)
        return str(self._constants[key].name)

    def type_code(self, dtype: DType) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def cast(self, x: str, old: DType, new: DType) -> str:
        return x if old == new else self.add("Cast", x, to=self.type_code(new))

    def reshaped(self, x: str, old: Shape, new: Shape) -> str:
        x, old = self._before_reshape.get(x, (x, old))  # two reshapes in a row are one
        if old == new:
            return x
        result = self.add("Reshape", x, integers([0, *new]))  # 0 keeps the batch
        self._before_reshape[result] = x, old
        return result

    def transposed(self, x: str, axes: Sequence[int]) -> str:
        if list(axes) == sorted(axes):
            return x
        return self.add("Transpose", x, perm=[0, *(axis + 1 for axis in axes)])

    def expanded(self, x: str, shape: Shape) -> str:
        """`x`, which may have no batch axis, broadcast to (batch, *shape)."""
        return self.add("Expand", x, self.add("Concat", self.batch, integers(shape), axis=0))

    def leading_to(self, outputs: Sequence[str]) -> tuple[list[Any], list[Any]]:
        """The nodes and the constants that the outputs need."""
        needed = set(outputs)
        nodes = []
        for node in reversed(self._nodes.values()):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        return nodes[::-1], [constant for constant in self._constants.values() if constant.name in needed]
