"""A policy as one C99 header, which includes nothing, links to nothing and allocates nothing."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Sequence
from importlib import resources
from string import Template

import numpy as np

from minitensor import state
from minitensor.backends import ops, selection
from minitensor.backends.dtypes import BOOL, FLOAT32, FLOAT64, Array, DType
from minitensor.backends.memory import Buffer, Shape, View
from minitensor.backends.ops import Op, Operand
from minitensor.policy.export import standalone
from minitensor.policy.policy import Policy
from minitensor.policy.trace import Trace, flat, is_variable, record, values
from minitensor.tensor import Tensor

_TYPES = {"float32": "float", "float64": "double", "int64": "long long", "int32": "long"}
_TYPES |= {"int8": "signed char", "uint8": "unsigned char", "bool": "unsigned char"}

# The map functions that are C expressions. The rest are in maths.h.template, or for integers in the header's.
_EXPRESSIONS = {
    "copy": "a",
    "negative": "-a",
    "abs": "a < 0 ? -a : a",
    "sign": "a > 0 ? 1 : a < 0 ? -1 : a",
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "minimum": "a < b || a != a ? a : b",  # a != a passes a NaN on
    "maximum": "a > b || a != a ? a : b",
    "clip": "a != a ? a : (a > b ? a : b) > c ? c : a > b ? a : b",
    "where": "a != 0 ? b : c",
    "gate": "b > 0 ? a : 0 * a",
    "lerp": "a + c * (b - a)",
    "equal": "a == b",
    "not_equal": "a != b",
    "less": "a < b",
    "less_equal": "a <= b",
    "bitwise_and": "a & b",
    "bitwise_or": "a | b",
    "bitwise_xor": "a ^ b",
}


def _number(value: float, dtype: DType) -> str:
    """Enough digits to bring it back exactly. A denormal would draw a warning from some compilers."""
    if dtype.kind != "f":
        return str(int(value)) if value > -(2**63) else f"({int(value) + 1} - 1)"
    suffix, digits = ("f", 8) if dtype == FLOAT32 else ("", 16)
    limits = np.finfo(dtype)
    if not abs(value) <= float(limits.max):
        return f"({0.0 if math.isnan(value) else math.copysign(1, value)}{suffix} / 0.0{suffix})"
    return f"{0 if abs(value) < float(limits.tiny) else float(dtype.type(value)):.{digits}e}{suffix}"


def _loops(shape: Shape, indices: Sequence[str], *body: str) -> list[str]:
    """`body` in a block, inside a loop for each axis that is longer than 1."""
    axes = zip(indices, shape, strict=True)
    heads = [f"for (long {i} = 0; {i} < {length}; ++{i}) " for i, length in axes if length > 1]
    return ["".join(heads) + "{", *(f"  {line}" for line in body), "}"]


class _Function:
    """The body of the C function: a loop for each op, over static constants and arrays on the stack."""

    def __init__(self, trace: Trace, name: str, int8: bool) -> None:
        self.arrays: list[str] = []  # the definitions of the constants
        self.stack: dict[str, tuple[DType, int]] = {}  # the dtype and length of each local array
        self._name = name
        self._int8 = int8
        self._names = {trace.inputs[0].buffer: "observation"}
        self._weights: dict[View, tuple[str, str]] = {}
        self._place_variables(trace)

    def _place_variables(self, trace: Trace) -> None:
        """A variable takes over an array that no later op needs, so the stack stays small."""
        last_use = {view.buffer: at for at, op in enumerate(trace.ops) for view in op.views()}
        last_use |= {view.buffer: len(trace.ops) for view in trace.outputs}
        busy_until: dict[str, int] = {}
        for at, op in enumerate(trace.ops):
            buffer = op.outputs[0].buffer
            if buffer in self._names:
                continue
            free = [x for x, (dtype, _) in self.stack.items() if dtype == buffer.dtype and busy_until[x] < at]
            array = min(
                free, key=lambda x: abs(self.stack[x][1] - buffer.size), default=f"v{len(self.stack)}"
            )
            length = self.stack[array][1] if free else 0
            self.stack[array] = buffer.dtype, max(length, buffer.size)
            self._names[buffer] = array
            busy_until[array] = last_use[buffer]

    def _define(self, array: Array) -> str:
        name = f"{self._name}_constant{len(self.arrays)}"
        items = ", ".join(_number(value, array.dtype) for value in array.ravel().tolist())
        rows = textwrap.indent(textwrap.fill(items, 98, break_on_hyphens=False), "  ")
        self.arrays.append(f"static const {_TYPES[array.dtype.name]} {name}[{array.size}] = {{\n{rows}\n}};")
        return name

    def _array(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            self._names[buffer] = self._define(values(flat(buffer)))
        return self._names[buffer]

    def element(self, view: View, indices: Sequence[str]) -> str:
        axes = zip(indices, view.shape, view.strides, strict=True)
        terms = [
            i if stride == 1 else f"{i} * {stride}" for i, length, stride in axes if length > 1 and stride
        ]
        if view.offset or not terms:
            terms.append(str(view.offset))
        return f"{self._array(view.buffer)}[{' + '.join(terms)}]"

    def _converted(self, value: str, old: DType, new: DType) -> str:
        if old == new:
            return value
        if new == BOOL:
            return f"({value}) != 0"
        if old.kind == "f" and new.kind != "f":  # a plain cast of a NaN is undefined
            value = f"{self._name}_truncate_{old.name}({value})"
        return f"({_TYPES[new.name]})({value})"

    # Ops

    def lines(self, op: Op) -> list[str]:
        kinds = {"map": self._map, "matmul": self._matmul, "reduce": self._reduce}
        return kinds.get(op.kind, self._move_rows)(op)

    def _map(self, op: Op) -> list[str]:
        (out,) = op.outputs
        indices = [f"i{axis}" for axis in range(len(out.shape))]

        def load(x: Operand) -> str:
            if not isinstance(x, View):
                return _number(x, op.dtype)
            return self._converted(self.element(x.broadcast(out.shape), indices), x.dtype, op.dtype)

        letters = "abc"[: len(op.inputs)]
        operands = ", ".join(f"{letter} = {load(x)}" for letter, x in zip(letters, op.inputs, strict=True))
        call = f"{self._name}_{op.function}_{op.dtype.name}({', '.join(letters)})"
        result = _EXPRESSIONS.get(op.function, call)
        if op.dtype.kind != "f":  # compilers warn of comparing an integer with itself
            result = result.replace(" || a != a", "").replace("a != a ? a : (", "(")
        result = self._converted(result, BOOL if op.function in ops.COMPARISONS else op.dtype, out.dtype)
        body = f"{_TYPES[op.dtype.name]} {operands};", f"{self.element(out, indices)} = {result};"
        return _loops(out.shape, indices, *body)

    def _matmul(self, op: Op) -> list[str]:
        out, a, b = op.views()
        real = _TYPES[op.dtype.name]
        weight = standalone.weight_of(op)
        if weight is None or not self._int8:
            product = f"{self.element(a, 'ik')} * {self.element(b, 'kj')}"
            total = "sum"
        else:
            if weight not in self._weights:
                whole, scales = standalone.in_int8(weight)
                self._weights[weight] = self._define(whole), self._define(scales)
            bytes_name, scales_name = self._weights[weight]
            x, row = (self.element(a, "ik"), "j") if is_variable(a) else (self.element(b, "kj"), "i")
            row = row if weight.shape[0] > 1 else "0"
            product = f"{x} * ({real}){bytes_name}[{row} * {a.shape[1]} + k]"
            total = f"{scales_name}[{row}] * sum"
        summing = f"for (long k = 0; k < {a.shape[1]}; ++k) sum += {product};"
        return _loops(out.shape, "ij", f"{real} sum = 0;", summing, f"{self.element(out, 'ij')} = {total};")

    def _reduce(self, op: Op) -> list[str]:
        out, source = op.views()
        kind = _TYPES[op.dtype.name]
        x = self.element(source, "ikj")
        each = f"for (long k = 0; k < {source.shape[1]}; ++k)"
        if op.function == "sum":
            body = [f"{kind} sum = 0;", f"{each} sum += {x};", f"{self.element(out, 'ij')} = sum;"]
            return _loops(out.shape, "ij", *body)
        is_better = f"{x} {'>' if op.function.endswith('max') else '<'} best"
        if op.dtype.kind == "f":  # the first NaN wins, as in NumPy
            is_better += f" || ({x} != {x} && best == best)"
        position = f"{self.element(out, 'ij')} = {'k' if op.function.startswith('arg') else 'best'};"
        search = f"{each} if (k == 0 || {is_better}) {{ best = {x}; {position} }}"
        return _loops(out.shape, "ij", f"{kind} best = 0;", search)

    def _move_rows(self, op: Op) -> list[str]:
        """A gather or a scatter."""
        if op.kind == "gather":
            rows, table, index = op.views()
        else:
            table, rows, index = op.views()
        count = table.shape[0]
        in_table = self.element(table, ["row", "j"])
        in_rows = self.element(rows, "ij")
        scattering = f"{in_table} {'+=' if op.function == 'add' else '='} {in_rows};"
        return _loops(
            rows.shape,
            "ij",
            f"long long row = {self.element(index, 'i')};",
            f"if (row < -{count} || row >= {count}) return 1;",
            f"if (row < 0) row += {count};",
            f"{in_rows} = {in_table};" if op.kind == "gather" else scattering,
        )


def _template(file: str) -> Template:
    return Template((resources.files(__package__) / file).read_text(encoding="ascii"))


def _maths(name: str, dtype: DType) -> str:
    terms = 9 if dtype == FLOAT32 else 18  # of a series, for this precision
    largest = _number(float(np.finfo(dtype).max), dtype)
    substitutions = {"real": _TYPES[dtype.name], "dtype": dtype.name, "terms": terms, "largest": largest}
    return _template("maths.h.template").substitute(substitutions, name=name)


def render(policy: Policy, name: str, env_name: str, int8: bool = False) -> bytes:
    """`name` is an identifier, and starts every name in the header."""
    standalone.check_exportable(policy)
    fields = standalone.fields_of(policy)
    places = {}
    size = 0
    layout = []
    for field, leaf in fields.items():
        count = math.prod(leaf.shape)
        kind = "category" if leaf.categories else "number"
        layout.append(f"#define {name.upper()}_AT_{field.upper()} {size} /* {count} x {kind} */")
        places[field] = slice(size, size + count)
        size += count

    def act(observation: Tensor) -> list[Tensor]:
        parts = []
        for field, leaf in fields.items():
            part = observation[:, places[field]].reshape(1, *leaf.shape)
            parts.append(part.astype("int64") if leaf.categories else part)
        action, fault = standalone.act(policy, parts)
        return [action.reshape(1, -1), fault]

    with selection.using(selection.named("numpy")):
        trace = record(act, ((size,), FLOAT32))
    function = _Function(trace, name, int8)
    lines = [line for op in trace.ops for line in function.lines(op)]
    locals_ = [
        f"{_TYPES[dtype.name]} {array}[{length}];" for array, (dtype, length) in function.stack.items()
    ]
    action, fault = trace.outputs
    reals = [FLOAT32, FLOAT64] if any(op.dtype == FLOAT64 for op in trace.ops) else [FLOAT32]
    header = _template("policy.h.template").substitute(
        name=name,
        NAME=name.upper(),
        environment=re.sub(r"[^A-Za-z0-9_.:-]+", "_", env_name) or "an unnamed environment",
        format=state.FORMAT_VERSION,
        observations=size,
        actions=policy.actions.width,
        layout="\n".join(layout),
        stack=sum(dtype.itemsize * length for dtype, length in function.stack.values()),
        body="\n  ".join(locals_ + lines),
        fault=function.element(fault, "_"),
        action=function.element(action, "_i"),
        arrays="\n".join(function.arrays),
        maths="\n".join(_maths(name, dtype) for dtype in reals),
    )
    return header.encode("ascii")
