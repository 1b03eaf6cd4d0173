"""A list of ops as instructions for the kernels, on one thread or shared among several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minitensor.backends.cpu import kernels, sharing
from minitensor.backends.cpu.instruction_table import InstructionTable, Shifts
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
        self._shares = sharing.share(placed, threads)
        self.tables = [InstructionTable(share.ops) for share in self._shares]
        words = [threads, len(placed) + 1]
        for table, share in zip(self.tables, self._shares, strict=True):
            words += [table.address, table.count, share.sync.ctypes.data]
        self._words = np.array(words, np.int64)
        self.address: int = self._words.ctypes.data


class CompiledOps:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.jobs: dict[Plan, _Job] = {}
        self._table = InstructionTable(ops)
        self._replay = kernels.loop("replay")

    def prepare(self, plan: Plan, placed: Sequence[sharing.Placed] = ()) -> None:
        """Build a plan's job. A plan of whole ops needs them `placed` on its threads."""
        if plan.threads > 1 and plan not in self.jobs:
            self.jobs[plan] = _Job(placed or sharing.by_rows(self.ops, plan.threads), plan.threads)

    def run(self, plan: Plan, repeats: int, shifts: Shifts | None = None) -> None:
        failed = None
        if plan.threads > 1:
            self.prepare(plan)
            job = self.jobs[plan]
            if shifts:
                for table in job.tables:
                    table.shift(shifts)
            failed = pool.run(plan.threads, job.address, repeats)
        if failed is None:  # one thread was asked for, or the pool is unavailable
            self.run_alone(repeats, shifts)
        elif failed:
            raise index_error(*kernels.scratch.words[:2])

    def run_alone(self, repeats: int, shifts: Shifts | None = None) -> None:
        table = self._table
        if shifts:
            table.shift(shifts)
        if self._replay(table.address, table.count, repeats, kernels.scratch.address):
            raise index_error(*kernels.scratch.words[:2])
