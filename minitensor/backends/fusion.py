"""A pass that joins float32 elementwise ops, and the sums along rows between them, into `fused` ops.

A fused op goes through its (rows, columns) once, and keeps its intermediates out of memory. Its `steps` do
the arithmetic of the ops that it replaces, in the same order, so the results have the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from minitensor.backends.dtypes import BOOL, FLOAT32
from minitensor.backends.memory import Buffer, Shape, View
from minitensor.backends.ops import CAN_FAIL, COMPARISONS, Op, Operand, Step, writes_state

FUSIBLE = (
    *("copy", "negative", "abs", "sign", "add", "subtract", "multiply", "divide"),
    *("minimum", "maximum", "clip", "where", "gate", "lerp"),
    *("sqrt", "exp", "log", "tanh", "sigmoid", "erf"),
    *COMPARISONS,
)
MOST_OPS = 40  # in one fused op. Each has up to four operands
# The lengths of row for which a fused op may also compute one value for each row, such as a sum.
# Shorter rows are faster with several rows in a vector, and longer ones do not stay in the L1 cache.
_SHORTEST_ROW = 32
_LONGEST_ROW = 2048


class _Member(NamedTuple):
    """An op whose views all have its group's shape. A value for each row has a column stride of 0."""

    function: str
    out: View
    inputs: tuple[Operand, ...]
    per_row: bool  # whether it computes one value for each row


def _is_fusible(op: Op) -> bool:
    out = op.outputs[0]
    if op.dtype != FLOAT32:
        return False
    if op.kind == "reduce":
        return op.function == "sum" and out.shape[1] == 1
    stores_as_computed = out.dtype == FLOAT32 or (out.dtype == BOOL and op.function in COMPARISONS)
    return op.kind == "map" and op.function in FUSIBLE and stores_as_computed


