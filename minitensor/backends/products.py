"""NumPy's `@` and `dot` on any views, as `matmul` and `conv` ops."""

from __future__ import annotations

import math

from minitensor.backends import direct, dtypes
from minitensor.backends.dispatch import assign, broadcast_shapes, cast, copy, reshape
from minitensor.backends.dtypes import FLOAT64, INT64
from minitensor.backends.memory import View
from minitensor.backends.ops import Op
from minitensor.backends.recording import allocate, emit

_LARGE_PRODUCT = 2**22  # multiply-adds. In a batch, such a product is worth an op of its own


def _check_inner_lengths(a: View, b: View) -> None:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(-2, -len(b.shape))]:
        raise ValueError(
            f"cannot multiply matrices of shapes {a.shape} and {b.shape}: inner lengths must be equal"
        )


def matmul(a: View, b: View) -> View:
    """NumPy's `@`: vectors gain and lose an axis, and leading axes are a batch."""
    if product := direct.matmul(a, b):
        return product
    _check_inner_lengths(a, b)
    if len(b.shape) == 1:
        product = matmul(a, b.sliced([slice(None), None]))
        return reshape(product, product.shape[:-1])
    if len(a.shape) == 1:
        return reshape(matmul(a.sliced([None]), b), (*b.shape[:-2], b.shape[-1]))
    result = dtypes.promote(a.dtype, b.dtype)
    dtype = result if result.kind == "f" else FLOAT64  # exact for integers up to 2**53
    a = cast(a, dtype)
    b = cast(b, dtype)
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError as error:
        raise ValueError(f"cannot multiply batches of shapes {a.shape} and {b.shape}: {error}") from None
    k, n = b.shape[-2:]
    out = allocate(a.buffer.backend, (*batch, a.shape[-2], n), dtype)
    if k == 0:
        assign(out, 0)
    elif len(b.shape) == 2:
        rows = math.prod(a.shape[:-1])
        emit(Op("matmul", "identity", dtype, (reshape(out, (rows, n)),), (reshape(a, (rows, k)), b)))
    elif out.size:
        _multiply_batches(out, a.broadcast(batch + a.shape[-2:]), b.broadcast(batch + b.shape[-2:]))
    return out if dtype == result else cast(copy(out, INT64), result)


def _multiply_batches(out: View, a: View, b: View) -> None:
    """(*batch, m, n) = (*batch, m, k) @ (*batch, k, n)"""
    *batch, m, n = out.shape
    k = a.shape[-1]
    if not batch:
        emit(Op("matmul", "identity", out.dtype, (out,), (a, b)))
        return

    # A `conv` op is g products, so one op does the whole batch if one stride steps through it.
    g = math.prod(batch)
    conv_out = out.reshaped((g, 1, 1, m, n))
    conv_a = a.reshaped((g, 1, 1, m, 1, 1, k))
    conv_b = b.reshaped((g, 1, 1, k, n))
    if conv_out and conv_a and conv_b and g > 1 and m * k * n < _LARGE_PRODUCT:
        emit(Op("conv", "identity", out.dtype, (conv_out,), (conv_a, conv_b)))
        return

    # Otherwise go along the batch's shortest axis.
    axis = batch.index(min(batch))
    for position in range(batch[axis]):
        key = [slice(None)] * axis + [position]
        _multiply_batches(out.sliced(key), a.sliced(key), b.sliced(key))


def dot(a: View, b: View) -> View:
    """NumPy's `dot` of views with axes: the sum over a's last axis and b's last but one, or its only one."""
    if len(b.shape) <= 2:
        return matmul(a, b)
    _check_inner_lengths(a, b)
    *batch, k, n = b.shape
    terms_first = b.permuted([len(batch), *range(len(batch)), len(batch) + 1])  # (k, *batch, n)
    product = matmul(a, reshape(terms_first, (k, math.prod(batch) * n)))
    return reshape(product, (*a.shape[:-1], *batch, n))
