"""Sharing a Program among threads. Each op is split by rows, and a thread waits only for data it needs.

A thread keeps the same rows of a batch through a whole forward and backward pass, so it waits only around the
weights' gradients and updates. Splitting never changes the order of a sum, so any number of threads gives the
same bits.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from minitensor.backends.cpu.loops import NEEDS, NUMBER, PUBLISHES
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import CAN_FAIL, Op, Operand, writes_state

_MIN_ROWS = 8  # more than a thin product has, so that a piece takes the same loop as the whole
_MAX_IMBALANCE = 1.15  # a longest piece within this factor of an equal share is fair enough
_BY_PARTS = ("distinct", "lookup", "rows")  # each operand's first axis is a part of the batch
_ELEMENT_COST = {
    "distinct": 2,
    "lookup": 20,
    "map": 8,
    "pool": 4,
    "reduce": 4,
    "sgd": 12,
    "adam": 30,
}  # in a product's multiply-adds
_STEP_COST = {"load": 2, "store": 3, "divide": 4, "sqrt": 5}  # in a fused op. Any other step costs 1
_STEP_COST |= dict.fromkeys(("exp", "log", "tanh", "sigmoid", "erf"), 20)

Placed = dict[int, Op]  # an op, or its pieces, by thread


class Share(NamedTuple):
    """One thread's part of a Program."""

    ops: list[Op]
    sync: Array  # (len(ops) + 1, NEEDS + threads): what to wait for before each op. See loops.py


class Access(NamedTuple):
    """A read or a write of the bytes from `start` up to `stop`."""

    start: int
    stop: int
    writes: bool

    def conflicts_with(self, other: Access) -> bool:
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop


class _LatestOps:
    """For each byte of a block of memory, the number of the latest op to use it, or 0.

    It is stored as runs of bytes with the same number, so it does not grow with the count of ops.
    """

    def __init__(self) -> None:
        self._starts = [0]  # of the runs, in order. The last run has no end
        self._numbers = [0]
        self.newest = 0

    def within(self, access: Access) -> int:
        first = bisect.bisect_right(self._starts, access.start) - 1
        end = bisect.bisect_left(self._starts, access.stop)
        return max(self._numbers[first:end])

    def note(self, access: Access, number: int) -> None:
        first = bisect.bisect_left(self._starts, access.start)
        end = bisect.bisect_right(self._starts, access.stop)
        number_after = self._numbers[end - 1]  # the run that holds `stop` goes on from there
        self._starts[first:end] = [access.start, access.stop]
        self._numbers[first:end] = [number, number_after]
        self.newest = number


def shareable_work(ops: Sequence[Op]) -> int:
    """An estimate of the work that threads could share, in multiply-adds."""
    work = 0
    for op in ops:
        if op.kind in ("matmul", "conv") and isinstance(a := op.inputs[0], View):
            terms = a.shape[1:] if op.kind == "matmul" else a.shape[4:]
            work += op.outputs[0].size * math.prod(terms)
        elif op.kernel:
            work += op.outputs[0].shape[0] * op.kernel.cost
        elif op.kind == "fused":
            costs = (_STEP_COST.get(step.function, 1) for step in op.steps if not step.per_row)
            work += op.outputs[0].size * sum(costs)
        else:
            work += max(view.size for view in op.views()) * _ELEMENT_COST.get(op.kind, 0)
    return work


def _cut(operand: Operand, axis: int, part: slice) -> Operand:
    return operand.sliced([slice(None)] * axis + [part]) if isinstance(operand, View) else operand


def _piece(op: Op, axis: int, part: slice) -> Op:
    """The op that computes `part` of the outputs along `axis`."""
    inputs = list(op.inputs)
    shape = op.outputs[0].shape
    if op.kind == "map":
        inputs = [_cut(x.broadcast(shape) if isinstance(x, View) else x, axis, part) for x in inputs]
    elif op.kind == "matmul":
        whole = 1 if axis == 0 else 0  # some rows need all of b, and some columns need all of a
        inputs = [x if at == whole else _cut(x, axis, part) for at, x in enumerate(inputs)]
    elif op.kind == "conv":
        a, b, *addend = inputs
        addend = [_cut(x.broadcast(shape), axis, part) for x in addend if isinstance(x, View)]
        inputs = [_cut(a, axis, part), _cut(b, axis, part) if axis == 0 else b, *addend]  # a group has one b
    elif op.kind in ("pool", "fused", *_BY_PARTS):
        inputs = [_cut(x, axis, part) for x in inputs]
    elif op.kind == "reduce":  # (outer, n, inner) to (outer, inner)
        inputs = [_cut(inputs[0], 0 if axis == 0 else 2, part)]
    outputs = tuple(out.sliced([slice(None)] * axis + [part]) for out in op.outputs)
    return op._replace(outputs=outputs, inputs=tuple(inputs))


