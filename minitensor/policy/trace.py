"""What a function of tensors computes for one row of a batch, as data: its ops and their constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import dtypes, passes, recording, selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array, DType
from minitensor.backends.memory import Buffer, Shape, View
from minitensor.backends.ops import Op, Operand
from minitensor.functions import empty
from minitensor.tensor import Tensor

_VARIABLE = object()  # the owner of every variable, which keeps it from getting memory


class Trace(NamedTuple):
    """A buffer is either a constant, which no op writes, or a variable, of which each row has its own.

    An input is a variable that no op writes. The first op to touch any other variable writes all of it.
    A `matmul` is a plain product, and a `random` op has no inputs: it draws from the caller's stream.
    """

    inputs: list[View]  # like the outputs, each has a first axis of length 1, for the batch
    ops: list[Op]
    outputs: list[View]

    def buffers(self) -> list[Buffer]:
        """Each one once, in the order of their first use."""
        views = [*self.inputs, *(view for op in self.ops for view in op.views()), *self.outputs]
        return list(dict.fromkeys(view.buffer for view in views))

    def on(self, backend: Backend) -> Trace:
        """The same, with copies of its constants on `backend`."""
        copies = {
            old: constant(values(flat(old)), backend).buffer for old in self.buffers() if old.owner is None
        }
        return self._replace(ops=[_with_buffers(op, copies) for op in self.ops])


def variable(size: int, dtype: DType) -> Buffer:
    return Buffer(selection.named("numpy"), size, dtype, _VARIABLE)


def constant(array: Array, backend: Backend | None = None) -> View:
    return recording.constant(backend or selection.named("numpy"), array)


def is_variable(operand: Operand) -> bool:
    return isinstance(operand, View) and operand.buffer.owner is not None


def values(view: View) -> Array:
    """A copy of a constant's."""
    return view.buffer.backend.read(view)


def flat(buffer: Buffer) -> View:
    return View(buffer, (buffer.size,), (1,))


def is_whole(view: View) -> bool:
    """Whether it is all of its buffer, in order."""
    return view.size == view.buffer.size and view.contiguous


def overwrites(op: Op) -> bool:
    """Whether nothing is left of what its output's buffer held before."""
    return op.kind != "scatter" and is_whole(op.outputs[0])


def _with_buffers(op: Op, buffers: dict[Buffer, Buffer]) -> Op:
    def moved(x: Any) -> Any:
        return x._replace(buffer=buffers.get(x.buffer, x.buffer)) if isinstance(x, View) else x

    return op._replace(outputs=tuple(map(moved, op.outputs)), inputs=tuple(map(moved, op.inputs)))


class _Tracer:
    """Follows a recording op by op. What depends on no input is computed now, and becomes a constant.

    Writes go to copies. So the recorded tensors never change, and each run starts from the same state.
    """

    def __init__(self, inputs: Sequence[View]) -> None:
        self.ops: list[Op] = []
        # What stands for each recorded buffer at this point of the recording.
        self._current = {view.buffer: variable(view.size, view.dtype) for view in inputs}
        self._writable: set[Buffer] = set()

    def read(self, view: View) -> View:
        buffer = view.buffer
        if buffer not in self._current:
            has_values = buffer.owner is None
            array = values(flat(buffer)) if has_values else np.zeros(buffer.size, buffer.dtype)
            self._current[buffer] = constant(array).buffer
        return view._replace(buffer=self._current[buffer])

    def as_variable(self, view: View, keep_values: bool = True) -> View:
        """The view, in a variable that ops may write."""
        if self._current.get(view.buffer) not in self._writable:
            fresh = variable(view.buffer.size, view.dtype)
            if keep_values:
                is_blank = view.buffer.owner is not None and view.buffer not in self._current
                before = 0 if is_blank else self.read(flat(view.buffer))
                self.ops.append(Op("map", "copy", dtypes.arithmetic(view.dtype), (flat(fresh),), (before,)))
            self._current[view.buffer] = fresh
            self._writable.add(fresh)
        return self.read(view)

    def follow(self, op: Op) -> None:
        if op.kind not in ("map", "matmul", "reduce", "gather", "scatter", "random"):
            raise ValueError(f"a forward pass cannot be saved with a {op.kind!r} op in it")
        (out,) = op.outputs
        given = () if op.kind == "random" else op.inputs
        number = float if op.dtype.kind == "f" else int
        inputs = tuple(self.read(x) if isinstance(x, View) else number(x) for x in given)
        target = self._current.get(out.buffer)
        is_in_variable = target is not None and target.owner is not None
        if op.kind == "random" or is_in_variable or any(map(is_variable, inputs)):
            out = self.as_variable(out, keep_values=not overwrites(op))
            self.ops.append(op._replace(outputs=(out,), inputs=inputs))
        else:
            # Earlier ops may read the constant as it was, so the result goes to a copy.
            self._current[out.buffer] = constant(values(self.read(flat(out.buffer)))).buffer
            selection.named("numpy").execute(op._replace(outputs=(self.read(out),), inputs=inputs))


def record(function: Callable[..., Sequence[Tensor]], *rows: tuple[Shape, DType]) -> Trace:
    """Record `function` on the current backend, for batches of one row with these shapes and dtypes."""
    with recording.record(selection.current()) as recorded:
        arguments = [empty((1, *shape), dtype) for shape, dtype in rows]
        results = [result.view for result in function(*arguments)]
    tracer = _Tracer([argument.view for argument in arguments])
    inputs = [tracer.read(argument.view) for argument in arguments]
    for op in recorded.ops:
        tracer.follow(op)
    outputs = [tracer.as_variable(result) for result in results]
    return Trace(inputs, passes.drop_unused(tracer.ops, {view.buffer for view in outputs}), outputs)