def _shapes_for(op: Op) -> list[Shape]:
    """The (rows, columns) that could suit an op, with the longest rows first."""
    out, *sources = op.views()
    if op.kind == "reduce":
        return [sources[0].shape[:2]]
    shapes: list[Shape] = [(1, out.size)]
    rows = 1
    for length in out.shape[:-1]:
        rows *= length
        shapes.append((rows, out.size // rows))
    return shapes


def _as_matrix(view: View, own_shape: Shape, shape: Shape) -> View | None:
    """The view in `own_shape`, broadcast to `shape`. An axis of length 1 gets a stride of 0."""
    reshaped = view.reshaped(own_shape)
    if reshaped is None:
        return None
    strides = tuple(0 if n == 1 else stride for n, stride in zip(own_shape, reshaped.strides, strict=True))
    return View(view.buffer, shape, strides, reshaped.offset)


def _as_member(op: Op, shape: Shape) -> _Member | None:
    """The op as part of a group of that shape, or None if it does not fit."""
    rows, columns = shape
    out = op.outputs[0]
    per_row = out.size == rows and _SHORTEST_ROW <= columns <= _LONGEST_ROW
    out_shape = (rows, 1) if per_row else shape
    if not per_row and out.size != rows * columns:
        return None

    inputs: list[Operand | None] = []
    for x in op.inputs:
        if not isinstance(x, View):
            inputs.append(x)
        elif op.kind == "reduce":
            inputs.append(_as_matrix(x, shape, shape) if per_row and x.shape[:2] == shape else None)
        else:
            inputs.append(_as_matrix(x.broadcast(out.shape), out_shape, shape))
    fitting = tuple(x for x in inputs if x is not None)
    matrix = _as_matrix(out, out_shape, shape)
    if matrix is None or len(fitting) < len(inputs):
        return None
    return _Member(op.function, matrix, fitting, per_row)


def _members(ops: Sequence[Op], shape: Shape) -> list[_Member] | None:
    """The ops as one group of that shape, or None if they cannot be one."""
    members = []
    for op in ops:
        member = _as_member(op, shape)
        if member is None:
            return None
        members.append(member)

    # Elements are computed in any order. So whatever is written must be seen through one view only.
    written = {member.out.buffer: member.out for member in members}
    for member in members:
        for view in (member.out, *member.inputs):
            if isinstance(view, View) and written.get(view.buffer, view) != view:
                return None
    return members


class _Group:
    """Ops that become one. With no `members`, it is a single op that stays as it is."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.members: list[_Member] = []

    def prepend(self, op: Op) -> bool:
        """Put an op before the others, if a shape suits them all. Returns whether it did."""
        if not _is_fusible(op) or len(self.ops) == MOST_OPS:
            return False
        shapes = _shapes_for(op)
        if self.members:
            shapes.insert(0, self.members[0].out.shape)
        for shape in shapes:
            if members := _members([op, *self.ops], shape):
                self.ops.insert(0, op)
                self.members = members
                return True
        return False


def _groups(ops: Sequence[Op]) -> list[_Group]:
    """From last to first, each op joins the next op that must come after it, which is usually its reader."""
    groups: list[_Group] = []  # from last to first, so a higher number runs sooner
    next_use: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    next_fallible = -1
    for op in reversed(ops):
        must_follow = [next_use.get(out.buffer, -1) for out in op.outputs]
        must_follow += [next_write.get(view.buffer, -1) for view in op.views()]
        if writes_state(op):  # after a bad index, state must be as it was at that op
            must_follow.append(next_fallible)
        at = max(must_follow)
        if at < 0 or not (groups[at].members and groups[at].prepend(op)):
            at = len(groups)
            groups.append(_Group())
            if not groups[at].prepend(op):
                groups[at].ops.append(op)

        for view in op.views():
            next_use[view.buffer] = max(at, next_use.get(view.buffer, -1))
        for out in op.outputs:
            next_write[out.buffer] = at
        if op.kind in CAN_FAIL:
            next_fallible = at
    return groups[::-1]


def _fused(members: Sequence[_Member], stored: Collection[Buffer]) -> Op:
    """The members as steps. Of what they write, only the `stored` buffers reach memory."""
    last_writers = {member.out: member for member in members if member.out.buffer in stored}
    outputs = list(last_writers)
    inputs: list[Operand] = []
    steps: list[Step] = []
    computed: dict[Operand, int] = {}  # the step that has each written view's latest value

    def step_for(x: Operand) -> int:
        if x in computed:
            return computed[x]
        if not isinstance(x, View) or x not in inputs:
            inputs.append(x)
        position = inputs.index(x) if isinstance(x, View) else len(inputs) - 1
        per_row = not isinstance(x, View) or x.strides[1] == 0
        steps.append(Step("load", (), per_row, len(outputs) + position))
        return len(steps) - 1

    for member in members:
        arguments = tuple(map(step_for, member.inputs))
        steps.append(Step(member.function, arguments, member.per_row))
        computed[member.out] = len(steps) - 1
        if last_writers.get(member.out) is member:
            steps.append(Step("store", (len(steps) - 1,), member.per_row, outputs.index(member.out)))
    return Op("fused", "", FLOAT32, tuple(outputs), tuple(inputs), tuple(steps))


def fuse_elementwise(ops: Sequence[Op], results: Collection[Buffer]) -> list[Op]:
    """The same work in fewer ops. No two of their buffers may share memory."""
    uses = Counter(view.buffer for op in ops for view in op.views())
    fused = []
    for group in _groups(ops):
        own_uses = Counter(view.buffer for op in group.ops for view in op.views())
        stored = {
            buffer
            for buffer, count in own_uses.items()
            if buffer.owner is None or buffer in results or count < uses[buffer]
        }
        is_one_scalar = len(group.ops) == 1 and all(view.size == 1 for view in group.ops[0].views())
        if not group.members or is_one_scalar:
            fused += group.ops
        elif any(member.out.buffer in stored for member in group.members):
            fused.append(_fused(group.members, stored))
    return fused
