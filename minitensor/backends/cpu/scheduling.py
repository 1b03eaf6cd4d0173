"""Assigning whole ops to two threads, where a Program has chains of ops that do not depend on each other.

An actor's gradient and its critic's are two such chains. Small ops gain more from this than from being split
by rows, since little memory has to move between the cores, and the threads seldom wait.

Ops that pass much memory to each other are merged into ever larger clusters, as in multilevel graph
partitioning. A cluster then moves to the other thread whenever that shortens a simulated run.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.backends.cpu.sharing import Access, Placed, accesses, shareable_work
from minitensor.backends.intermediates import assign_memory, without_shared_memory
from minitensor.backends.memory import Buffer
from minitensor.backends.ops import CAN_FAIL, Op, writes_state

# Costs in multiply-adds, like `shareable_work`.
_OP_COST = 3000  # of starting any op
_WAIT_COST = 15_000  # of hearing that the other thread has finished an op
_MISS_COST = 4000  # of the first byte that comes from the other core
_BYTE_COST = 6  # of each further byte
_SMALLEST_MOVE = 0.015  # as a share of all the work
_STARTS = 2
_MOST_SWEEPS = 3
_NEVER = 2**62


class Schedule(NamedTuple):
    placed: list[Placed]
    speedup: float  # estimated, over one thread


class _Handover(NamedTuple):
    """What one op writes and others then use, in this repeat or the next. Ops are given by position."""

    writer: int
    users: list[int]
    cost: int  # of moving it to the other core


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


def _handovers(ops: Sequence[Op]) -> list[_Handover]:
    handovers = []
    latest: dict[Buffer, _Handover] = {}
    for is_next_repeat in (False, True):
        for at, op in enumerate(ops):
            for buffer in dict.fromkeys(view.buffer for view in op.views()):
                if buffer in latest and not (is_next_repeat and buffer.owner is not None):
                    latest[buffer].users.append(at)
            for out in op.outputs:
                if is_next_repeat:
                    latest.pop(out.buffer, None)
                else:
                    cost = _MISS_COST + _BYTE_COST * out.size * out.dtype.itemsize
                    latest[out.buffer] = _Handover(at, [], cost)
                    handovers.append(latest[out.buffer])
    return [handover for handover in handovers if set(handover.users) - {handover.writer}]


def _clusters(costs: Sequence[int], handovers: Sequence[_Handover]) -> list[list[int]]:
    """Each cluster that arises while the cheapest one keeps joining the one that it is most tied to."""
    ties: list[Counter[int]] = [Counter() for _ in costs]
    for writer, users, cost in handovers:
        for user in set(users) - {writer}:
            ties[writer][user] += cost // len(users)
            ties[user][writer] += cost // len(users)

    members = [[at] for at in range(len(costs))]
    clusters = members.copy()
    totals = dict(enumerate(costs))  # of the clusters that may yet join another
    while totals:
        cheapest = min(totals, key=totals.__getitem__)
        total = totals.pop(cheapest)
        if not ties[cheapest]:
            continue
        ((joined, _),) = ties[cheapest].most_common(1)
        for other, tie in ties[cheapest].items():
            del ties[other][cheapest]
            if other != joined:
                ties[other][joined] += tie
                ties[joined][other] += tie
        totals[joined] += total
        members[joined] = members[joined] + members[cheapest]
        clusters.append(members[joined])
    return clusters


class _Simulator:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.costs = [_OP_COST + shareable_work([op]) for op in ops]
        self.handovers = _handovers(ops)
        predecessors = _predecessors(ops)
        self._predecessor_counts = [len(earlier) for earlier in predecessors]
        self._successors: list[list[int]] = [[] for _ in ops]
        for at, earlier_ops in enumerate(predecessors):
            for earlier in earlier_ops:
                self._successors[earlier].append(at)

    def _costs_on(self, threads: Sequence[int]) -> list[int]:
        """The first user on the other core fetches the memory, and the writer must later take it back."""
        costs = self.costs.copy()
        for writer, users, cost in self.handovers:
            for user in users:
                if threads[user] != threads[writer]:
                    costs[user] += cost
                    costs[writer] += cost // 2
                    break
        return costs

    def busiest(self, threads: Sequence[int]) -> int:
        """The work of the thread that has more. No run ends sooner, and this is much quicker to find."""
        costs = self._costs_on(threads)
        second = sum(itertools.compress(costs, threads))
        return max(sum(costs) - second, second)

    def run(self, threads: Sequence[int]) -> tuple[int, list[int]]:
        """When the last op ends, and the order in which the ops start, given each op's thread.

        A thread takes its earliest op in the Program that is ready, which keeps a chain's memory in cache.
        """
        costs = self._costs_on(threads)
        waiting_for = self._predecessor_counts.copy()
        ready_at = [0] * len(costs)
        clocks = [0, 0]
        queues: list[list[int]] = [[], []]  # each thread's ops whose predecessors have started, in order
        for at, count in enumerate(waiting_for):
            if not count:
                queues[threads[at]].append(at)

        def next_on(thread: int) -> tuple[int, int]:
            """When the thread can start its next op, and which that is."""
            for at in queues[thread]:
                if ready_at[at] <= clocks[thread]:
                    return clocks[thread], at
            return min(((ready_at[at], at) for at in queues[thread]), default=(_NEVER, 0))

        order = []
        for _ in costs:
            start, at = min(next_on(0), next_on(1))
            thread = threads[at]
            queues[thread].remove(at)
            order.append(at)
            clocks[thread] = end = start + costs[at]
            for later in self._successors[at]:
                ready = end if threads[later] == thread else end + _WAIT_COST
                ready_at[later] = max(ready_at[later], ready)
                waiting_for[later] -= 1
                if not waiting_for[later]:
                    bisect.insort(queues[threads[later]], later)
        return max(clocks), order


def _moved(threads: list[int], cluster: Sequence[int]) -> list[int]:
    """Each op's thread, once the whole cluster is on the thread that has less of it."""
    target = int(2 * sum(threads[at] for at in cluster) <= len(cluster))
    changed = threads.copy()
    for at in cluster:
        changed[at] = target
    return changed


