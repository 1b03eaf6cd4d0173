"""Assigning whole ops to threads, where a Program has chains of ops that do not depend on each other.

An actor's gradient and its critic's are two such chains. Small ops gain more from this than from being split
by rows, since neither thread packs the other's weights, and they seldom wait. The method is HEFT list
scheduling (Topcuoglu, Hariri and Wu, 2002): in order of rank, each op goes to the thread that ends it first.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.backends import passes
from minitensor.backends.cpu.sharing import CAN_FAIL, Access, Placed, accesses, shareable_work, writes_state
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op, Operand

# Costs in multiply-adds, like `shareable_work`.
_OP_COST = 5000  # of starting any op
_WAIT_COST = 30_000  # of waiting for another thread
_ELEMENT_COST = 16  # of moving one element between cores


class Schedule(NamedTuple):
    placed: list[Placed]
    speedup: float  # estimated, over one thread


class _Slot(NamedTuple):
    """When and where an op runs. Slots sort by their end."""

    end: int
    thread: int
    start: int


def _with_separate_memory(ops: Sequence[Op]) -> list[Op]:
    """Give new buffers to intermediates that share memory, since sharing would order independent ops."""
    buffers = {view.buffer for op in ops for view in op.views()}
    buffers_in = Counter(id(buffer.memory) for buffer in buffers)
    new = {
        old: Buffer(old.backend, old.size, old.dtype, old.owner)
        for old in buffers
        if old.owner is not None and buffers_in[id(old.memory)] > 1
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
    """For each op, the positions of the ops that must finish before it starts.

    After a bad index, state must be as it was at that op. So writes to state never pass an op that can fail.
    """
    history: defaultdict[Buffer, list[tuple[Access, int]]] = defaultdict(list)  # with each op's position
    predecessors: list[set[int]] = []
    last_fallible: list[int] = []  # empty until there is one
    state_writes: list[int] = []  # since that op
    for at, op in enumerate(ops):
        earlier: set[int] = set()
        own_accesses = list(accesses(op))
        for buffer, access in own_accesses:
            for other, other_at in reversed(history[buffer]):
                if access.conflicts_with(other):
                    earlier.add(other_at)
                    if other.writes and other.start <= access.start and access.stop <= other.stop:
                        break  # that op has already waited for the older accesses
        for buffer, access in own_accesses:
            history[buffer].append((access, at))

        if op.kind in CAN_FAIL:
            earlier.update(last_fallible, state_writes)
            last_fallible = [at]
            state_writes = []
        elif writes_state(op):
            earlier.update(last_fallible)
            state_writes.append(at)
        predecessors.append(earlier)
    return predecessors


def schedule(program: Sequence[Op], threads: int) -> Schedule:
    ops = _with_separate_memory(program)
    predecessors = _predecessors(ops)
    costs = [_OP_COST + shareable_work([op]) for op in ops]

    # An op's rank is the cost of the longest path from it to the end.
    ranks = costs.copy()
    for at in reversed(range(len(ops))):
        for earlier in predecessors[at]:
            ranks[earlier] = max(ranks[earlier], costs[earlier] + ranks[at])

    busy: list[list[tuple[int, int]]] = [[] for _ in range(threads)]  # each thread's (start, end), in order
    slots: dict[int, _Slot] = {}  # by the op's position

    def earliest_slot(at: int, thread: int) -> _Slot:
        """The first gap on `thread` that is long enough and comes after the op's predecessors."""
        start = 0
        length = costs[at]
        for earlier in predecessors[at]:
            ready = slots[earlier].end
            if slots[earlier].thread != thread:
                ready += _WAIT_COST
                length += _ELEMENT_COST * min(ops[earlier].outputs[0].size, costs[at] // 8)
            start = max(start, ready)
        for busy_from, busy_until in busy[thread]:
            if start + length <= busy_from:
                break
            start = max(start, busy_until)
        return _Slot(start + length, thread, start)

    for at in sorted(range(len(ops)), key=lambda at: -ranks[at]):
        candidates = [0] if ops[at].kind in CAN_FAIL else range(threads)
        slot = min(earliest_slot(at, thread) for thread in candidates)
        slots[at] = slot
        bisect.insort(busy[slot.thread], (slot.start, slot.end))

    order = sorted(slots, key=slots.__getitem__)
    kept = {view.buffer for op in ops for view in op.views() if view.buffer.memory is not None}
    passes.assign_memory([ops[at] for at in order], kept, [slots[at].thread for at in order])
    placed = [{slots[at].thread: ops[at]} for at in order]
    return Schedule(placed, speedup=sum(costs) / slots[order[-1]].end)
