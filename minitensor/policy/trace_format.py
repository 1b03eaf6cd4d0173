"""A trace as JSON and arrays. Anyone may have written those, so all is checked before anything runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from minitensor import state
from minitensor.backends import dtypes, ops
from minitensor.backends.dtypes import INT64, UINT8, DType
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op, Operand
from minitensor.policy.trace import Trace, constant, flat, is_variable, is_whole, overwrites, values, variable
from minitensor.spaces.actions import Actions, parts_of
from minitensor.spaces.observations import Observations

MOST_OPS = 100_000
MOST_ELEMENTS = 2**27  # that the ops read and write for one row, beyond eight passes over the constants
MOST_MULTIPLICATIONS = 2**36  # in the matrix products and convolutions, for one row
MOST_INPUTS = 2**20  # beyond one for each constant
_MOST_AXES = 30

_UNARY = (
    *("copy", "negative", "abs", "sign", "sqrt", "exp", "log", "log1p"),
    *("tanh", "sin", "cos", "floor", "sigmoid", "erf"),
)
_TERNARY = ("clip", "where", "lerp")


def describe(trace: Trace) -> tuple[dict[str, Any], state.StateDict]:
    """The JSON, and the constants by name."""
    names = {buffer: f"{'v' if buffer.owner else 'c'}{at}" for at, buffer in enumerate(trace.buffers())}

    def operand(x: Operand) -> Any:
        if isinstance(x, View):
            return [names[x.buffer], x.shape, x.strides, x.offset]
        return x if math.isfinite(x) else str(x)  # JSON has no infinity

    description = {
        "variables": {
            name: [buffer.dtype.name, buffer.size] for buffer, name in names.items() if buffer.owner
        },
        "inputs": list(map(operand, trace.inputs)),
        "ops": [
            [op.kind, op.function, op.dtype.name, *map(operand, op.outputs + op.inputs)] for op in trace.ops
        ],
        "outputs": list(map(operand, trace.outputs)),
    }
    return description, {name: values(flat(buffer)) for buffer, name in names.items() if not buffer.owner}


def described(description: Mapping[str, Any], constants: state.StateDict) -> Trace:
    """Undoes `describe`. It raises unless every op stays within its buffers, and within the limits above."""
    _require(len(description["ops"]) <= MOST_OPS, f"it has more than {MOST_OPS:,} ops")
    buffers = {}
    for name, array in constants.items():
        buffers[name] = constant(array.astype(dtypes.parse(array.dtype), copy=False)).buffer
    for name, (dtype, size) in dict(description["variables"]).items():
        buffers[name] = variable(_integer(size), _dtype(dtype))
    trace = Trace(
        [_view(buffers, *view) for view in description["inputs"]],
        [_op(buffers, *op) for op in description["ops"]],
        [_view(buffers, *view) for view in description["outputs"]],
    )
    _check_cost(trace, sum(array.size for array in constants.values()))
    _check_order(trace)
    return trace


def check_spaces(observations: Observations, actions: Actions, constants: state.StateDict) -> None:
    """An export turns the spaces into ops too."""
    held = sum(array.size for array in constants.values())
    _require(
        observations.width <= MOST_INPUTS + held, f"it has {observations.width:,} inputs, which is too many"
    )
    for leaf in observations.leaves:
        count = math.prod(map(_integer, leaf.shape)) if leaf.categories else 0
        is_sound = len(leaf.categories) == len(leaf.starts) == count
        _require(
            is_sound and min([*leaf.shape, *leaf.categories], default=0) >= 0, f"{leaf.name} is malformed"
        )
    _require(
        all(part.actions.dtype.kind in "fiub" for part in parts_of(actions)), "its actions are not numbers"
    )


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _integer(value: Any) -> int:
    _require(isinstance(value, int) and -(2**63) <= value < 2**63, "a whole number is something else")
    return int(value)


def _dtype(name: str) -> DType:
    return {dtype.name: dtype for dtype in dtypes.ALL}[name]


def _view(buffers: Mapping[str, Buffer], name: str, shape: Any, strides: Any, offset: Any) -> View:
    _require(len(shape) == len(strides) <= _MOST_AXES, f"a view of {name} has the wrong number of axes")
    shape = tuple(map(_integer, shape))
    _require(all(length > 0 for length in shape), f"a view of {name} is empty")
    # An axis of length 1 never uses its stride, so the bounds below say nothing of it.
    strides = tuple(max(-(2**40), min(_integer(stride), 2**40)) for stride in strides)
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    lowest = _integer(offset) + sum(span for span in spans if span < 0)
    highest = _integer(offset) + sum(span for span in spans if span > 0)
    _require(lowest >= 0 and highest < buffers[name].size, f"a view reaches outside {name}")
    return View(buffers[name], shape, strides, _integer(offset))


def _op(buffers: Mapping[str, Buffer], kind: str, function: str, dtype_name: str, out: Any, *rest: Any) -> Op:
    dtype = _dtype(dtype_name)
    number = float if dtype.kind == "f" else _integer
    inputs = tuple(_view(buffers, *x) if isinstance(x, list) else number(x) for x in rest)
    op = Op(kind, function, dtype, (_view(buffers, *out),), inputs)
    _require(function in ops.FUNCTIONS.get(kind, ()), f"there is no op {kind} {function}")
    fits = _map_fits(op) if kind == "map" else _fits(op)
    _require(fits, f"the operands of a {kind} {function} do not fit it")
    _require(_has_distinct_elements(op.outputs[0]), f"a {kind} {function} writes an element twice")
    return op


def _has_distinct_elements(view: View) -> bool:
    """Each stride must step over all that the smaller ones reach."""
    reach = 0
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride <= reach:
            return False
        reach += (length - 1) * stride
    return True


def _map_fits(op: Op) -> bool:
    for view in op.views():
        view.broadcast(op.outputs[0].shape)  # raises if it does not fit
    count = 1 if op.function in _UNARY else 3 if op.function in _TERNARY else 2
    unsuited = ops.BITWISE if op.dtype.kind == "f" else ops.FLOAT_ONLY
    return len(op.inputs) == count and op.dtype == dtypes.arithmetic(op.dtype) and op.function not in unsuited


def _fits(op: Op) -> bool:
    """Whether its operands, output first, have the shapes and dtypes in the table of backends/ops.py."""
    dtype = op.dtype
    if not all(isinstance(x, View) for x in op.inputs):
        return False
    if op.kind not in ("scatter", "random") and not any(map(is_variable, op.inputs)):
        return False
    is_plain_product = dtype.kind == "f" and op.function == "identity"
    expected: list[tuple[object, DType]] = []
    match op.kind, *(view.shape for view in op.views()):
        case "matmul", _, (m, k), (_, n) if is_plain_product:
            expected = [((m, n), dtype), ((m, k), dtype), ((k, n), dtype)]
        case "conv", _, (g, p, q, r, i, j, k), (_, _, _, _, n) if is_plain_product:
            _, a, _ = op.views()
            windows = (g, p, q, r, i, j, k), UINT8 if a.dtype == UINT8 else dtype
            expected = [((g, p, q, r, n), dtype), windows, ((g, i, j, k, n), dtype)]
        case "pool", _, (p, q, r, i, j, n) if dtype.kind == "f" and op.function == "max":
            if n == 1 or all(view.strides[-1:] == (1,) for view in op.views()):
                expected = [((p, q, r, n), dtype), ((p, q, r, i, j, n), dtype)]
        case "reduce", _, (outer, n, inner) if dtype == dtypes.arithmetic(dtype):
            result = INT64 if op.function.startswith("arg") else dtype
            expected = [((outer, inner), result), ((outer, n, inner), dtype)]
        case "gather", _, (rows, width), (n,):
            expected = [((n, width), dtype), ((rows, width), dtype), ((n,), INT64)]
        case "scatter", (rows, width), _, (n,) if op.function == "assign" or dtype == dtypes.arithmetic(
            dtype
        ):
            expected = [((rows, width), dtype), ((n, width), dtype), ((n,), INT64)]
        case "random", shape if dtype.kind == "f":
            expected = [(shape, dtype)]
    return [(view.shape, view.dtype) for view in op.views()] == expected


def _check_cost(trace: Trace, held: int) -> None:
    views = [*trace.inputs, *(view for op in trace.ops for view in op.views()), *trace.outputs]
    elements = sum(view.size for view in views)
    _require(elements <= MOST_ELEMENTS + 8 * held, f"its ops touch {elements:,} numbers, which is too many")
    products = [list(op.views()) for op in trace.ops if op.kind in ("matmul", "conv")]
    work = sum(a.size * b.shape[-1] for _, a, b in products)
    _require(work <= MOST_MULTIPLICATIONS, f"its ops take {work:,} multiplications, which is too many")


def _check_order(trace: Trace) -> None:
    """No op may see memory that nothing has written, or write to a constant or an input."""
    for view in trace.inputs + trace.outputs:
        _require(
            is_variable(view) and view.shape[:1] == (1,), "an input or output is not one row of a variable"
        )
    _require(all(map(is_whole, trace.inputs)), "an input is only part of its variable")
    inputs = {view.buffer for view in trace.inputs}
    written = set(inputs)
    for op in trace.ops:
        out, *sources = op.views()
        _require(is_variable(out) and out.buffer not in inputs, "an op writes to a constant or an input")
        is_in_place = any(view.buffer is out.buffer and (op.kind != "map" or view != out) for view in sources)
        _require(not is_in_place, "an op's output overlaps its input")
        for view in sources if overwrites(op) else op.views():
            _require(view.buffer in written or not is_variable(view), "a variable is used before it is set")
        written.add(out.buffer)
    _require(all(view.buffer in written for view in trace.outputs), "an output is never set")