def _improved(simulator: _Simulator, threads: list[int], clusters: Sequence[list[int]]) -> list[int]:
    """Move clusters for as long as that shortens the run."""
    end, _ = simulator.run(threads)
    for _sweep in range(_MOST_SWEEPS):
        before = threads
        for cluster in clusters:
            trial = _moved(threads, cluster)
            if simulator.busiest(trial) < end and (trial_end := simulator.run(trial)[0]) < end:
                threads = trial
                end = trial_end
        if threads is before:
            break
    return threads


def schedule(program: Sequence[Op]) -> Schedule:
    ops, spare = without_shared_memory(program)  # sharing would order independent ops
    simulator = _Simulator(ops)
    total = sum(simulator.costs)
    clusters = [
        [at for at in cluster if ops[at].kind not in CAN_FAIL]  # those stay on the first thread
        for cluster in reversed(_clusters(simulator.costs, simulator.handovers))  # about the largest first
        if sum(simulator.costs[at] for at in cluster) > _SMALLEST_MOVE * total
    ]

    def end_of(threads: list[int]) -> int:
        return simulator.run(threads)[0]

    # The search can get stuck, so it starts from each of the best few single moves.
    alone = [0] * len(ops)
    starts = sorted((_moved(alone, cluster) for cluster in clusters), key=end_of)[:_STARTS]
    threads = min([alone, *(_improved(simulator, start, clusters) for start in starts)], key=end_of)

    end, order = simulator.run(threads)
    assign_memory([ops[at] for at in order], threads=[threads[at] for at in order], spare=spare)
    return Schedule([{threads[at]: ops[at]} for at in order], speedup=total / end)
