"""The weights of a trace's matrix products and convolutions: finding, checking and quantising them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.backends.memory import View
from minitensor.backends.ops import Op
from minitensor.policy.trace import Trace, constant, flat, is_variable, values

PRODUCTS = ("matmul", "conv")


class Product(NamedTuple):
    """A `matmul` or a `conv`, in the shapes of a `conv`."""

    out: View  # (g, p, q, r, n)
    a: View  # (g, p, q, r, i, j, k)
    b: View  # (g, i, j, k, n)


def product_of(op: Op) -> Product:
    """If one factor is a constant, this makes it `b` where it can, since (a @ b)ᵀ = bᵀ @ aᵀ."""
    out, a, b = op.views()
    if op.kind == "matmul":
        out = out.sliced([None, None, None])
        a = a.sliced([None, None, None, slice(None), None, None])
        b = b.sliced([None, None, None])
    groups, rows = a.shape[0], math.prod(a.shape[1:4])
    out_rows = out.reshaped((groups, 1, 1, rows, out.shape[-1]))
    a_rows = a.reshaped((groups, rows, *a.shape[4:]))
    if is_variable(a) or out_rows is None or a_rows is None:
        return Product(out, a, b)
    b_transposed = b.permuted((0, 4, 1, 2, 3)).sliced([slice(None), None, None])
    return Product(out_rows.permuted((0, 1, 2, 4, 3)), b_transposed, a_rows.permuted((0, 2, 3, 4, 1)))


def weight_of(op: Op) -> View | None:
    """The constant factor of a product, if it has one, as (g, i, j, k, n)."""
    if op.kind not in PRODUCTS:
        return None
    b = product_of(op).b
    return None if is_variable(b) else b


def check_exportable(trace: Trace, subject: str) -> None:
    """`subject` is what the trace is of, such as "policy"."""
    if any(op.kind == "random" for op in trace.ops):
        raise ValueError(
            f"the {subject} draws random numbers, and an export keeps no state to draw them from, "
            "so it cannot be exported"
        )
    constants = (values(flat(buffer)) for buffer in trace.buffers() if buffer.owner is None)
    weights = map(values, _weights(trace))
    # Outside a product's weights, an infinity may be a mask.
    if any(np.isnan(array).any() for array in constants) or any(np.isinf(array).any() for array in weights):
        raise ValueError(f"one of the {subject}'s weights is not finite, so it cannot be exported")


def _weights(trace: Trace) -> set[View]:
    return {weight for op in trace.ops if (weight := weight_of(op))}


def in_int8(weight: View) -> tuple[Array, Array]:
    """Whole numbers, and scales (g, 1, 1, 1, n) that put each output's largest weight at ±127."""
    array = values(weight)
    scales = np.abs(array).max(axis=(1, 2, 3), keepdims=True) / 127
    scales = np.where(scales > 0, scales, 1).astype(array.dtype)
    return np.rint(array / scales).astype(np.int8), scales


def rounded_to_int8(trace: Trace) -> Trace:
    """A trace that computes what its int8 export does."""

    @functools.cache
    def rounded(weight: View) -> View:
        whole, scales = in_int8(weight)
        return constant(whole * scales)

    def with_rounded_weight(op: Op) -> Op:
        if weight_of(op) is None:
            return op
        out, a, b = product_of(op)
        return Op("conv", "identity", op.dtype, (out,), (a, rounded(b)))

    return trace._replace(ops=list(map(with_rounded_weight, trace.ops)))


def weight_bytes(trace: Trace, int8: bool) -> int:
    """The size of the trace's constants in an export."""
    others = {view.buffer for op in trace.ops if weight_of(op) is None for view in op.views()}
    total = sum(buffer.nbytes for buffer in others if buffer.owner is None)
    for weight in _weights(trace):
        width = weight.dtype.itemsize
        scales = weight.shape[0] * weight.shape[-1]
        total += weight.size + scales * width if int8 else weight.size * width
    return total
