"""A trace as Tensor code for a batch of any size, in which each row is computed as if it were alone."""

from __future__ import annotations

import numpy as np

from minitensor.backends import dispatch, recording, selection
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.functions import empty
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
        if op.kind in ("conv", "pool"):
            self.store(out, self._conv(op) if op.kind == "conv" else self._pool(op))
            return
        inputs = [wrap(self.view(x)) for x in op.inputs if isinstance(x, View)]
        if op.kind == "matmul":
            self.store(out, inputs[0] @ inputs[1])
        elif op.kind == "reduce":
            self.store(out, getattr(inputs[0], op.function)(axis=2))
        elif op.kind == "random":
            draw = rand if op.function == "uniform" else randn
            self.store(out, draw(self._count, *out.shape, dtype=op.dtype))
        elif op.kind == "gather" and is_variable(op.inputs[0]):
            self.store(out, inputs[0][self._own_rows(inputs[1])])
        elif op.kind == "gather":
            self.store(out, wrap(dispatch.gather(inputs[0].view, inputs[1].view, op.function)))
        elif op.function == "add":
            wrap(self.view(out)).add_at(self._own_rows(inputs[1]), inputs[0])
        else:
            wrap(self.view(out))[self._own_rows(inputs[1])] = inputs[0]

    def _conv(self, op: Op) -> Tensor:
        """With constant filters, the batch joins the axis of images. Otherwise it joins that of groups."""
        out, a, b = op.views()
        if is_variable(b):
            windows = self._joined(a, axis=0)
            filters = self._joined(b, axis=0)
        else:
            windows = self._joined(a, axis=1)
            filters = b
        result = empty((*windows.shape[:4], out.shape[-1]), op.dtype)
        recording.emit(op._replace(outputs=(result.view,), inputs=(windows, filters)))
        if is_variable(b):
            return result
        groups, *rest = out.shape
        return result.reshape(groups, self._count, *rest).transpose(1, 0, 2, 3, 4, 5)

    def _pool(self, op: Op) -> Tensor:
        out, source = op.views()
        windows = self._joined(source, axis=0)
        result = empty((windows.shape[0], *out.shape[1:]), op.dtype)
        recording.emit(op._replace(outputs=(result.view,), inputs=(windows,)))
        return result

    def _joined(self, view: View, axis: int) -> View:
        """The view for every row, one after another along one of its own axes."""
        rows = self.view(view).broadcast((self._count, *view.shape))
        rows = rows.permuted([*range(1, axis + 1), 0, *range(axis + 1, len(rows.shape))])
        before, (length, *after) = view.shape[:axis], view.shape[axis:]
        return dispatch.reshape(rows, (*before, self._count * length, *after))

    def _own_rows(self, index: Tensor) -> tuple[object, Tensor]:
        """The key with which each row of the batch indexes its own table."""
        return np.arange(self._count)[:, None], index


def run(trace: Trace, *inputs: Tensor) -> list[Tensor]:
    """The trace's constants and the inputs must be on the current backend."""
    batch = _Batch(len(inputs[0]))
    for view, rows in zip(trace.inputs, inputs, strict=True):
        batch.store(view, rows)
    for op, finished in zip(trace.ops, trace.finished_buffers(), strict=True):
        batch.apply(op)
        for buffer in finished:
            batch.release(buffer)
    return [wrap(batch.view(view.sliced([0]))) for view in trace.outputs]
