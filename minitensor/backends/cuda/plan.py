"""Ops grouped into stages that can run at once, and cut into tasks of one block each.

A launch, a graph node or a grid barrier costs more than most of these ops. So there is one for each stage,
not for each op: a DDPG update has about a quarter as many stages as ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from minitensor.backends import dtypes, encoding
from minitensor.backends.cuda.memory import Block, divide_up
from minitensor.backends.cuda.source import KINDS, THIN, TILE, WARP
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.backends.row_kernel import RowKernel

TASK = np.dtype([("instruction", np.int64), ("part", np.int32), ("parts", np.int32)])  # `struct Task`

_MAX_PARTS = 2048  # enough to fill any GPU; a task loops over whatever more there is
# Every task loads its op's instruction, which is as large as one element for each thread. So once an
# elementwise op has a few blocks, its threads take more elements before it gets more blocks.
_FEW_PARTS = 16
_ELEMENTS_PER_THREAD = 8


def stages_of(ops: Sequence[Op]) -> list[list[Op]]:
    """Each op goes in the first stage after all that write what it touches, or read what it writes."""
    stages: list[list[Op]] = []
    # For each buffer, the first stage after its last write, and after its last read or write.
    after_write: dict[Buffer, int] = {}
    after_use: dict[Buffer, int] = {}
    for op in ops:
        inputs_ready = max(after_write.get(view.buffer, 0) for view in op.views())
        outputs_free = max(after_use.get(view.buffer, 0) for view in op.outputs)
        stage = max(inputs_ready, outputs_free)
        if stage == len(stages):
            stages.append([])
        stages[stage].append(op)
        for view in op.outputs:
            after_write[view.buffer] = stage + 1
        for view in op.views():
            after_use[view.buffer] = max(stage + 1, after_use.get(view.buffer, 0))
    return stages


def _elementwise_parts(size: int, threads: int) -> int:
    with_one_element_each = divide_up(size, threads)
    with_many_elements_each = divide_up(size, threads * _ELEMENTS_PER_THREAD)
    return max(min(with_one_element_each, _FEW_PARTS), with_many_elements_each)


def _fold_parts(outputs: int, terms_are_contiguous: bool, threads: int) -> int:
    """A part for each round of `fold`, in reduce.cuh."""
    outputs_at_once = threads // WARP if terms_are_contiguous else WARP
    return divide_up(outputs, outputs_at_once)


def _matmul_parts(op: Op, threads: int) -> int:
    out, a, b, *_ = op.views()
    m, n = out.shape
    if min(m, n) > THIN:
        return divide_up(m, TILE) * divide_up(n, TILE)
    k_stride = b.strides[0] if n >= m else a.strides[1]  # of the larger operand
    return _fold_parts(out.size, k_stride == 1, threads)


def _conv_parts(op: Op) -> int:
    """A part for each tile of each group."""
    groups, p, q, r, n = op.outputs[0].shape
    return groups * divide_up(p * q * r, TILE) * divide_up(n, TILE)


def _pool_parts(op: Op, threads: int) -> int:
    """A thread for each window and channel."""
    _, windows, *_ = op.views()
    p, q, r, _, _, n = windows.shape
    return divide_up(p * q * r * n, threads)


def parts_of(op: Op, threads: int) -> int:
    """How many blocks to give an op. This decides its speed, never its result."""
    out = op.outputs[0]
    if op.kernel:  # it has a launch of its own
        parts = 0
    elif op.kind in ("map", "sgd", "adam"):
        parts = _elementwise_parts(out.size, threads)
    elif op.kind == "matmul":
        parts = _matmul_parts(op, threads)
    elif op.kind == "conv":
        parts = _conv_parts(op)
    elif op.kind == "pool":
        parts = _pool_parts(op, threads)
    elif op.kind == "reduce":
        parts = _fold_parts(out.size, out.shape[1] == 1, threads)
    elif op.kind == "scatter" and isinstance(op.inputs[0], View):
        parts = divide_up(min(out.size, op.inputs[0].size), threads)
    else:
        parts = divide_up(out.size, threads)
    return min(parts, _MAX_PARTS)


def _kernel_of(op: Op) -> int:
    return KINDS.index(op.kind) * len(dtypes.ALL) + dtypes.ALL.index(op.dtype)


def _tasks(parts_of_each_op: Sequence[int], instructions_address: int) -> Array:
    tasks = np.empty(sum(parts_of_each_op), TASK)
    start = 0
    for position, parts in enumerate(parts_of_each_op):
        own = tasks[start : start + parts]
        own["instruction"] = instructions_address + position * encoding.INSTRUCTION.itemsize
        own["part"] = np.arange(parts)
        own["parts"] = parts
        start += parts
    return tasks


class RowLaunch(NamedTuple):
    kernel: RowKernel
    instruction: int  # an address
    rows: int


class Stage(NamedTuple):
    address: int  # of its first task
    tasks: int
    row_launches: list[RowLaunch]


class Plan:
    """A Program as the kernels read it: a header, each stage's first task, the tasks, the instructions.

    `content` is to be copied into `block`, whose addresses it holds. It keeps no operand alive.
    """

    def __init__(self, ops: Sequence[Op], threads: int, allocate: Callable[[int], Block]) -> None:
        stages = stages_of(ops)
        parts = [[parts_of(op, threads) for op in stage] for stage in stages]
        first_tasks = [0, *accumulate(sum(stage) for stage in parts)]
        ordered_ops = [op for stage in stages for op in stage]
        instructions = encoding.encode(ordered_ops, _kernel_of, lambda block: block.address)

        header_bytes = 8 * (2 + len(first_tasks))  # `struct Plan`, then the first tasks
        tasks_bytes = first_tasks[-1] * TASK.itemsize
        self.block = allocate(header_bytes + tasks_bytes + instructions.nbytes)
        tasks_address = self.block.address + header_bytes

        header = np.array([len(stages), tasks_address, *first_tasks], np.int64)
        tasks = _tasks([count for stage in parts for count in stage], tasks_address + tasks_bytes)
        self.content = np.frombuffer(header.tobytes() + tasks.tobytes() + instructions.tobytes(), np.uint8)

        self.stages = []
        instruction = tasks_address + tasks_bytes
        for stage, (start, stop) in zip(stages, pairwise(first_tasks), strict=True):
            row_launches = []
            for op in stage:
                if op.kernel:
                    row_launches.append(RowLaunch(op.kernel, instruction, op.outputs[0].shape[0]))
                instruction += encoding.INSTRUCTION.itemsize
            self.stages.append(Stage(tasks_address + start * TASK.itemsize, stop - start, row_launches))
        self.row_kernels = {op.kernel for op in ops if op.kernel}
