"""A list of ops as instructions for the kernels, on one thread or shared among several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minitensor.backends.cpu import kernels, sharing
from minitensor.backends.cpu.thread_pool import pool
from minitensor.backends.ops import Op, index_error


class Plan(NamedTuple):
    """A way to run the ops. All give the same bits."""

    threads: int
    by_rows: bool = True  # otherwise each thread has whole ops


class _Job:
    """Each thread's instructions and sync table, laid out as loops.py reads them."""

    def __init__(self, placed: Sequence[sharing.Placed], threads: int) -> None:
        # The job holds raw addresses, so the objects that own the memory are kept as attributes.
        self._placed = placed
        shares = sharing.share(placed, threads)
        self._shares = [(kernels.instructions(share.ops), share.sync) for share in shares]
        words = [threads, len(placed) + 1]
        for instructions, sync in self._shares:
            words += [instructions.ctypes.data, len(instructions), sync.ctypes.data]
        self._words = np.array(words, np.int64)
        self.address: int = self._words.ctypes.data


class CompiledOps:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.jobs: dict[Plan, _Job] = {}
        self._instructions = kernels.instructions(ops)
        self._replay = kernels.loop("replay")
        self._address = self._instructions.ctypes.data
        self._count = len(ops)

    def prepare(self, plan: Plan, placed: Sequence[sharing.Placed] = ()) -> None:
        """Build a plan's job. A plan of whole ops needs them `placed` on its threads."""
        if plan.threads > 1 and plan not in self.jobs:
            self.jobs[plan] = _Job(placed or sharing.by_rows(self.ops, plan.threads), plan.threads)

    def run(self, plan: Plan, repeats: int) -> None:
        self.prepare(plan)
        failed = pool.run(plan.threads, self.jobs[plan].address, repeats) if plan.threads > 1 else None
        if failed is None:  # one thread was asked for, or the pool is unavailable
            self.run_alone(repeats)
        elif failed:
            raise index_error(*kernels.scratch.words[:2])

    def run_alone(self, repeats: int) -> None:
        if self._replay(self._address, self._count, repeats, kernels.scratch.address):
            raise index_error(*kernels.scratch.words[:2])
