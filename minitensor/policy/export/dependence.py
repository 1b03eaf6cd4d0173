"""Which inputs each result of a trace depends on. It follows the ops, so no numbers can hide one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from minitensor.backends import selection
from minitensor.backends.dtypes import UINT8, Array
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.policy.trace import Trace, constant, values, with_buffers

_union = np.bitwise_or.reduce


def _propagate(op: Op, out: Array, inputs: Sequence[Array], index: Array | None) -> None:
    """Give each element of the output the marks of all the elements that it is computed from."""
    match op.kind:
        case "matmul":
            a, b = inputs
            out[...] = _union(a, axis=1)[:, None] | _union(b, axis=0)
        case "conv":
            a, b = inputs
            out[...] = _union(a, axis=(4, 5, 6))[..., None] | _union(b, axis=(1, 2, 3))[:, None, None, None]
        case "pool":
            out[...] = _union(inputs[0], axis=(3, 4))
        case "reduce":
            out[...] = _union(inputs[0], axis=1)
        case "gather":
            table, index_marks = inputs
            out[...] = table[index] | index_marks[:, None]
        case "scatter":
            rows, index_marks = inputs
            np.bitwise_or.at(out, np.asarray(index), rows | index_marks[:, None])
        case "map":
            out[...] = functools.reduce(np.bitwise_or, inputs, np.zeros((), UINT8))


def marks_of_outputs(trace: Trace, inputs: Sequence[Array], marks: Sequence[Array]) -> list[Array]:
    """Each element of the inputs has some bits as its mark. A result's mark is the union of its sources'.

    The trace is also run on `inputs`, since a gather or a scatter follows the values of its indices.
    """
    memory: dict[Buffer, Buffer] = {}  # the values of each variable
    marked: dict[Buffer, Array] = {}

    def marks_of(view: View) -> Array:
        if view.buffer not in marked:
            marked[view.buffer] = np.zeros(view.buffer.size, UINT8)
        return np.ndarray(view.shape, UINT8, marked[view.buffer], view.offset, view.strides)

    for view, array, mark in zip(trace.inputs, inputs, marks, strict=True):
        memory[view.buffer] = constant(array).buffer
        marks_of(view)[...] = mark
    for op, finished in zip(trace.ops, trace.finished_buffers(), strict=True):
        out, *sources = op.views()
        if out.buffer not in memory:
            memory[out.buffer] = constant(np.zeros(out.buffer.size, out.dtype)).buffer
        runnable = with_buffers(op, memory)
        selection.named("numpy").execute(runnable)
        index = values(list(runnable.views())[-1]) if op.kind in ("gather", "scatter") else None
        _propagate(op, marks_of(out), list(map(marks_of, sources)), index)
        for buffer in finished:
            memory.pop(buffer, None)
            marked.pop(buffer, None)
    return list(map(marks_of, trace.outputs))
