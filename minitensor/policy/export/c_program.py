"""A trace as C: its constants, a function for each distinct op, and the statements that call those."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template

import numpy as np

from minitensor.backends.dtypes import FLOAT32, FLOAT64, Array, DType
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.policy.export import c_loops, weights
from minitensor.policy.export.c_loops import TYPES, number
from minitensor.policy.trace import Trace, constant, flat, is_variable, values

_MOST_STACK = 2**16  # bytes. Larger arrays are static
_NUMBERS_IN_A_LINE = 6


def template(file: str) -> Template:
    return Template((resources.files(__package__) / file).read_text(encoding="ascii"))


def _maths(name: str, dtype: DType) -> str:
    terms = 9 if dtype == FLOAT32 else 18  # of a series, for this precision
    largest = number(float(np.finfo(dtype).max), dtype)
    substitutions = {"real": TYPES[dtype.name], "dtype": dtype.name, "terms": terms, "largest": largest}
    return template("maths.h.template").substitute(substitutions, name=name)


def _definition(name: str, array: Array) -> str:
    items = [number(value, array.dtype) for value in array.ravel().tolist()]
    count = _NUMBERS_IN_A_LINE if array.dtype.kind == "f" else 3 * _NUMBERS_IN_A_LINE
    rows = ",\n  ".join(", ".join(items[start : start + count]) for start in range(0, len(items), count))
    return f"static const {TYPES[array.dtype.name]} {name}[{array.size}] = {{\n  {rows}\n}};"


class Program:
    """`name` starts every name in the header. `inputs` name the pointers to the trace's inputs."""

    def __init__(self, trace: Trace, name: str, inputs: Sequence[str], int8: bool = False) -> None:
        self._name = name
        self._int8 = int8
        used = {op.dtype for op in trace.ops} | {buffer.dtype for buffer in trace.buffers()}
        self._reals = [FLOAT32, FLOAT64] if FLOAT64 in used else [FLOAT32]
        self._names = {view.buffer: pointer for view, pointer in zip(trace.inputs, inputs, strict=True)}
        self._arrays: dict[str, tuple[DType, int]] = {}  # the dtype and length of each that holds variables
        self._constants: list[str] = []  # their definitions
        self._weights: dict[View, tuple[View, View | None]] = {}
        self._functions: dict[tuple[str, str], str] = {}  # names, by result type and the rest of the text
        self._place_variables(trace)
        self._calls = [self._call(op) for op in trace.ops]

    def _place_variables(self, trace: Trace) -> None:
        """A variable takes over an array that no later op needs, so that little memory is used."""
        free: defaultdict[DType, list[str]] = defaultdict(list)
        for op, finished in zip(trace.ops, trace.finished_buffers(), strict=True):
            buffer = op.outputs[0].buffer
            if buffer not in self._names:
                self._names[buffer] = self._take_array(free[buffer.dtype], buffer)
            for done in finished:
                if self._names.get(done) in self._arrays:
                    free[done.dtype].append(self._names[done])

    def _take_array(self, free: list[str], buffer: Buffer) -> str:
        """The free array that is nearest in length, made longer if need be; or a new one."""
        if free:
            array = min(free, key=lambda name: abs(self._arrays[name][1] - buffer.size))
            free.remove(array)
            length = max(self._arrays[array][1], buffer.size)
        else:
            array = f"v{len(self._arrays)}"
            length = buffer.size
        self._arrays[array] = buffer.dtype, length
        return array

    def _array(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            self._names[buffer] = f"{self._name}_constant{len(self._constants)}"
            self._constants.append(_definition(self._names[buffer], values(flat(buffer))))
        return self._names[buffer]

    def element(self, view: View, indices: Sequence[str]) -> str:
        return c_loops.element(self._array(view.buffer), view, indices, view.offset)

    def _laid_out(self, weight: View) -> tuple[View, View | None]:
        """The weight with its outputs side by side, for the inner loop; and its scales, if it is int8."""
        if weight not in self._weights:
            if self._int8:
                whole, scales = weights.in_int8(weight)
                self._weights[weight] = constant(whole), constant(scales[:, 0, 0, 0])
            else:
                self._weights[weight] = constant(values(weight)), None
        return self._weights[weight]

    def _call(self, op: Op) -> str:
        (out,) = op.outputs
        inputs = {f"in{at}": x for at, x in enumerate(op.inputs) if isinstance(x, View) and x != out}
        if op.kind in ("gather", "scatter"):
            return f"if ({self._call_of('int', c_loops.indexing_loops(op), out, inputs)}) return 1;"
        if op.kind in weights.PRODUCTS:
            out, a, b = weights.product_of(op)
            b, scales = (b, None) if is_variable(b) else self._laid_out(b)
            inputs = {"in0": a, "in1": b} | ({"in2": scales} if scales else {})
            body = c_loops.product_loops(self._name, weights.Product(out, a, b), scales)
        elif op.kind == "map":
            body = c_loops.map_loops(self._name, op)
        elif op.kind == "pool":
            body = c_loops.pool_loops(op)
        else:
            body = c_loops.reduce_loops(op)
        return f"{self._call_of('void', body, out, inputs)};"

    def _call_of(self, result: str, body: list[str], out: View, inputs: Mapping[str, View]) -> str:
        """Ops that differ only in their pointers share a function, as the steps of a sequence do."""
        restrict = f"{self._name.upper()}_RESTRICT"
        parameters = [f"{TYPES[out.dtype.name]} *{restrict} out"]
        parameters += [f"const {TYPES[x.dtype.name]} *{restrict} {pointer}" for pointer, x in inputs.items()]
        statements = textwrap.indent("\n".join(body), "  ")
        text = f"({', '.join(parameters)}) {{\n{statements}\n}}"
        function = self._functions.setdefault((result, text), f"{self._name}_op{len(self._functions)}")
        arguments = []
        for view in (out, *inputs.values()):
            array = self._array(view.buffer)
            arguments.append(f"{array} + {view.offset}" if view.offset else array)
        return f"{function}({', '.join(arguments)})"

    def parts(self) -> dict[str, str]:
        """What a template takes: `definitions`, the main function's `body`, and a comment on its `memory`."""
        name = self._name
        size = sum(dtype.itemsize * length for dtype, length in self._arrays.values())
        if size <= _MOST_STACK:
            storage = ""
            memory = f"It keeps no state, and its arrays need {size} bytes of stack."
        else:
            storage = "static"
            memory = (
                f"It keeps no state. Its arrays take {size} bytes and are static, so only one thread\n"
                f" * may run it at a time, unless you define {name.upper()}_STORAGE as static _Thread_local."
            )
        functions = [
            f"{name.upper()}_OP {result} {function}{text}"
            for (result, text), function in self._functions.items()
        ]
        definitions = template("definitions.h.template").substitute(
            name=name,
            NAME=name.upper(),
            storage=storage,
            constants="\n".join(self._constants),
            maths="\n".join(_maths(name, real) for real in self._reals),
            functions="\n\n".join(functions),
        )
        arrays = [
            f"{name.upper()}_STORAGE {TYPES[dtype.name]} {array}[{length}];"
            for array, (dtype, length) in self._arrays.items()
        ]
        body = "\n  ".join(arrays + self._calls)
        return {
            "name": name,
            "NAME": name.upper(),
            "definitions": definitions,
            "body": body,
            "memory": memory,
        }
