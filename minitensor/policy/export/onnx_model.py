"""A policy as an ONNX model: a batched input for each field of the observation, and the output `action`."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import ops, selection
from minitensor.backends.dtypes import BOOL, FLOAT32, INT64, Array, DType
from minitensor.backends.memory import Buffer, Shape, View
from minitensor.backends.ops import Op
from minitensor.checks import needs_extra
from minitensor.policy.export import standalone
from minitensor.policy.policy import Policy
from minitensor.policy.trace import flat, is_variable, is_whole, record, values

OPSET, IR_VERSION = 17, 8  # old enough for the runtimes that robots have

# The map functions that ONNX has, under another name or capitalised.
_RENAMED = {"negative": "Neg", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}
_RENAMED |= {"minimum": "Min", "maximum": "Max", "less_equal": "LessOrEqual", "copy": "Identity"}


def _positions(view: View) -> Array:
    """Where each of its elements lies in its buffer."""
    positions = np.array(view.offset, np.int32)
    for length, stride in zip(view.shape, view.strides, strict=True):
        positions = np.add.outer(positions, (np.arange(length) * stride).astype(np.int32))
    return positions


class _Graph:
    """An ONNX value never changes, so each write to a variable makes a new value, of shape (batch, ...).

    The graph's own names start with a slash, which no field's does.
    """

    def __init__(self, onnx: Any, int8: bool) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._onnx = onnx
        self._int8 = int8
        self._latest: dict[Buffer, tuple[str, Shape]] = {}  # a variable's value, and the shape of a row of it
        # For a variable that was written in parts: those with their sizes, and where each element lies.
        self._patches: dict[Buffer, tuple[list[tuple[str, int]], Array]] = {}
        self._constants_read: dict[View, str] = {}
        self._weights: dict[View, str] = {}  # made from int8
        self._batch = ""  # the value that holds the batch's size

    def add(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """A node, whose inputs are the names of values, or arrays."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = name or f"/{kind}{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(kind, names, [name], **attributes))
        return name

    def _constant(self, array: Any) -> str:
        name = f"/constant{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.asarray(array), name))
        return name

    def _code(self, dtype: DType) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def port(self, name: str, view: View) -> Any:
        return self._onnx.helper.make_tensor_value_info(
            name, self._code(view.dtype), ["batch", *view.shape[1:]]
        )

    def _cast(self, x: str, old: DType, new: DType) -> str:
        return x if old == new else self.add("Cast", x, to=self._code(new))

    def _reshaped(self, x: str, old: Shape, new: Shape) -> str:
        return x if old == new else self.add("Reshape", x, np.array([0, *new], INT64))  # 0 keeps the batch

    def _expanded(self, x: str, shape: Shape) -> str:
        return self.add("Expand", x, self.add("Concat", self._batch, np.array(shape, INT64), axis=0))

    # Views

    def feed(self, name: str, view: View) -> None:
        self._latest[view.buffer] = name, view.shape[1:]
        self._batch = self._batch or self.add("Shape", name, end=1)

    def read(self, view: View) -> str:
        """(batch, *shape) for a variable, and (*shape) for a constant."""
        if not is_variable(view):
            if view not in self._constants_read:
                self._constants_read[view] = self._constant(values(view))
            return self._constants_read[view]
        if view.buffer in self._patches:
            parts, picks = self._patches.pop(view.buffer)
            joined = self.add("Concat", *(name for name, _ in parts), axis=1)
            self._latest[view.buffer] = self.add("Gather", joined, picks, axis=1), picks.shape
        if is_whole(view):
            return self._reshaped(*self._latest[view.buffer], view.shape)
        return self.add("Gather", self.read(flat(view.buffer)), _positions(view), axis=1)

    def _read_batch(self, view: View) -> str:
        return self.read(view) if is_variable(view) else self._expanded(self.read(view), view.shape)

    def _write(self, view: View, x: str) -> None:
        """A write to part of a variable waits for the next read, which picks from old and new values."""
        buffer = view.buffer
        if is_whole(view):
            self._patches.pop(buffer, None)
            self._latest[buffer] = x, view.shape
            return
        if buffer not in self._patches:
            old = self.read(flat(buffer))
            self._patches[buffer] = [(old, buffer.size)], np.arange(buffer.size, dtype=np.int32)
        parts, picks = self._patches[buffer]
        picks[_positions(view).ravel()] = sum(size for _, size in parts) + np.arange(view.size)
        parts.append((self._reshaped(x, view.shape, (view.size,)), view.size))

    # Ops

    def apply(self, op: Op) -> None:
        kinds = {"map": self._map, "matmul": self._matmul, "reduce": self._reduce}
        kinds |= {"gather": self._gather, "scatter": self._scatter}
        self._write(op.outputs[0], kinds[op.kind](op))

    def _matmul(self, op: Op) -> str:
        _, a, b = op.views()
        weight = standalone.weight_of(op)
        if weight is None or not self._int8:
            return self.add("MatMul", self.read(a), self.read(b))
        if weight not in self._weights:
            whole, scales = standalone.in_int8(weight)
            self._weights[weight] = self.add(
                "Mul", self.add("Cast", whole, to=self._code(op.dtype)), scales[:, None]
            )
        if is_variable(a):
            return self.add("MatMul", self.read(a), self.add("Transpose", self._weights[weight]))
        return self.add("MatMul", self._weights[weight], self.read(b))

    def _reduce(self, op: Op) -> str:
        _, source = op.views()
        x = self.read(source)  # (batch, outer, n, inner)
        if op.function == "sum":
            return self.add("ReduceSum", x, np.array([2], INT64), keepdims=0)
        if op.function.startswith("arg"):
            return self.add(f"Arg{op.function[3:].capitalize()}", x, axis=2, keepdims=0)
        return self.add(f"Reduce{op.function.capitalize()}", x, axes=[2], keepdims=0)

    def _index_of_each(self, index: View, width: int) -> str:
        """(batch, n, width): a row's index, repeated for each of its elements."""
        return self._expanded(self.read(index.sliced([slice(None), None])), (index.size, width))

    def _gather(self, op: Op) -> str:
        _, table, index = op.views()
        if not is_variable(table):
            return self.add("Gather", self.read(table), self.read(index), axis=0)
        return self.add(
            "GatherElements", self.read(table), self._index_of_each(index, table.shape[1]), axis=1
        )

    def _scatter(self, op: Op) -> str:
        table, rows, index = op.views()
        inputs = self.read(table), self._index_of_each(index, table.shape[1]), self._read_batch(rows)
        return self.add(
            "ScatterElements", *inputs, axis=1, reduction="add" if op.function == "add" else "none"
        )

    def _map(self, op: Op) -> str:
        (out,) = op.outputs
        are_bools = all(x.dtype == BOOL if isinstance(x, View) else x in (0, 1) for x in op.inputs)
        dtype = BOOL if op.function in ops.BITWISE and are_bools else op.dtype
        operands = []
        is_full = False  # whether an operand has the whole shape of the result
        for x in op.inputs:
            if isinstance(x, View):
                padded = x.sliced([None] * (len(out.shape) - len(x.shape)))
                operands.append(self._cast(self.read(padded), x.dtype, dtype))
                is_full |= is_variable(x) and padded.shape == out.shape
            else:
                with np.errstate(over="ignore"):
                    operands.append(self._constant(np.array(x, dtype)))
        result = self._function(op.function, dtype, *operands)
        result = self._cast(result, BOOL if op.function in ops.COMPARISONS else dtype, out.dtype)
        return result if is_full else self._expanded(result, out.shape)

    def _function(self, function: str, dtype: DType, *x: str) -> str:
        add = self.add
        zero, one = np.array([0, 1], dtype)
        match function:
            case "not_equal":
                return add("Not", add("Equal", *x))
            case "clip":
                return add("Min", add("Max", x[0], x[1]), x[2])
            case "where":
                return add("Where", self._cast(x[0], dtype, BOOL), x[1], x[2])
            case "gate":
                return add("Mul", x[0], self._cast(add("Less", zero, x[1]), BOOL, dtype))
            case "lerp":
                return add("Add", x[0], add("Mul", x[2], add("Sub", x[1], x[0])))
            case "log1p":  # for a small x, x / (u − 1) makes up for the rounding of u = 1 + x
                u = add("Add", x[0], one)
                correction = add("Where", add("Less", x[0], one), add("Div", x[0], add("Sub", u, one)), one)
                return add("Where", add("Equal", u, one), x[0], add("Mul", add("Log", u), correction))
            case "erf" if dtype != FLOAT32:
                return self._erf_series(dtype, x[0])
            case "remainder" | "floor_divide":
                return self._division(function, dtype, *x)
            case "bitwise_and" | "bitwise_or" | "bitwise_xor":
                return self._bitwise(function.removeprefix("bitwise_").capitalize(), dtype, *x)
        return add(_RENAMED.get(function, function.capitalize()), *x)

    def _erf_series(self, dtype: DType, x: str) -> str:
        """onnxruntime has Erf only in float32. This is 2 / √π exp(−x²) (x + 2x³/3 + 4x⁵/15 + ...)."""
        add = self.add
        x = self._function("clip", dtype, x, self._constant(-6.0), self._constant(6.0))  # erf(6) rounds to 1
        square = add("Mul", x, x)
        total = x
        for n in range(201, 1, -2):  # Horner's rule, on enough terms for x = 6
            total = add("Add", x, add("Mul", add("Mul", total, square), 2 / n))
        return add("Mul", add("Mul", total, add("Exp", add("Neg", square))), 2 / np.sqrt(np.pi))

    def _division(self, function: str, dtype: DType, a: str, b: str) -> str:
        """As in NumPy, a remainder has the divisor's sign, and an integer divided by 0 gives 0."""
        add = self.add
        zero, one = np.array([0, 1], dtype)
        by_zero = add("Equal", b, zero)
        if dtype.kind == "f":
            rest = add("Mod", a, b, fmod=1)
            signs_differ = add("Less", add("Mul", rest, add("Sign", b)), zero)
            rest = add("Where", signs_differ, add("Add", rest, b), rest)
            if function == "remainder":
                return rest
            return add("Where", by_zero, add("Div", a, b), add("Round", add("Div", add("Sub", a, rest), b)))
        b = add("Where", by_zero, one, b)
        rest = add("Mod", a, b)
        return (
            rest
            if function == "remainder"
            else add("Where", by_zero, zero, add("Div", add("Sub", a, rest), b))
        )

    def _bitwise(self, kind: str, dtype: DType, a: str, b: str) -> str:
        """This opset has them only for booleans, so an integer is taken apart into its 64 bits."""
        if dtype == BOOL:
            return self.add(kind, a, b)
        unsigned = np.dtype(np.uint64)
        places = np.arange(64, dtype=unsigned)

        def bits(x: str) -> str:
            column = self.add("Unsqueeze", self._cast(x, dtype, unsigned), np.array([-1], INT64))
            shifted = self.add("BitShift", column, places, direction="RIGHT")
            return self._cast(self.add("Mod", shifted, np.uint64(2)), unsigned, BOOL)

        combined = self._cast(self.add(kind, bits(a), bits(b)), BOOL, dtype)
        return self.add("MatMul", combined, (2**places).view(dtype))


def render(policy: Policy, name: str, env_name: str, int8: bool = False) -> bytes:
    onnx = needs_extra("onnx", "onnx", "exporting to ONNX")
    standalone.check_exportable(policy)
    fields = standalone.fields_of(policy)
    rows = [(tuple(leaf.shape), INT64 if leaf.categories else FLOAT32) for leaf in fields.values()]
    with selection.using(selection.named("numpy")):
        trace = record(lambda *parts: standalone.act(policy, parts)[:1], *rows)

    graph = _Graph(onnx, int8)
    for field, view in zip(fields, trace.inputs, strict=True):
        graph.feed(field, view)
    for op in trace.ops:
        graph.apply(op)
    (action,) = trace.outputs
    graph.add("Identity", graph.read(action.sliced([0])), name="action")

    inputs = list(map(graph.port, fields, trace.inputs))
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, name, inputs, [graph.port("action", action)], graph.constants),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="minitensor",
    )
    onnx.helper.set_model_props(model, {"format": str(state.FORMAT_VERSION), "environment": env_name})
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())
