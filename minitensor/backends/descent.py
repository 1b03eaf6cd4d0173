"""A pass for plain SGD: add a weight's gradient straight to the weight, and never store it.

With a small batch, writing a gradient and reading it back costs more than computing it. Plain SGD is linear
in the gradient, so `grad += a @ b` and then `weight -= lr * grad` can be `weight += (-lr * a) @ b`. The step
itself stays, for any gradient that was there before, and returns at once when there was none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from minitensor.backends.dtypes import FLOAT64, INT64, DType
from minitensor.backends.memory import Buffer, Shape, View
from minitensor.backends.ops import SGD_SETTINGS, Op


def _writes(op: Op, *buffers: Buffer) -> bool:
    return any(out.buffer in buffers for out in op.outputs)


def _product_before(ops: Sequence[Op], step: Op) -> int | None:
    """The position of the `gradient += a @ b` that can be fused with the SGD `step`, or None.

    It must be the last op to use the gradient, and no later op may change `a` or `b`.
    """
    weight, gradient = step.outputs
    received = cast(View, step.inputs[1])
    for at in reversed(range(len(ops))):
        if any(view.buffer is gradient.buffer for view in ops[at].views()):
            break
    else:
        return None
    product = ops[at]
    if product.kind != "matmul" or product.function != "identity":
        return None
    adds_to_gradient = product.outputs == (gradient,) and product.inputs[2:] == (gradient,)
    if not adds_to_gradient:
        return None
    a, b, _ = cast(tuple[View, ...], product.inputs)
    if a.size > gradient.size:  # scaling a would cost more than storing the gradient
        return None
    if {a.buffer, b.buffer} & {weight.buffer, gradient.buffer}:
        return None
    set_received = Op("map", "copy", INT64, (received,), (1,))
    later_writes = [op for op in ops[at + 1 :] if _writes(op, a.buffer, b.buffer, received.buffer)]
    return at if later_writes == [set_received] else None


def fuse_sgd_step(ops: Sequence[Op], owner: object) -> list[Op]:
    """Rewrite each plain SGD step that allows it. `owner` is the recording's identity."""

    def new(like: View, shape: Shape, dtype: DType) -> View:
        return View.new(like.buffer.backend, shape, dtype, owner)

    done: list[Op] = []
    for op in ops:
        is_plain_sgd = op.kind == "sgd" and op.function == "plain"
        at = _product_before(done, op) if is_plain_sgd else None
        if at is None:
            done.append(op)
            continue
        weight = op.outputs[0]
        steps, received, settings = cast(tuple[View, ...], op.inputs)
        a, b, _ = cast(tuple[View, ...], done[at].inputs)
        lr = settings.sliced([SGD_SETTINGS.index("lr")])
        sign = settings.sliced([SGD_SETTINGS.index("sign")])
        had_gradient = new(a, (), INT64)
        rate = new(a, (), FLOAT64)
        scaled = new(a, a.shape[::-1], op.dtype)  # a is a transposed batch: scale it in memory order
        # In the product's place, note whether the step has an earlier gradient to apply.
        done[at] = Op("map", "copy", INT64, (had_gradient,), (received,))
        done += [
            op._replace(inputs=(steps, had_gradient, settings)),
            Op("map", "multiply", FLOAT64, (rate,), (lr, sign)),
            Op("map", "negative", FLOAT64, (rate,), (rate,)),
            Op("map", "multiply", op.dtype, (scaled,), (a.permuted((1, 0)), rate)),
            Op("matmul", "identity", op.dtype, (weight,), (scaled.permuted((1, 0)), b, weight)),
        ]
    return done
