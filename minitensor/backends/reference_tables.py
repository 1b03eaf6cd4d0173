"""The `distinct` and `lookup` ops in plain NumPy. Only the host backends have them.

Every operand's first axis is a group, which is a part of the batch. The shapes below leave it out. A table
has room for a row at each position, but only its first `count` rows mean anything.

`distinct` numbers the different windows among (p, q, r, i, j, k), in order of first appearance. Its outputs
are each window's int32 number, the table of different windows with its rows padded to whole 8-byte words,
`count`, and an int32 workspace whose length is a power of two above the number of windows.

`lookup`'s first inputs are int32 keys (rows, taps), their `count` and a float32 or uint8 table. They stand
for a matrix A, whose row i is table[keys[i]] flattened. A key of −1 gives zeros.

| function | outputs | further inputs | meaning |
| --- | --- | --- | --- |
| read | out | | A |
| relu_product | out | filters (terms, n), bias | relu(A @ filters + bias) |
| weight_gradient | d_filters (n, terms), d_bias (1, n) | dz | dzᵀ @ A, and Σ dz |
| read_gradient | d_table | the table's count, dA | dA added to the rows that A reads, gated by the table |
| product_gradient | d_table | the table's count, dz, filters (n, terms) | the same, with dA = dz @ filters |
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minitensor.backends.dtypes import FLOAT32, Array
from minitensor.backends.ops import Op


def distinct(op: Op, index: Array, table: Array, count: Array, _: Array, windows: Array) -> None:
    for group, own_windows in enumerate(windows):
        rows = own_windows.reshape(index.shape[1], -1)
        numbers: dict[bytes, int] = {}
        index[group] = [numbers.setdefault(row.tobytes(), len(numbers)) for row in rows]
        count[group] = len(numbers)
        table[group] = 0
        table[group, index[group], : rows.shape[1]] = rows


def lookup(op: Op, *operands: Array) -> None:
    for group in range(len(operands[0])):
        outputs = [operand[group] for operand in operands[: len(op.outputs)]]
        keys, count, table, *rest = (operand[group] for operand in operands[len(op.outputs) :])
        _FUNCTIONS[op.function](*outputs, keys[:count], table, *rest)


def _matrix(keys: Array, table: Array) -> Array:
    return np.where(keys[:, :, None] >= 0, table[keys], 0).reshape(len(keys), -1).astype(FLOAT32)


def _read(out: Array, keys: Array, table: Array) -> None:
    out[: len(keys)] = _matrix(keys, table)


def _relu_product(out: Array, keys: Array, table: Array, filters: Array, bias: Array) -> None:
    out[: len(keys)] = np.maximum(_matrix(keys, table) @ filters + bias[0], 0)


def _weight_gradient(d_filters: Array, d_bias: Array, keys: Array, table: Array, dz: Array) -> None:
    d_filters[...] = dz[: len(keys)].T @ _matrix(keys, table)
    d_bias[...] = dz[: len(keys)].sum(axis=0)


def _read_gradient(d_table: Array, keys: Array, table: Array, table_count: Array, d_a: Array) -> None:
    d_rows = d_a[: len(keys)].reshape(*keys.shape, -1)
    d_table[...] = 0
    np.add.at(d_table, keys[keys >= 0], d_rows[keys >= 0])
    d_table[:table_count] *= table[:table_count] > 0


def _product_gradient(
    d_table: Array, keys: Array, table: Array, table_count: Array, dz: Array, filters: Array
) -> None:
    _read_gradient(d_table, keys, table, table_count, dz[: len(keys)] @ filters)


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "read": _read,
    "relu_product": _relu_product,
    "weight_gradient": _weight_gradient,
    "read_gradient": _read_gradient,
    "product_gradient": _product_gradient,
}
