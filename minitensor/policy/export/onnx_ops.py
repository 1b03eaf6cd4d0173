"""Each op of a trace as ONNX nodes, which work on a batch of rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import dtypes, ops
from minitensor.backends.dtypes import BOOL, FLOAT32, Array
from minitensor.backends.memory import Shape, View
from minitensor.backends.ops import Op
from minitensor.policy.export import weights
from minitensor.policy.export.onnx_functions import map_function
from minitensor.policy.export.onnx_graph import Graph, integers
from minitensor.policy.export.onnx_variables import Variables
from minitensor.policy.trace import is_variable, values


class _Sliding(NamedTuple):
    """Images, and how windows slide over them."""

    images: View  # (p, g, channels, height, width)
    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]


def _sliding(windows: View) -> _Sliding | None:
    """The images under windows of shape (g, p, q, r, i, j, k), if their strides are a convolution's."""
    g, p, q, r, i, j, k = windows.shape
    # An axis of length 1 never uses its stride.
    steps = [step if length > 1 else 0 for length, step in zip(windows.shape, windows.strides, strict=True)]
    group_step, image_step, q_step, r_step, i_step, j_step, channel_step = steps
    if any(length > 1 and step <= 0 for length, step in zip((q, r, i, j), steps[2:6], strict=True)):
        return None
    row_step = math.gcd(q_step, i_step) or 1
    column_step = math.gcd(r_step, j_step) or 1
    height = ((q - 1) * q_step + (i - 1) * i_step) // row_step + 1
    width = ((r - 1) * r_step + (j - 1) * j_step) // column_step + 1
    strides = (image_step, group_step, channel_step, row_step, column_step)
    images = View(windows.buffer, (p, g, k, height, width), strides, windows.offset)
    if images.size > windows.buffer.size:
        return None
    return _Sliding(
        images,
        kernel_shape=[i, j],
        strides=[q_step // row_step or 1, r_step // column_step or 1],
        dilations=[i_step // row_step or 1, j_step // column_step or 1],
    )


def _margins(is_padding: Array, most: int) -> tuple[int, int]:
    """How many of the first, and of the last, rows or columns are padding. At least one row is left."""
    return min(int(is_padding.argmin()), most), min(int(is_padding[::-1].argmin()), most)


def _without_repeats(view: View) -> View:
    """A broadcast axis gets length 1."""
    return view.sliced([slice(None) if stride else slice(1) for stride in view.strides])


class Translator:
    def __init__(self, graph: Graph, variables: Variables, int8: bool) -> None:
        self._graph = graph
        self._variables = variables
        self._int8 = int8
        self._weights: dict[tuple[View, Shape, Shape], str] = {}

    def apply(self, op: Op) -> None:
        kinds = {"map": self._map, "matmul": self._product, "conv": self._product, "pool": self._pool}
        kinds |= {"reduce": self._reduce, "gather": self._gather, "scatter": self._scatter}
        kinds[op.kind](op)

    # Elementwise ops

    def _map(self, op: Op) -> None:
        graph = self._graph
        (out,) = op.outputs
        # The work is done in the layout of the largest variable, so that images stay channels-first.
        sources = [x.broadcast(out.shape) for x in op.inputs if isinstance(x, View) and is_variable(x)]
        largest = max(sources, key=lambda view: _without_repeats(view).size, default=None)
        order = self._variables.axis_order(largest) if largest else list(range(len(out.shape)))

        def arranged(view: View) -> View:
            ordered = view.broadcast(out.shape).permuted(order)
            return ordered.sliced([slice(None) if length > 1 else 0 for length in ordered.shape])

        inputs = [_without_repeats(arranged(x)) if isinstance(x, View) else x for x in op.inputs]
        result = self._elementwise(op._replace(inputs=tuple(inputs)))
        shape = np.broadcast_shapes(*(x.shape for x in inputs if isinstance(x, View)))
        if not sources:
            result = graph.expanded(result, shape)
        fill = inputs[0] if op.function == "copy" and not isinstance(inputs[0], View) else None
        self._variables.write_broadcast(arranged(out), result, shape, fill)

    def _elementwise(self, op: Op) -> str:
        graph = self._graph
        (out,) = op.outputs
        first, last = op.inputs[0], op.inputs[-1]
        dtype = op.dtype
        are_bools = all(x.dtype == BOOL if isinstance(x, View) else x in (0, 1) for x in op.inputs)
        if op.function in ops.BITWISE and are_bools:
            dtype = BOOL
        if op.function == "copy" and isinstance(first, View) and dtype == dtypes.arithmetic(first.dtype):
            dtype = first.dtype  # widening it first would change nothing
        operands = []
        for x in op.inputs:
            if isinstance(x, View):
                operands.append(graph.cast(self._variables.read(x), x.dtype, dtype))
            else:
                with np.errstate(over="ignore"):
                    operands.append(graph.constant(np.array(x, dtype)))
        if op.function == "copy":
            result = operands[0]
        elif op.function == "maximum" and last == 0 and dtype.kind == "f":
            result = graph.add("Relu", operands[0])  # which runtimes fuse with a product
        else:
            result = map_function(graph, op.function, dtype, *operands)
        return graph.cast(result, BOOL if op.function in ops.COMPARISONS else dtype, out.dtype)

    # Products and pooling

    def _product(self, op: Op) -> None:
        product = weights.product_of(op)
        # onnxruntime has Conv only in float32.
        is_convolution = op.kind == "conv" and op.dtype == FLOAT32 and not is_variable(product.b)
        sliding = _sliding(product.a) if is_convolution else None
        if sliding:
            self._convolution(product, sliding)
        else:
            self._matmul(product)

    def _matmul(self, product: weights.Product) -> None:
        """The general way, which copies overlapping windows."""
        graph = self._graph
        out, a, b = product
        groups, n = b.shape[0], b.shape[-1]
        rows = math.prod(a.shape[1:4])
        terms = math.prod(a.shape[4:])
        is_one_weight = groups == 1 and not is_variable(b)
        if not is_one_weight:
            leading: Shape = (groups, rows)
        else:
            leading = (rows,) if rows > 1 else ()
        left = graph.cast(self._variables.read(a, (*leading, terms)), a.dtype, out.dtype)
        if is_variable(b):
            right = self._variables.read(b, (groups, terms, n))
        else:
            right = self._weight(b, (0, 1, 2, 3, 4), (terms, n) if is_one_weight else (groups, terms, n))
        self._variables.write(out, graph.add("MatMul", left, right), (*leading, n))

    def _convolution(self, product: weights.Product, sliding: _Sliding) -> None:
        out, _, b = product
        g, i, j, k, n = b.shape
        images, attributes = self._images(sliding, padding=0)
        images = self._graph.cast(images, sliding.images.dtype, out.dtype)
        filters = self._weight(b, (0, 4, 3, 1, 2), (g * n, k, i, j))
        self._write_images(out, self._graph.add("Conv", images, filters, group=g, **attributes))

    def _pool(self, op: Op) -> None:
        out, windows = op.views()
        sliding = _sliding(windows.sliced([None]))
        if sliding:
            images, attributes = self._images(sliding, padding=-math.inf)
            self._write_images(out.sliced([None]), self._graph.add("MaxPool", images, **attributes))
        else:
            largest = self._graph.add("ReduceMax", self._variables.read(windows), axes=[4, 5], keepdims=0)
            self._variables.write(out, largest)

    def _weight(self, weight: View, axes: Shape, shape: Shape) -> str:
        """The weight with its axes in another order, and then reshaped."""
        graph = self._graph
        key = weight, axes, shape
        if key in self._weights:
            return self._weights[key]
        if self._int8:
            whole, scales = weights.in_int8(weight)
            unscaled = graph.cast(graph.constant(whole.transpose(axes)), whole.dtype, weight.dtype)
            scaled = graph.add("Mul", unscaled, scales.transpose(axes))
            self._weights[key] = graph.add("Reshape", scaled, integers(shape))
        else:
            self._weights[key] = graph.constant(values(weight).transpose(axes).reshape(shape))
        return self._weights[key]

    def _images(self, sliding: _Sliding, padding: float) -> tuple[str, dict[str, Any]]:
        """(batch · p, g · channels, height, width) without its padding, and the node's attributes."""
        images, kernel_shape, strides, dilations = sliding
        is_padding = self._variables.is_filled_with(images, padding)
        # A MaxPool's padding must be smaller than its kernel.
        most = [size - 1 if padding else max(images.shape) for size in kernel_shape]
        top, bottom = _margins(np.all(is_padding, axis=(0, 1, 2, 4)), most[0])
        left, right = _margins(np.all(is_padding, axis=(0, 1, 2, 3)), most[1])
        p, g, channels, height, width = images.shape
        inside = images.sliced([slice(None)] * 3 + [slice(top, height - bottom), slice(left, width - right)])
        shape = (g * channels, *inside.shape[3:])
        x = self._variables.read(inside, shape if p == 1 else (p, *shape))
        if p > 1:
            x = self._graph.add("Reshape", x, integers([-1, *shape]))
        attributes = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
        return x, attributes | {"pads": [top, left, bottom, right]}

    def _write_images(self, out: View, y: str) -> None:
        """`out` is (g, p, q, r, n), and `y` is (batch · p, g · n, q, r)."""
        g, p, q, r, n = out.shape
        shape: Shape = (g * n, q, r)
        if p > 1:
            shape = (p, *shape)
            y = self._graph.add("Reshape", y, integers([-1, *shape]))
        self._variables.write(out.permuted((1, 0, 4, 2, 3)), y, shape)

    # Reductions and indexing

    def _reduce(self, op: Op) -> None:
        add = self._graph.add
        out, source = op.views()
        x = self._variables.read(source)  # (batch, outer, n, inner)
        if op.function == "sum":
            result = add("ReduceSum", x, integers([2]), keepdims=0)
        elif op.function.startswith("arg"):
            result = add(f"Arg{op.function[3:].capitalize()}", x, axis=2, keepdims=0)
        else:
            result = add(f"Reduce{op.function.capitalize()}", x, axes=[2], keepdims=0)
        self._variables.write(out, result)

    def _index_of_each(self, index: View, width: int) -> str:
        """(batch, n, width): a row's index, repeated for each of its elements."""
        column = self._variables.read(index.sliced([slice(None), None]))
        return self._graph.expanded(column, (index.size, width))

    def _gather(self, op: Op) -> None:
        read = self._variables.read
        out, table, index = op.views()
        if is_variable(table) and is_variable(index):
            each = self._index_of_each(index, table.shape[1])
            result = self._graph.add("GatherElements", read(table), each, axis=1)
        else:
            result = self._graph.add("Gather", read(table), read(index), axis=1 if is_variable(table) else 0)
        self._variables.write(out, result)

    def _scatter(self, op: Op) -> None:
        variables = self._variables
        table, rows, index = op.views()
        inputs = variables.read(table), self._index_of_each(index, table.shape[1]), variables.read_batch(rows)
        reduction = "add" if op.function == "add" else "none"
        variables.write(table, self._graph.add("ScatterElements", *inputs, axis=1, reduction=reduction))
