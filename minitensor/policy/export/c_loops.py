"""Each op as the body of a C function, which gets a pointer to the first element of each view.

The pointers are `out`, and `in0`, `in1` and so on. Shapes and strides are literals, so loops vectorise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minitensor.backends import ops
from minitensor.backends.dtypes import BOOL, FLOAT32, DType
from minitensor.backends.memory import Shape, View
from minitensor.backends.ops import Op
from minitensor.policy.export.weights import Product

TYPES = {"float32": "float", "float64": "double", "int64": "long long", "int32": "int"}
TYPES |= {"int8": "signed char", "uint8": "unsigned char", "bool": "unsigned char"}

# The map functions that are C expressions. The rest are in the templates.
_EXPRESSIONS = {
    "copy": "a",
    "negative": "-a",
    "abs": "a < 0 ? -a : a",
    "sign": "a > 0 ? 1 : a < 0 ? -1 : a",
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "minimum": "b != b ? b : b < a ? b : a",  # b != b passes a NaN on
    "maximum": "b != b ? b : b > a ? b : a",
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
_LANES = 4  # the floats in the narrowest vector register
_TILE = 8 * _LANES  # the sums that a product keeps in registers


def number(value: float, dtype: DType) -> str:
    """Enough digits to bring it back exactly. A denormal would draw a warning from some compilers."""
    if dtype.kind != "f":
        return str(int(value)) if value > -(2**63) else f"({int(value) + 1} - 1)"
    suffix, digits = ("f", 8) if dtype == FLOAT32 else ("", 16)
    limits = np.finfo(dtype)
    if not abs(value) <= float(limits.max):
        return f"({0.0 if math.isnan(value) else math.copysign(1, value)}{suffix} / 0.0{suffix})"
    return f"{0 if abs(value) < float(limits.tiny) else float(dtype.type(value)):.{digits}e}{suffix}"


def loops(shape: Shape, indices: Sequence[str], *body: str) -> list[str]:
    """`body` in a block, inside a loop for each axis that is longer than 1."""
    axes = zip(indices, shape, strict=True)
    heads = [f"for (long {i} = 0; {i} < {length}; ++{i}) " for i, length in axes if length > 1]
    return ["".join(heads) + "{", *(f"  {line}" for line in body), "}"]


def element(pointer: str, view: View, indices: Sequence[str], offset: int = 0) -> str:
    axes = zip(indices, view.shape, view.strides, strict=True)
    terms = [i if stride == 1 else f"{i} * {stride}" for i, length, stride in axes if length > 1 and stride]
    if offset or not terms:
        terms.append(str(offset))
    return f"{pointer}[{' + '.join(terms)}]"


def _converted(name: str, value: str, old: DType, new: DType) -> str:
    if old == new:
        return value
    if new == BOOL:
        return f"({value}) != 0"
    if old.kind == "f" and new.kind != "f":  # a plain cast of a NaN is undefined
        value = f"{name}_truncate_{old.name}({value})"
    return f"({TYPES[new.name]})({value})"


def map_loops(name: str, op: Op) -> list[str]:
    """`name` starts every name in the header. An input that is the output is read through `out`."""
    (out,) = op.outputs
    order = sorted(range(len(out.shape)), key=lambda axis: -abs(out.strides[axis]))  # the inner loop is dense
    indices = [f"i{axis}" for axis in range(len(order))]

    def at(pointer: str, view: View) -> str:
        return element(pointer, view.broadcast(out.shape).permuted(order), indices)

    letters = "abc"[: len(op.inputs)]
    operands = []
    for place, x in enumerate(op.inputs):
        if isinstance(x, View):
            value = _converted(name, at("out" if x == out else f"in{place}", x), x.dtype, op.dtype)
        else:
            value = number(x, op.dtype)
        operands.append(f"{letters[place]} = {value}")
    result = _EXPRESSIONS.get(op.function, f"{name}_{op.function}_{op.dtype.name}({', '.join(letters)})")
    if op.dtype.kind != "f":  # compilers warn of comparing an integer with itself
        result = result.removeprefix("a != a ? a : ").removeprefix("b != b ? b : ")
    result = _converted(name, result, BOOL if op.function in ops.COMPARISONS else op.dtype, out.dtype)
    body = f"{TYPES[op.dtype.name]} {', '.join(operands)};", f"{at('out', out)} = {result};"
    return loops(out.permuted(order).shape, indices, *body)


def product_loops(name: str, product: Product, scales: View | None) -> list[str]:
    """The outputs are summed a tile at a time. `scales`, (g, n), are those of int8 weights."""
    out, a, b = product
    real = TYPES[out.dtype.name]
    outputs = out.shape[-1]

    def tiled(pointer: str, view: View, indices: str, start: int, count: int, width: int) -> str:
        """The last axis is cut into `count` tiles t of `width` outputs n, from `start` on."""
        step = view.strides[-1]
        shape = (*view.shape[:-1], count, width)
        tiles = View(view.buffer, shape, (*view.strides[:-1], width * step, step))
        return element(pointer, tiles, f"{indices}tn", start * step)

    lines = []
    start = 0
    # Whole tiles come first, then whole vectors, then what is left.
    for width in (_TILE, outputs % _TILE // _LANES * _LANES, outputs % _LANES):
        count = (outputs - start) // width if width else 0
        if not count:
            continue
        tiles = start, count, width
        each = f"for (long n = 0; n < {width}; ++n)"
        unroll = f"{name.upper()}_UNROLL " if width > 2 * _LANES else ""
        weight = _converted(name, tiled("in1", b, "gijk", *tiles), b.dtype, out.dtype)
        total = f"{tiled('in2', scales, 'g', *tiles)} * sums[n]" if scales else "sums[n]"
        summing = loops(
            a.shape[4:],
            "ijk",
            f"{real} x = {_converted(name, element('in0', a, 'gpqrijk'), a.dtype, out.dtype)};",
            f"{unroll}{each} sums[n] += x * {weight};",
        )
        storing = f"{each} {tiled('out', out, 'gpqr', *tiles)} = {total};"
        body = f"{real} sums[{width}];", f"{each} sums[n] = 0;", *summing, storing
        lines += loops((out.shape[0], count, *out.shape[1:4]), "gtpqr", *body)
        start += count * width
    return lines


def pool_loops(op: Op) -> list[str]:
    out, windows = op.views()
    channels = out.shape[-1:]
    largest = element("out", out, "pqrn")
    first = element("in0", windows.sliced([slice(None)] * 3 + [0, 0]), "pqrn")
    comparing = loops(
        windows.shape[3:],
        "ijn",
        f"{TYPES[op.dtype.name]} a = {largest}, b = {element('in0', windows, 'pqrijn')};",
        "a = b > a ? b : a;",
        f"{largest} = b != b ? b : a;",  # a NaN is the largest
    )
    return loops(out.shape[:3], "pqr", *loops(channels, "n", f"{largest} = {first};"), *comparing)


def reduce_loops(op: Op) -> list[str]:
    out, source = op.views()
    kind = TYPES[op.dtype.name]
    x = element("in0", source, "ikj")
    result = element("out", out, "ij")
    each = f"for (long k = 0; k < {source.shape[1]}; ++k)"
    if op.function == "sum":
        return loops(out.shape, "ij", f"{kind} sum = 0;", f"{each} sum += {x};", f"{result} = sum;")
    is_better = f"{x} {'>' if op.function.endswith('max') else '<'} best"
    if op.dtype.kind == "f":  # the first NaN wins, as in NumPy
        is_better += f" || ({x} != {x} && best == best)"
    storing = f"{result} = {'k' if op.function.startswith('arg') else 'best'};"
    search = f"{each} if (k == 0 || {is_better}) {{ best = {x}; {storing} }}"
    return loops(out.shape, "ij", f"{kind} best = 0;", search)


def indexing_loops(op: Op) -> list[str]:
    """A gather or a scatter. It returns 1 if an index is out of range, and otherwise 0."""
    out, source, index = op.views()
    if op.kind == "gather":
        table, rows = source, out
        moving = f"{element('out', rows, 'ij')} = {element('in0', table, ['row', 'j'])};"
    else:
        table, rows = out, source
        operator = "+=" if op.function == "add" else "="
        moving = f"{element('out', table, ['row', 'j'])} {operator} {element('in0', rows, 'ij')};"
    count = table.shape[0]
    lowest = 0 if op.function == "strict" else -count
    each_row = loops(
        rows.shape[:1],
        "i",
        f"long long row = {element('in1', index, 'i')};",
        f"if (row < {lowest} || row >= {count}) return 1;",
        f"if (row < 0) row += {count};",
        *loops(rows.shape[1:], "j", moving),
    )
    return [*each_row, "return 0;"]
