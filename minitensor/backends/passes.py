"""Rewrites of a recording that leave its results as they were."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import FUNCTIONS, Op, Operand


def drop_unused(ops: Sequence[Op], results: Collection[Buffer]) -> list[Op]:
    """Keep the ops that lead to a result, or to a tensor that outlives the recording.

    A layer can therefore always compute its input's gradient. For a first layer, this pass removes it.
    """
    needed = set(results)
    kept = []
    for op in reversed(ops):
        if any(out.buffer.owner is None or out.buffer in needed for out in op.outputs):
            kept.append(op)
            needed.update(view.buffer for view in op.views())
    return kept[::-1]


def _has_dense_rows(operand: View, like: View) -> bool:
    """Whether `operand`, broadcast to `like`, has its dtype and contiguous rows."""
    if operand.dtype != like.dtype:
        return False
    return like.shape[-1] == 1 or operand.broadcast(like.shape).strides[-1] == 1


def _is_zero(operand: Operand) -> bool:
    return not isinstance(operand, View) and operand == 0


def _is_whole(view: View) -> bool:
    return view.size == view.buffer.size and view.contiguous


def _in_shape_of(link: View, second: Op) -> Op:
    """A map over whole buffers does the same in any shape, so it may take that of the op before it."""
    if not _is_whole(link) or not all(_is_whole(view) and view.size == link.size for view in second.views()):
        return second
    inputs = tuple(link._replace(buffer=x.buffer) if isinstance(x, View) else x for x in second.inputs)
    return second._replace(outputs=(link._replace(buffer=second.outputs[0].buffer),), inputs=inputs)


def _gated_pool(first: Op, second: Op) -> Op | None:
    """Max pooling's gradient and then that of the ReLU before it: only a positive maximum gets a gradient."""
    link = first.outputs[0]
    out, *operands = second.views()
    if second.function != "gate" or len(operands) != 2 or operands[0].buffer is not link.buffer:
        return None
    gates_by_pools_input = first.inputs[0] == link._replace(buffer=operands[1].buffer)
    covers_all = all(_is_whole(view) and view.size == link.size for view in second.views())
    has_one_dtype = all(view.dtype == first.dtype for view in second.views())
    if not (gates_by_pools_input and covers_all and has_one_dtype):
        return None
    return first._replace(function="gated_max_gradient", outputs=(link._replace(buffer=out.buffer),))


def _merged(first: Op, second: Op) -> Op | None:
    """One op that does both, where `second` is a map and the only reader of `first`'s output."""
    link = first.outputs[0]  # the intermediate that would disappear
    overwrites_input = any(isinstance(x, View) and x.buffer is second.outputs[0].buffer for x in first.inputs)
    if overwrites_input or first.dtype != second.dtype:
        return None
    if first.function == "max_gradient":
        return _gated_pool(first, second)

    second = _in_shape_of(link, second)
    out = second.outputs[0]
    others = [operand for operand in second.inputs if operand != link]
    reads_link_once = len(others) == len(second.inputs) - 1
    if not reads_link_once or out.shape != link.shape:
        return None

    # x * (0 < y), which is ReLU's backward pass.
    if first.function == "less" and _is_zero(first.inputs[0]) and second.function == "multiply":
        return Op("map", "gate", first.dtype, (out,), (others[0], first.inputs[1]))

    # Everything else folds into a product that has no function yet.
    if first.kind not in ("matmul", "conv") or first.function != "identity" or not _has_dense_rows(out, link):
        return None
    if second.function == "copy":
        return first._replace(outputs=(out,))
    has_addend = len(first.inputs) > 2
    if not has_addend and others and isinstance(extra := others[0], View):
        adds = second.function == "add"
        gates = second.function == "gate" and second.inputs[0] == link and extra.buffer is not out.buffer
        function = "identity" if adds else "gate"
        if (adds or gates) and function in FUNCTIONS[first.kind] and _has_dense_rows(extra, link):
            return Op(first.kind, function, first.dtype, (out,), (*first.inputs, extra.broadcast(out.shape)))
    if second.function == "maximum" and _is_zero(others[0]):
        return first._replace(function="relu", outputs=(out,))
    if second.function == "tanh" and "tanh" in FUNCTIONS[first.kind]:
        return first._replace(function="tanh", outputs=(out,))
    return None


def fuse(ops: Sequence[Op], results: Collection[Buffer]) -> list[Op]:
    """Fold a bias, an `=` or `+=`, an activation or a ReLU's `* (y > 0)` into the product before it."""
    uses = Counter(view.buffer for op in ops for view in op.views())
    fused: list[Op] = []
    for op in ops:
        while fused and op.kind == "map":
            link = fused[-1].outputs[0].buffer
            # Two uses are the previous op's write and one read.
            is_read_once = link.owner is not None and link not in results and uses[link] == 2
            merged = _merged(fused[-1], op) if is_read_once else None
            if merged is None:
                break
            op = merged
            fused.pop()
        fused.append(op)
    return fused
