"""What a function of tensors computes for one row of a batch, as data: its ops and their constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import dtypes, passes, recording, selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array, DType
from minitensor.backends.memory import Buffer, Shape, View, row_major_strides
from minitensor.backends.ops import Op, Operand
from minitensor.functions import empty
from minitensor.tensor import Tensor

KINDS = ("map", "matmul", "conv", "pool", "reduce", "gather", "scatter", "random")
_VARIABLE = object()  # the owner of every variable, which keeps it from getting memory


class Trace(NamedTuple):
    """A buffer is either a constant, which no op writes, or a variable, of which each row has its own.

    An input is a variable that no op writes. The first op to touch any other variable writes all of it.
    A `matmul` or a `conv` is a plain product, and a `pool` is a "max". A `random` op has no inputs: it draws
    from the caller's stream.
    """

    inputs: list[View]  # like the outputs, each has a first axis of length 1, for the batch
    ops: list[Op]
    outputs: list[View]

    def buffers(self) -> list[Buffer]:
        """Each one once, in the order of their first use."""
        views = [*self.inputs, *(view for op in self.ops for view in op.views()), *self.outputs]
        return list(dict.fromkeys(view.buffer for view in views))

    def finished_buffers(self) -> list[list[Buffer]]:
        """For each op, the buffers that nothing needs after it."""
        last_use = {view.buffer: at for at, op in enumerate(self.ops) for view in op.views()}
        results = {view.buffer for view in self.outputs}
        finished: list[list[Buffer]] = [[] for _ in self.ops]
        for buffer, at in last_use.items():
            if buffer not in results:
                finished[at].append(buffer)
        return finished

    def on(self, backend: Backend) -> Trace:
        """The same, with copies of its constants on `backend`."""
        copies = {
            old: constant(values(flat(old)), backend).buffer for old in self.buffers() if old.owner is None
        }
        return self._replace(ops=[with_buffers(op, copies) for op in self.ops])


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


def with_buffers(op: Op, buffers: dict[Buffer, Buffer]) -> Op:
    """The same op on other buffers."""

    def moved(x: Any) -> Any:
        return x._replace(buffer=buffers.get(x.buffer, x.buffer)) if isinstance(x, View) else x

    return op._replace(outputs=tuple(map(moved, op.outputs)), inputs=tuple(map(moved, op.inputs)))


def _copy(target: View, source: Operand) -> Op:
    return Op("map", "copy", dtypes.arithmetic(target.dtype), (target,), (source,))


def _compact(view: View) -> Operand:
    """A constant, or one number if all its elements are the same."""
    array = values(view)
    bits = array.view(f"u{array.itemsize}")  # 0.0 and -0.0 differ
    number = float if view.dtype.kind == "f" else int
    return number(array.flat[0]) if bits.min() == bits.max() else view


def _check_is_traceable(op: Op) -> None:
    if op.kind == recording.HOST:
        raise ValueError(
            "a forward pass that calls Python on the host, as argsort does, cannot be saved or exported"
        )
    if op.kind not in KINDS or op.function == "max_gradient":
        raise ValueError(f"a forward pass cannot be saved or exported with the op {op.kind} {op.function}")


class _Tracer:
    """Follows a recording op by op. What depends on no input is computed now, and becomes a constant.

    Writes go to copies. So the recorded tensors never change, and each run starts from the same state.
    """

    def __init__(self, inputs: Sequence[View]) -> None:
        self.ops: list[Op] = []
        # What stands for each recorded buffer at this point of the recording.
        self._current = {view.buffer: variable(view.size, view.dtype) for view in inputs}
        self._writable: set[Buffer] = set()  # the variables that are not inputs
        self._in_use: set[Buffer] = set()  # what the ops so far have read or written

    def _append(self, op: Op) -> None:
        self.ops.append(op)
        self._in_use.update(view.buffer for view in op.views())

    def _is_blank(self, buffer: Buffer) -> bool:
        """Whether it is an intermediate that nothing has written yet."""
        return buffer.owner is not None and buffer not in self._current

    def read(self, view: View) -> View:
        buffer = view.buffer
        if buffer not in self._current:
            array = np.zeros(buffer.size, buffer.dtype) if self._is_blank(buffer) else values(flat(buffer))
            self._current[buffer] = constant(array).buffer
        return view._replace(buffer=self._current[buffer])

    def as_variable(self, view: View, keep_values: bool = True) -> View:
        """The view, in a variable that ops may write."""
        buffer = view.buffer
        if self._current.get(buffer) not in self._writable:
            fresh = variable(buffer.size, view.dtype)
            if keep_values and self._is_blank(buffer):
                self._append(_copy(flat(fresh), 0))
            elif keep_values:
                before = self.read(flat(buffer))
                self._append(_copy(flat(fresh), before if is_variable(before) else _compact(before)))
            self._current[buffer] = fresh
            self._writable.add(fresh)
        return self.read(view)

    def follow(self, op: Op) -> None:
        _check_is_traceable(op)
        (out,) = op.outputs
        given = () if op.kind == "random" else op.inputs
        number = float if op.dtype.kind == "f" else int
        op = op._replace(inputs=tuple(self.read(x) if isinstance(x, View) else number(x) for x in given))
        is_constant = op.kind != "random" and not any(map(is_variable, op.inputs))
        target = self._current.get(out.buffer)
        if is_constant and (target is None or target.owner is None):
            self._compute(op)
            return
        if is_constant and op.kind not in ("map", "scatter"):  # a constant result goes into a variable
            result = constant(np.zeros(out.shape, out.dtype))
            selection.named("numpy").execute(op._replace(outputs=(result,)))
            op = _copy(out, _compact(result))
        out = self.as_variable(out, keep_values=not overwrites(op))
        inputs = tuple(self._apart_from(out, x, op) if isinstance(x, View) else x for x in op.inputs)
        self._append(op._replace(outputs=(out,), inputs=inputs))

    def _apart_from(self, out: View, source: View, op: Op) -> View:
        """Only a map may read the buffer that it writes, and only the very same view of it."""
        if source.buffer is not out.buffer or (op.kind == "map" and source == out):
            return source
        copy = View(variable(source.size, source.dtype), source.shape, row_major_strides(source.shape))
        self._append(_copy(copy, source))
        return copy

    def _compute(self, op: Op) -> None:
        """Run an op on constants."""
        (out,) = op.outputs
        if self._is_blank(out.buffer) and op.function == "copy" and not isinstance(op.inputs[0], View):
            # The rest is arbitrary, so it gets the same number. Then an image's padding needs no array.
            out = flat(out.buffer)
        before = self.read(flat(out.buffer))
        if before.buffer in self._in_use:  # earlier ops read the constant as it was
            self._current[out.buffer] = constant(values(before)).buffer
        selection.named("numpy").execute(op._replace(outputs=(self.read(out),)))


def record(function: Callable[..., Sequence[Tensor]], *rows: tuple[Shape, DType]) -> Trace:
    """Record `function` on the current backend, for batches of one row with these shapes and dtypes."""
    with recording.record(selection.current()) as recorded:
        recorded.is_for_export = True
        arguments = [empty((1, *shape), dtype) for shape, dtype in rows]
        results = [result.view for result in function(*arguments)]
    tracer = _Tracer([argument.view for argument in arguments])
    inputs = [tracer.read(argument.view) for argument in arguments]
    for op in recorded.ops:
        tracer.follow(op)
    outputs = [tracer.as_variable(result) for result in results]
    return Trace(inputs, passes.drop_unused(tracer.ops, {view.buffer for view in outputs}), outputs)
