"""From a function and an example to a `Model`: along which axes do the inputs and results hold a batch?

An exporter computes each row of a batch alone, from ops that were recorded for a batch of one. That is right
only if no row's results depend on another row, on its own place, or on the batch's size. So each choice of
axes is tried on a small batch. If none passes, the model keeps the example's shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from minitensor.backends.dtypes import UINT8, Array
from minitensor.backends.memory import Shape
from minitensor.policy.export import dependence, weights
from minitensor.policy.export.checking import first_rows, is_close, reproduces, run, run_rows
from minitensor.policy.export.model import Axes, Model, Port
from minitensor.policy.trace import Trace, record
from minitensor.tensor import Tensor, wrap

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_TRIAL_ROWS = 3
_MOST_CHOICES = 256


def model_of(function: Function, example: Sequence[Array], results: Sequence[Array]) -> Model:
    """`results` are the function's on the example. The model is checked against them."""
    for axes in _choices(example):
        model = _batched_model(function, example, axes)
        if model and reproduces(model, example, results):
            return model
    trace = _trace(function, example)
    weights.check_exportable(trace, "network")
    output_shapes = [view.shape[1:] for view in trace.outputs]
    model = _model(trace, [None] * len(example), output_shapes, [None] * len(output_shapes))
    if not reproduces(model, example, results):
        raise ValueError(
            "the network's recorded ops do not give its own result on the example, so it cannot be exported. "
            "Does it use np.random, or a Python value that changes from call to call?"
        )
    return model


def _choices(example: Sequence[Array]) -> list[Axes]:
    """The batch is on axis 0, or on axis 1 as in a sequence or a state. Fewest shared inputs come first."""
    choices: list[Axes] = []
    for count in dict.fromkeys(length for array in example for length in array.shape[:2]):
        options = [[axis for axis, length in enumerate(x.shape[:2]) if length == count] for x in example]
        every_choice = itertools.product(*([*axes, None] for axes in options))
        choices += itertools.islice(every_choice, _MOST_CHOICES)

    def has_batch(axes: Axes) -> bool:
        """The last axis of floats holds features, unless another input shows that it is a batch."""
        batched = [(x, axis) for x, axis in zip(example, axes, strict=True) if axis is not None]
        return any(axis < x.ndim - 1 or x.dtype.kind != "f" for x, axis in batched)

    return sorted(filter(has_batch, choices), key=lambda axes: axes.count(None))


def _batched_model(function: Function, example: Sequence[Array], axes: Axes) -> Model | None:
    generator = np.random.default_rng(0)
    trial = [_varied(x, generator) for x in first_rows(example, axes, _TRIAL_ROWS)]
    row_marks = [_row_marks(x.shape, axis) for x, axis in zip(trial, axes, strict=True)]
    try:
        whole = _trace(function, trial)
        weights.check_exportable(whole, "network")
        marks = dependence.marks_of_outputs(whole, trial, row_marks)
        row = _trace(function, first_rows(example, axes, 1))
    except Exception:  # it is the user's code, on shapes that it need not take
        return None
    if len(row.outputs) != len(whole.outputs):
        return None

    shapes: list[Shape] = []
    output_axes: list[int | None] = []
    for view, (mark,) in zip(row.outputs, marks, strict=True):
        shape = list(mark.shape)
        axis = _axis_of_rows(mark) if mark.size == _TRIAL_ROWS * view.size else None
        if axis is not None:
            shape[axis] //= _TRIAL_ROWS
        elif mark.any() or mark.size != view.size:
            return None
        shapes.append(tuple(shape))
        output_axes.append(axis)
    model = _model(row, axes, shapes, output_axes)

    # The rows are independent. It is left to see that each is computed as it is when alone.
    expected = [result[0] for result in run_rows(whole, [x[None] for x in trial])]
    try:
        is_same = all(map(is_close, run(model, trial), expected))
    except IndexError:  # an index pointed into another row
        return None
    return model if is_same else None


def _varied(array: Array, generator: np.random.Generator) -> Array:
    """An example of zeros would hide much. Integers may be indices, so they stay in their range."""
    if array.dtype.kind == "f":
        return np.asarray(array + generator.random(array.shape), array.dtype)
    highest = max(int(array.max()), 1)
    return np.asarray(generator.integers(int(array.min()), highest, array.shape, endpoint=True), array.dtype)


def _row_marks(shape: Shape, axis: int | None) -> Array:
    """A bit for each row of the trial batch, where the rows are equal blocks along the axis."""
    if axis is None:
        return np.zeros(shape, UINT8)
    bits = np.repeat(1 << np.arange(_TRIAL_ROWS, dtype=UINT8), shape[axis] // _TRIAL_ROWS)
    return bits.reshape([-1 if at == axis else 1 for at in range(len(shape))])


def _axis_of_rows(marks: Array) -> int | None:
    """The axis along which each part of a result depends on its own row alone."""
    for axis, length in enumerate(marks.shape):
        if length % _TRIAL_ROWS == 0 and not (marks & ~_row_marks(marks.shape, axis)).any():
            return axis
    return None


def _trace(function: Function, arrays: Sequence[Array]) -> Trace:
    """To the trace, each array is one row, whatever its own axes are."""

    def on_one_row(*rows: Tensor) -> list[Tensor]:
        results = function([wrap(row.view.sliced([0])) for row in rows])
        return [wrap(result.view.sliced([None])) for result in results]

    return record(on_one_row, *((array.shape, array.dtype) for array in arrays))


def _model(trace: Trace, input_axes: Axes, output_shapes: Sequence[Shape], output_axes: Axes) -> Model:
    def names(stem: str, count: int) -> list[str]:
        return [stem] if count == 1 else [f"{stem}_{at}" for at in range(count)]

    inputs = zip(names("input", len(trace.inputs)), trace.inputs, input_axes, strict=True)
    outputs = zip(names("output", len(trace.outputs)), trace.outputs, output_shapes, output_axes, strict=True)
    return Model(
        trace,
        [Port(name, view.shape[1:], view.dtype, axis) for name, view, axis in inputs],
        [Port(name, shape, view.dtype, axis) for name, view, shape, axis in outputs],
    )
