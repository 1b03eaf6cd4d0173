"""Memory for a Program's intermediates. Those that are never alive together share it, to stay in cache."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op, Operand


def assign_memory(
    ops: Sequence[Op],
    results: Collection[Buffer] = (),
    threads: Sequence[int] = (),
    spare: Iterable[Buffer] = (),
) -> None:
    """Give memory to each intermediate that has none. The `results` keep theirs to themselves.

    `threads` gives each op's thread. A thread reuses only memory that no other has used, so reuse never
    makes it wait. The memory of the `spare` buffers is used before any is allocated.
    """
    threads = threads or [0] * len(ops)
    users = defaultdict(set)  # the threads that use each buffer
    for op, thread in zip(ops, threads, strict=True):
        for view in op.views():
            users[view.buffer].add(thread)
    last_use = {view.buffer: position for position, op in enumerate(ops) for view in op.views()}
    free: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)  # by thread and size
    unused = defaultdict(list)  # by size
    for buffer in spare:
        unused[buffer.nbytes].append(buffer.memory)

    for buffer in results:
        if buffer.memory is None:
            buffer.memory = buffer.backend.allocate(buffer.nbytes)
    unassigned = {buffer for buffer in users if buffer.memory is None}
    for position, op in enumerate(ops):
        buffers = dict.fromkeys(view.buffer for view in op.views() if view.buffer in unassigned)
        for buffer in buffers:
            if buffer.memory is None:
                available = free[threads[position], buffer.nbytes] or unused[buffer.nbytes]
                buffer.memory = available.pop() if available else buffer.backend.allocate(buffer.nbytes)
        for buffer in buffers:
            is_done = last_use[buffer] == position
            if is_done and len(users[buffer]) == 1 and buffer.backend.reuses_intermediates:
                free[threads[position], buffer.nbytes].append(buffer.memory)


def without_shared_memory(ops: Sequence[Op]) -> tuple[list[Op], list[Buffer]]:
    """The same ops, with a new buffer that has no memory for each intermediate that shared its memory.

    Ops can then change places. It also returns a buffer for each block of memory that they have left.
    """
    buffers = dict.fromkeys(view.buffer for op in ops for view in op.views())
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

    separate = [
        op._replace(outputs=tuple(map(moved, op.outputs)), inputs=tuple(map(operand, op.inputs)))
        for op in ops
    ]
    return separate, list({id(old.memory): old for old in new}.values())
