"""Dealing whole ops to threads, where a Program has strands that do not depend on each other.

An actor's gradient and its critic's are two such strands. Small ops gain more from this than from being cut
by rows, since neither thread packs the other's weights, and they seldom wait. The schedule is list scheduling
by the longest way to the end (Topcuoglu, Hariri and Wu, 2002).
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.backends import passes
from minitensor.backends.cpu.sharing import CHECKED, Placed, accesses, shareable_work, writes_lasting
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op, Operand

# In multiply-adds, like `shareable_work`: any op, a wait, and an element that moves between cores.
_OP_COST, _WAIT_COST, _ELEMENT_COST = 5000, 30_000, 16


class Schedule(NamedTuple):
    placed: list[Placed]
    speedup: float  # by the estimate


def _apart(ops: Sequence[Op]) -> list[Op]:
    """Intermediates that took turns in one memory would tie the strands together, so they get new buffers."""
    buffers = {view.buffer for op in ops for view in op.views()}
    tenants = Counter(id(buffer.memory) for buffer in buffers)
    new = {
        old: Buffer(old.backend, old.size, old.dtype, old.owner)
        for old in buffers
        if old.owner is not None and tenants[id(old.memory)] > 1
    }

    def moved(view: View) -> View:
        return view._replace(buffer=new.get(view.buffer, view.buffer))

    def operand(x: Operand) -> Operand:
        return moved(x) if isinstance(x, View) else x

    return [
        op._replace(outputs=tuple(map(moved, op.outputs)), inputs=tuple(map(operand, op.inputs)))
        for op in ops
    ]


def _predecessors(ops: Sequence[Op]) -> list[set[int]]:
    """A bad index must leave lasting tensors as they were at that op, so writes do not pass a check."""
    history: defaultdict[Buffer, list[tuple[int, int, bool, int]]] = defaultdict(list)
    before: list[set[int]] = []
    checked, written = list[int](), list[int]()  # the last check, and the lasting writes since
    for at, op in enumerate(ops):
        earlier, own = set[int](), list(accesses(op))
        for buffer, start, stop, writes in own:
            for their_start, their_stop, they_write, other in reversed(history[buffer]):
                if (writes or they_write) and start < their_stop and their_start < stop:
                    earlier.add(other)
                    if they_write and their_start <= start and stop <= their_stop:
                        break  # that op has waited for those before it
        for buffer, start, stop, writes in own:
            history[buffer].append((start, stop, writes, at))
        if op.kind in CHECKED:
            earlier, checked, written = earlier.union(checked, written), [at], []
        elif writes_lasting(op):
            earlier.update(checked)
            written.append(at)
        before.append(earlier)
    return before


def schedule(program: Sequence[Op], threads: int) -> Schedule:
    ops = _apart(program)
    before, costs = _predecessors(ops), [_OP_COST + shareable_work([op]) for op in ops]
    to_the_end = costs.copy()
    for at in reversed(range(len(ops))):
        for earlier in before[at]:
            to_the_end[earlier] = max(to_the_end[earlier], costs[earlier] + to_the_end[at])

    busy: list[list[tuple[int, int]]] = [[] for _ in range(threads)]  # each thread's spans, in order
    ends: dict[int, tuple[int, int]] = {}  # an op's end, and its thread

    def slot(at: int, thread: int) -> tuple[int, int, int]:
        """Its end, thread and start, in the first gap that it fits."""
        start, length = 0, costs[at]
        for earlier in before[at]:
            end, theirs = ends[earlier]
            start = max(start, end + _WAIT_COST * (theirs != thread))
            length += _ELEMENT_COST * min(ops[earlier].outputs[0].size, costs[at] // 8) * (theirs != thread)
        for taken_from, taken_until in busy[thread]:
            if start + length <= taken_from:
                break
            start = max(start, taken_until)
        return start + length, thread, start

    for at in sorted(range(len(ops)), key=lambda at: -to_the_end[at]):
        end, thread, start = min(slot(at, one) for one in range(1 if ops[at].kind in CHECKED else threads))
        ends[at], busy[thread] = (end, thread), sorted([*busy[thread], (start, end)])

    order = sorted(ends, key=ends.__getitem__)
    kept = {view.buffer for op in ops for view in op.views() if view.buffer.memory is not None}
    passes.assign_memory([ops[at] for at in order], kept, [ends[at][1] for at in order])
    return Schedule([{ends[at][1]: ops[at]} for at in order], sum(costs) / max(ends.values())[0])
