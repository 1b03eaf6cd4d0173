"""The op set's map functions, as ONNX nodes."""

from __future__ import annotations

import numpy as np

from minitensor.backends.dtypes import BOOL, FLOAT32, DType
from minitensor.policy.export.onnx_graph import Graph, integers

# The map functions that ONNX has, under another name or capitalised.
_RENAMED = {"negative": "Neg", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}
_RENAMED |= {"minimum": "Min", "maximum": "Max", "less_equal": "LessOrEqual", "copy": "Identity"}


def map_function(graph: Graph, function: str, dtype: DType, *x: str) -> str:
    """The operands have `dtype`. So does the result, unless it is a comparison's."""
    add = graph.add
    zero, one = np.array([0, 1], dtype)
    match function:
        case "not_equal":
            return add("Not", add("Equal", *x))
        case "clip":
            return add("Min", add("Max", x[0], x[1]), x[2])
        case "where":
            return add("Where", graph.cast(x[0], dtype, BOOL), x[1], x[2])
        case "gate":
            return add("Mul", x[0], graph.cast(add("Less", zero, x[1]), BOOL, dtype))
        case "lerp":
            return add("Add", x[0], add("Mul", x[2], add("Sub", x[1], x[0])))
        case "log1p":  # for a small x, x / (u − 1) makes up for the rounding of u = 1 + x
            u = add("Add", x[0], one)
            correction = add("Where", add("Less", x[0], one), add("Div", x[0], add("Sub", u, one)), one)
            return add("Where", add("Equal", u, one), x[0], add("Mul", add("Log", u), correction))
        case "erf" if dtype != FLOAT32:
            return _erf_series(graph, dtype, x[0])
        case "remainder" | "floor_divide":
            return _division(graph, function, dtype, *x)
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            return _bitwise(graph, function.removeprefix("bitwise_").capitalize(), dtype, *x)
    return add(_RENAMED.get(function, function.capitalize()), *x)


def _erf_series(graph: Graph, dtype: DType, x: str) -> str:
    """onnxruntime has Erf only in float32. This is 2 / √π exp(−x²) (x + 2x³/3 + 4x⁵/15 + ...)."""
    add = graph.add
    x = map_function(graph, "clip", dtype, x, graph.constant(-6.0), graph.constant(6.0))  # erf(6) rounds to 1
    square = add("Mul", x, x)
    total = x
    for n in range(201, 1, -2):  # Horner's rule, on enough terms for x = 6
        total = add("Add", x, add("Mul", add("Mul", total, square), 2 / n))
    return add("Mul", add("Mul", total, add("Exp", add("Neg", square))), 2 / np.sqrt(np.pi))


def _division(graph: Graph, function: str, dtype: DType, a: str, b: str) -> str:
    """As in NumPy, a remainder has the divisor's sign, and an integer divided by 0 gives 0."""
    add = graph.add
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
        rest if function == "remainder" else add("Where", by_zero, zero, add("Div", add("Sub", a, rest), b))
    )


def _bitwise(graph: Graph, kind: str, dtype: DType, a: str, b: str) -> str:
    """This opset has them only for booleans, so an integer is taken apart into its 64 bits."""
    if dtype == BOOL:
        return graph.add(kind, a, b)
    unsigned = np.dtype(np.uint64)
    places = np.arange(64, dtype=unsigned)

    def bits(x: str) -> str:
        column = graph.add("Unsqueeze", graph.cast(x, dtype, unsigned), integers([-1]))
        shifted = graph.add("BitShift", column, places, direction="RIGHT")
        return graph.cast(graph.add("Mod", shifted, np.uint64(2)), unsigned, BOOL)

    combined = graph.cast(graph.add(kind, bits(a), bits(b)), BOOL, dtype)
    return graph.add("MatMul", combined, (2**places).view(dtype))
