"""The op set: everything that a backend has to know how to do.

| kind | outputs | inputs | meaning |
| --- | --- | --- | --- |
| map | out | 1 to 3 views or numbers | out = function(inputs), broadcast, in any dtypes and strides |
| matmul | out (m, n) | a (m, k), b (k, n), [addend] | out = function(a @ b + addend) |
| conv | out (g, p, q, r, n) | a (g, p, q, r, i, j, k), b (g, i, j, k, n), [addend] | see below |
| pool | out (p, q, r, n) | windows (p, q, r, i, j, n) | the largest in each window of (i, j) |
| reduce | out (outer, inner) | x (outer, n, inner) | function over the middle axis |
| gather | out (n, width) | table (rows, width), index (n,) | out[i] = table[index[i]] |
| scatter | table (rows, width) | values (n, width), index (n,) | table[index[i]] = or += values[i] |
| random | out | state (key, counter) | out[i] = function(hash(key, counter + i)) |
| sgd, adam | parameter, gradient, *state | steps, received, settings | one step; clears the gradient |
| rows | tables (n, width) | tables (n, width) | the op's `kernel` on row i of every operand |

Outside `map`, values share the op's dtype, indices are int64, and operands are contiguous, except that
matmul's `a` and `b` may have any strides, and its `out`, its `addend` and a `table` any row stride.
An output overlaps an input exactly or not at all, and is never empty. `reference.py` defines the results.

`conv` is g products, function(a @ b + addend), whose rows (p, q, r) and terms (i, j, k) each have three axes.
Its `a` is a view of an image's overlapping windows, so strides alone say what a convolution's geometry is.
`a` may be uint8. `a` and `b` may have any strides; `out` and `addend` need only a contiguous last axis.

`pool`'s "max_gradient" has the inputs `windows` and dy (p, q, r, n), and an output of the windows' shape:
dy at each window's first maximum, and 0 elsewhere. "gated_max_gradient" takes gate(dy, maximum) for dy.
A `pool`'s operands need only a contiguous last axis.

`distinct` and `lookup` are a faster form of a network's first convolutions, for the host backends alone.
`reference_tables.py` describes them.

`rows` calls a function that Numba compiles: see `row_kernel.py`. It may read its outputs too. Its operands
have any dtypes and row strides, and a stride of 0 gives every row the same table.

No recording holds a `fused` op: `fusion.py` makes them for a backend that generates kernels. Its views all
have one shape, (rows, columns), and its `steps` say what it computes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from minitensor.backends.dtypes import DType
from minitensor.backends.memory import View
from minitensor.backends.row_kernel import RowKernel

Operand = View | float | int

COMPARISONS = ("equal", "not_equal", "less", "less_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
FLOAT_ONLY = (
    *("divide", "power", "sqrt", "exp", "log", "log1p", "tanh", "sin", "cos", "floor"),
    *("sigmoid", "erf"),
)

# A function's position in its row is its number in an encoded instruction.
FUNCTIONS: dict[str, tuple[str, ...]] = {
    "map": (
        *("copy", "negative", "abs", "sign", "add", "subtract", "multiply", "floor_divide", "remainder"),
        *("minimum", "maximum", "clip", "where"),
        *("gate", "lerp"),  # gate(a, b) = a * (b > 0), and lerp(a, b, c) = a + c * (b - a)
        *COMPARISONS,
        *BITWISE,
        *FLOAT_ONLY,
    ),
    "matmul": ("identity", "relu", "tanh", "gate"),  # gate(a @ b, addend), with nothing added
    "conv": ("identity", "relu"),
    "pool": ("max", "max_gradient", "gated_max_gradient"),  # a NaN is the largest
    "distinct": ("rows",),
    "lookup": ("read", "relu_product", "weight_gradient", "read_gradient", "product_gradient"),
    "reduce": ("sum", "max", "min", "argmax", "argmin"),
    "gather": ("wrap", "strict"),  # whether a negative index counts from the end, or is an error
    "scatter": ("assign", "add"),  # in index order, so the last assignment to a row wins
    "random": ("uniform", "normal"),
    "sgd": ("plain", "decaying", "momentum", "nesterov"),  # "plain" promises that there is no weight decay
    "adam": ("adam", "amsgrad"),
    "rows": ("kernel",),
}

CAN_FAIL = ("gather", "scatter")  # on a bad index
MOST_DISTINCT_TERMS = 2**14  # in a window of a `distinct` op

# The entries of an optimiser op's float64 `settings`. `sign` is -1 to maximise.
SGD_SETTINGS = ("lr", "sign", "weight_decay", "momentum", "dampening")
ADAM_SETTINGS = ("lr", "sign", "weight_decay", "decoupled_decay", "beta1", "beta2", "eps")

# SplitMix64 (Steele, Lea and Flood, 2014): draw i is a hash of key + i * STEP, so draws are independent
# of each other and can be made in any order.
RANDOM_STEP = 0x9E3779B97F4A7C15
RANDOM_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


class Step(NamedTuple):
    """One value in a `fused` op."""

    function: str  # "load", "store", "sum" along a row, or one of `map`'s
    arguments: tuple[int, ...]  # the positions of earlier steps
    per_row: bool  # whether it has one value for each row, and not one for each element
    operand: int = -1  # what it loads or stores: a position among the outputs and then the inputs


class Op(NamedTuple):
    """One operation, as the table above describes it."""

    kind: str
    function: str
    dtype: DType  # what the arithmetic is done in
    outputs: tuple[View, ...]
    inputs: tuple[Operand, ...]
    steps: tuple[Step, ...] = ()  # only in a `fused` op
    kernel: RowKernel | None = None  # only in a `rows` op

    def views(self) -> Iterator[View]:
        yield from self.outputs
        yield from (operand for operand in self.inputs if isinstance(operand, View))


def writes_state(op: Op) -> bool:
    """Whether it writes to a tensor that outlives the Program, as opposed to an intermediate."""
    return any(out.buffer.owner is None for out in op.outputs)


def index_error(index: int, rows: int) -> IndexError:
    return IndexError(f"index {index} is out of range for an axis of length {rows}")
