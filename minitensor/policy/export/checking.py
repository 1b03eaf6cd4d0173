"""Running a `Model` in NumPy, to check it before it is written."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.policy import batching
from minitensor.policy.export.model import Axes, Model
from minitensor.policy.trace import Trace, constant
from minitensor.tensor import wrap

_CHECKED_ROWS = 8  # of an example


def first_rows(arrays: Sequence[Array], axes: Axes, count: int) -> list[Array]:
    """Rows are repeated if there are too few."""
    pairs = zip(arrays, axes, strict=True)
    return [x if axis is None else x.take(range(count), axis, mode="wrap") for x, axis in pairs]


def run_rows(trace: Trace, rows: Sequence[Array]) -> list[Array]:
    with selection.using(selection.named("numpy")):
        return [result.numpy() for result in batching.run(trace, *(wrap(constant(x)) for x in rows))]


def _batch_size(model: Model, arrays: Sequence[Array]) -> int:
    pairs = zip(model.inputs, arrays, strict=True)
    return next((x.shape[port.batch_axis] for port, x in pairs if port.batch_axis is not None), 1)


def run(model: Model, arrays: Sequence[Array]) -> list[Array]:
    """What the exported model gives."""
    count = _batch_size(model, arrays)
    rows = []
    for port, x in zip(model.inputs, arrays, strict=True):
        rows.append(np.stack([x] * count if port.batch_axis is None else np.split(x, count, port.batch_axis)))
    results = []
    for port, y in zip(model.outputs, run_rows(model.trace, rows), strict=True):
        y = y.reshape(count, *port.shape)
        results.append(y[0] if port.batch_axis is None else np.concatenate(y, port.batch_axis))
    return results


def is_close(actual: Array, expected: Array, least_scale: float = 0) -> bool:
    """Whether they differ only by rounding, beside the largest result."""
    scale = np.abs(expected[np.isfinite(expected)], dtype=np.float64).max(initial=least_scale)
    tolerance = 1e-4 * scale if expected.dtype.kind == "f" else 0
    return actual.size == expected.size and np.allclose(actual.ravel(), expected.ravel(), 0, tolerance, True)


def reproduces(model: Model, example: Sequence[Array], results: Sequence[Array]) -> bool:
    """Whether the model gives the function's results, on the first rows of the example."""
    total = _batch_size(model, example)
    count = min(total, _CHECKED_ROWS)
    if len(results) != len(model.outputs):
        return False
    inputs = first_rows(example, [port.batch_axis for port in model.inputs], count)
    for port, actual, expected in zip(model.outputs, run(model, inputs), results, strict=True):
        if port.batch_axis is not None:
            shape = list(port.shape)
            shape[port.batch_axis] *= total
            if expected.size != port.size * total:
                return False
            expected = expected.reshape(shape).take(range(actual.shape[port.batch_axis]), port.batch_axis)
        # Another backend rounds otherwise, and a result that should be 0 is all rounding.
        if not is_close(actual, expected, least_scale=10):
            return False
    return True