def _axis_to_cut(op: Op, threads: int) -> int | None:
    """The first axis of the output that gives every thread a fair piece."""
    shape = op.outputs[0].shape
    if op.kind in _BY_PARTS:
        return 0 if shape[0] > 1 else None
    if op.kind in ("conv", "pool"):  # their kernels take any piece of the leading axes
        leading = shape[:4] if op.kind == "conv" else shape[:3]
        imbalances = [math.ceil(length / threads) * threads / length for length in leading]
        axes = [axis for axis, length in enumerate(leading) if length >= threads]
        return min(axes, key=lambda axis: max(imbalances[axis], _MAX_IMBALANCE), default=None)
    if op.kind == "fused":
        needs_whole_rows = any(step.per_row and step.function != "load" for step in op.steps)
        axes = [0] if needs_whole_rows else [0, 1]
        return next((axis for axis in axes if shape[axis] >= _MIN_ROWS * threads), None)
    if op.kind != "matmul" and op.kind not in _ELEMENT_COST:  # so an op that can fail is on the first thread
        return None
    for axis, length in enumerate(shape):
        if length >= _MIN_ROWS * threads:
            return axis
        if length > 1 and op.kind not in ("map", "matmul"):  # the other kernels need contiguous outputs
            break
    return None


def pieces(op: Op, threads: int) -> list[Op]:
    """One piece for each thread, or the whole op if it cannot be split."""
    axis = _axis_to_cut(op, threads)
    if axis is None:
        return [op]
    length = op.outputs[0].shape[axis]
    threads = min(threads, length)
    bounds = [length * thread // threads for thread in range(threads + 1)]
    return [_piece(op, axis, slice(*pair)) for pair in pairwise(bounds)]


def by_rows(ops: Sequence[Op], threads: int) -> list[Placed]:
    return [dict(enumerate(pieces(op, threads))) for op in ops]


def accesses(op: Op) -> Iterator[tuple[Buffer, Access]]:
    """For each of the op's views, the range of bytes that encloses it."""
    for position, view in enumerate(op.views()):
        extents = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
        first = view.offset + sum(extent for extent in extents if extent < 0)
        last = view.offset + sum(extent for extent in extents if extent > 0)
        width = view.dtype.itemsize
        yield view.buffer, Access(first * width, (last + 1) * width, writes=position < len(op.outputs))


def share(ops: Sequence[Placed], threads: int) -> list[Share]:
    """Each thread's ops, and the waits that order conflicting accesses.

    Ops are numbered from 1, and a thread's progress is the number of the last one that it has finished.
    """
    thread_ops: list[list[Op]] = [[] for _ in range(threads)]
    sync: list[dict[int, list[int]]] = [{} for _ in range(threads)]  # each thread's rows, by op number
    awaited = [[0] * threads for _ in range(threads)]  # [thread][other]: the progress already waited for
    # For each block of memory, each thread's reads and its writes. Intermediates share memory, so the key
    # is the memory's id and not the buffer.
    history: defaultdict[int, dict[tuple[int, bool], _LatestOps]] = defaultdict(
        lambda: defaultdict(_LatestOps)
    )

    def add_sync_row(thread: int, number: int, needs: list[int]) -> None:
        row = [0] * (NEEDS + threads)
        row[NUMBER] = number
        sync[thread][number] = row
        for other, needed in enumerate(needs):
            if other != thread and needed > awaited[thread][other]:
                awaited[thread][other] = needed
                row[NEEDS + other] = needed
                sync[other][needed][PUBLISHES] = 1

    last_fallible = 0  # the last op that can fail. No state is written until it has succeeded
    for number, placed in enumerate(ops, start=1):
        touched = []
        for thread, piece in placed.items():
            needs = [0] * threads
            if writes_state(piece):
                needs[0] = last_fallible
            for buffer, access in accesses(piece):
                memory = id(buffer.memory)
                touched.append((memory, access, thread))
                for (other, wrote), earlier in history[memory].items():
                    may_need_wait = other != thread and earlier.newest > awaited[thread][other]
                    if may_need_wait and (wrote or access.writes):
                        needs[other] = max(needs[other], earlier.within(access))
            thread_ops[thread].append(piece)
            add_sync_row(thread, number, needs)
        # These join the history only now, because an op's pieces never depend on each other.
        for memory, access, thread in touched:
            history[memory][thread, access.writes].note(access, number)
        if piece.kind in CAN_FAIL:
            last_fallible = number

    # A repeat ends when every thread has finished its last op.
    last_numbers = [max(rows, default=0) for rows in sync]
    for thread in range(threads):
        add_sync_row(thread, len(ops) + 1, last_numbers)
    tables = [np.array(list(rows.values()), np.int64) for rows in sync]
    return [Share(own, table) for own, table in zip(thread_ops, tables, strict=True)]
