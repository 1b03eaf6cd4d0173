"""Sharing a Program among threads: each op is cut by rows, and waits go only where memory changes hands.

A thread keeps the same rows of a batch through a whole forward and backward pass, so it waits only around the
weights' gradients and updates. Cutting never changes the order of a sum, so any number of threads gives the
same bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from minitensor.backends.cpu.loops import NEEDS, NUMBER, PUBLISHES
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op, Operand

_LEAST_ROWS = 8  # more than a thin product has, so that a piece takes the same loop as the whole
_ELEMENT_COST = {"map": 8, "reduce": 4, "sgd": 12, "adam": 30}  # in a product's multiply-adds
CHECKED = ("gather", "scatter")  # they can fail, and run whole on the first thread

Placed = dict[int, Op]  # an op, or its pieces, by thread


class Share(NamedTuple):
    ops: list[Op]
    cues: Array  # see loops.py


def shareable_work(ops: Sequence[Op]) -> int:
    """Roughly, in multiply-adds."""
    work = 0
    for op in ops:
        size = max(view.size for view in op.views())
        if op.kind == "matmul" and isinstance(a := op.inputs[0], View):
            work += op.outputs[0].size * a.shape[1]
        else:
            work += size * _ELEMENT_COST.get(op.kind, 0)
    return work


def _cut(operand: Operand, axis: int, part: slice) -> Operand:
    return operand.sliced([slice(None)] * axis + [part]) if isinstance(operand, View) else operand


def _piece(op: Op, axis: int, part: slice) -> Op:
    """The op that computes `part` of the outputs along `axis`."""
    inputs, shape = list(op.inputs), op.outputs[0].shape
    if op.kind == "map":
        inputs = [_cut(x.broadcast(shape) if isinstance(x, View) else x, axis, part) for x in inputs]
    elif op.kind == "matmul":  # rows come from a, and columns from b
        inputs = [x if at == 1 - axis else _cut(x, axis, part) for at, x in enumerate(inputs)]
    elif op.kind == "reduce":
        inputs = [_cut(inputs[0], 2 * axis, part)]
    outputs = tuple(out.sliced([slice(None)] * axis + [part]) for out in op.outputs)
    return op._replace(outputs=outputs, inputs=tuple(inputs))


def pieces(op: Op, threads: int) -> list[Op]:
    """One for each thread, or the whole op for the first thread."""
    for axis, length in enumerate(op.outputs[0].shape if op.kind in ("matmul", *_ELEMENT_COST) else ()):
        if length >= _LEAST_ROWS * threads:
            bounds = [length * thread // threads for thread in range(threads + 1)]
            return [_piece(op, axis, slice(*pair)) for pair in pairwise(bounds)]
        if length > 1 and op.kind not in ("map", "matmul"):  # the other kernels need contiguous outputs
            break
    return [op]


def by_rows(ops: Sequence[Op], threads: int) -> list[Placed]:
    return [dict(enumerate(pieces(op, threads))) for op in ops]


def writes_lasting(op: Op) -> bool:
    return any(out.buffer.owner is None for out in op.outputs)


def accesses(op: Op) -> Iterator[tuple[Buffer, int, int, bool]]:
    """(buffer, first byte, byte after the last, whether it writes)"""
    for position, view in enumerate(op.views()):
        reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
        first, last = (view.offset + sum(pick(step, 0) for step in reach) for pick in (min, max))
        width = view.dtype.itemsize
        yield view.buffer, first * width, (last + 1) * width, position < len(op.outputs)


def share(ops: Sequence[Placed], threads: int) -> list[Share]:
    """Ops are numbered from 1, and a thread's progress is the number of the last one that it has finished."""
    own_ops: list[list[Op]] = [[] for _ in range(threads)]
    cues: list[dict[int, list[int]]] = [{} for _ in range(threads)]  # by the op's number
    known = [[0] * threads for _ in range(threads)]  # the progress that each has already waited for
    history: defaultdict[int, dict[tuple[int, int, bool, int], int]] = defaultdict(dict)  # to the last number

    def add_cue(me: int, number: int, needs: list[int]) -> None:
        cue = cues[me][number] = [0] * (NEEDS + threads)
        cue[NUMBER] = number
        for other, needed in enumerate(needs):
            if other != me and needed > known[me][other]:
                known[me][other] = cue[NEEDS + other] = needed
                cues[other][needed][PUBLISHES] = 1

    last_checked = 0  # the last op that can fail; nothing lasting is written until it has passed
    for number, placed in enumerate(ops, start=1):
        touched = []
        for me, piece in placed.items():
            needs = [0] * threads
            if writes_lasting(piece):
                needs[0] = last_checked
            for buffer, start, stop, writes in accesses(piece):
                memory = id(buffer.memory)  # which intermediates share
                touched.append((memory, (start, stop, writes, me)))
                for (their_start, their_stop, they_write, other), earlier in history[memory].items():
                    if (writes or they_write) and start < their_stop and their_start < stop:
                        needs[other] = max(needs[other], earlier)
            own_ops[me].append(piece)
            add_cue(me, number, needs)
        for memory, access in touched:  # only now: an op's pieces never depend on each other
            history[memory][access] = number
        last_checked = number if piece.kind in CHECKED else last_checked

    lasts = [max(own, default=0) for own in cues]
    for me in range(threads):
        add_cue(me, len(ops) + 1, lasts)  # a round ends when every thread has finished it
    return [
        Share(own, np.array(list(cue.values()), np.int64)) for own, cue in zip(own_ops, cues, strict=True)
    ]
