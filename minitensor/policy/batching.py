"""A trace as Tensor code for a batch of any size, in which each row is computed as if it were alone."""

from __future__ import annotations

import numpy as np

from minitensor.backends import dispatch, recording, selection
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.policy.trace import Trace, is_variable, is_whole
from minitensor.random import rand, randn
from minitensor.tensor import Tensor, wrap


class _Batch:
    """A variable of `size` elements becomes a buffer of (count, size). All rows share the constants."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._buffers: dict[Buffer, Buffer] = {}

    def view(self, view: View) -> View:
        """(count, *shape) for a variable. A constant stays as it is, and broadcasts."""
        buffer, shape, strides, offset = view
        if buffer.owner is None:
            return view
        if buffer not in self._buffers:
            rows = recording.allocate(selection.current(), (self._count, buffer.size), buffer.dtype)
            self._buffers[buffer] = rows.buffer
        offset = offset if self._count else 0
        return View(self._buffers[buffer], (self._count, *shape), (buffer.size, *strides), offset)

    def store(self, out: View, result: Tensor) -> None:
        rows = result.view
        if is_whole(out) and is_whole(rows):
            self._buffers[out.buffer] = rows.buffer  # which saves a copy
        else:
            dispatch.assign(self.view(out), dispatch.reshape(rows, (self._count, *out.shape)))

    def release(self, buffer: Buffer) -> None:
        """Free a variable that no later op needs, which matters for a large batch."""
        self._buffers.pop(buffer, None)

    def _aligned(self, view: View, out: View) -> View:
        """A map's operand. The batch replaces a first axis of 1, so that a bias fuses with its product."""
        buffer, shape, strides, offset = view
        missing = len(out.shape) - len(shape)
        first = 1 if out.shape[:1] == (1,) else 0
        shape = (1,) * missing + shape
        strides = (0,) * missing + strides
        return self.view(View(buffer, shape[first:], strides[first:], offset))

    def apply(self, op: Op) -> None:
        (out,) = op.outputs
        if op.kind == "map":
            operands = [self._aligned(x, out) if isinstance(x, View) else x for x in op.inputs]
            dispatch.map_into(self._aligned(out, out), op.function, op.dtype, *operands)
            return
        inputs = [wrap(self.view(x)) for x in op.inputs if isinstance(x, View)]
        if op.kind == "matmul":
            self.store(out, inputs[0] @ inputs[1])
        elif op.kind == "reduce":
            self.store(out, getattr(inputs[0], op.function)(axis=2))
        elif op.kind == "random":
            draw = rand if op.function == "uniform" else randn
            self.store(out, draw(self._count, *out.shape, dtype=op.dtype))
        elif op.kind == "gather":
            table, index = inputs
            self.store(out, table[self._own_rows(index)] if is_variable(op.inputs[0]) else table[index])
        elif op.function == "add":
            wrap(self.view(out)).add_at(self._own_rows(inputs[1]), inputs[0])
        else:
            wrap(self.view(out))[self._own_rows(inputs[1])] = inputs[0]

    def _own_rows(self, index: Tensor) -> tuple[object, Tensor]:
        """The key with which each row of the batch indexes its own table."""
        return np.arange(self._count)[:, None], index


def run(trace: Trace, *inputs: Tensor) -> list[Tensor]:
    """The trace's constants and the inputs must be on the current backend."""
    batch = _Batch(len(inputs[0]))
    for view, rows in zip(trace.inputs, inputs, strict=True):
        batch.store(view, rows)
    last_use = {view.buffer: op for op in trace.ops for view in op.views()}
    results = {view.buffer for view in trace.outputs}
    for op in trace.ops:
        batch.apply(op)
        for view in op.views():
            if last_use[view.buffer] is op and view.buffer not in results:
                batch.release(view.buffer)
    return [wrap(batch.view(view.sliced([0]))) for view in trace.outputs]
