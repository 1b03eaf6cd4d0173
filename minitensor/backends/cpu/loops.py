"""The compiled loops that replay a Program: `replay` on one thread, `run_job` and `run_worker` on several.

The threads share a table of int64 words, with one slot for each. A thread publishes its progress in its slot,
and waits for another's only before an op that needs it (`sharing.py` works out which).
Thread 0 is the one that called `run_job`.
"""

from __future__ import annotations

import numpy as np

from minitensor.backends import encoding
from minitensor.backends.cpu.atomics import exchange, read, relax
from minitensor.backends.cpu.jit import helper, inlined
from minitensor.backends.cpu.vector import Pointer, advance, call, pointer

# The words of a slot. The groups are 128 bytes apart, so that those which change often share no cache line.
PROGRESS = 0
JOB_NUMBER, JOB, REPEATS = range(16, 19)  # written by thread 0, to start a worker
ASLEEP = 32
LOCK, ACQUIRE, RELEASE, SCRATCH, FAILED_AT = range(48, 53)
SLOT_WORDS = 64
# The words of a job. SHARES has three for each thread: its instructions, their count, and its sync table.
THREADS, LENGTH, SHARES = range(3)
# The words of a sync table's row, which goes with one instruction: the op's number, whether another thread
# waits for it, and the progress that it needs of each thread, or 0.
NUMBER, PUBLISHES, NEEDS = range(3)

_INSTRUCTION_BYTES = encoding.INSTRUCTION.itemsize
_NEVER = 2**63 - 1
_SPINS = 2**14  # about 300 µs, which outlasts the Python between two calls in a loop


@inlined
def _words(address: int) -> Pointer:
    return pointer(address, np.int64(0))


@inlined
def _run(instructions: int, position: int, scratch: int) -> int:
    """Call one instruction's kernel, whose address is its first word. Returns 1 for a bad index."""
    instruction = instructions + position * _INSTRUCTION_BYTES
    return int(call(_words(instruction)[0], instruction, scratch))


def replay(instructions: int, count: int, repeats: int, scratch: int) -> int:
    for _ in range(repeats):
        for position in range(count):
            if _run(instructions, position, scratch):
                return 1
    return 0


@inlined
def _slot(slots: int, thread: int) -> Pointer:
    return advance(_words(slots), thread * SLOT_WORDS)


@helper
def _wait(own: Pointer, word: Pointer, least: int) -> None:
    """Wait until `word` is at least `least`: spin for a while, then sleep on this thread's lock.

    A thread that clears another's ASLEEP releases that lock, exactly once.
    """
    while True:
        for _ in range(_SPINS):
            if read(word, 0) >= least:
                return
            relax()
        exchange(own, ASLEEP, 1)
        if read(word, 0) < least or not exchange(own, ASLEEP, 0):
            call(own[ACQUIRE], own[LOCK], 1)


@inlined
def _wake(slot: Pointer) -> None:
    if read(slot, ASLEEP) and exchange(slot, ASLEEP, 0):
        call(slot[RELEASE], slot[LOCK], 0)


@helper
def _publish(slots: int, own: Pointer, threads: int, progress: int) -> None:
    exchange(own, PROGRESS, progress)
    for thread in range(threads):
        _wake(_slot(slots, thread))


@helper
def _run_share(slots: int, me: int, job: Pointer, repeats: int) -> None:
    """Run thread `me`'s share of a job. It stops at the first op that comes after a bad index."""
    caller = _slot(slots, 0)
    own = _slot(slots, me)
    threads = job[THREADS]
    instructions = job[SHARES + 3 * me]
    count = job[SHARES + 3 * me + 1]
    sync_table = job[SHARES + 3 * me + 2]
    for repeat in range(repeats):
        base = repeat * job[LENGTH]
        for position in range(count + 1):  # the last row has no instruction: it ends the repeat
            sync = advance(_words(sync_table), position * (NEEDS + threads))
            for thread in range(threads):
                if sync[NEEDS + thread]:
                    _wait(own, advance(_slot(slots, thread), PROGRESS), base + sync[NEEDS + thread])
            if read(caller, FAILED_AT) < base + sync[NUMBER]:
                return
            if position < count and _run(instructions, position, own[SCRATCH]):
                exchange(caller, FAILED_AT, base + sync[NUMBER])
                return
            if sync[PUBLISHES]:
                _publish(slots, own, threads, base + sync[NUMBER])


def run_job(slots: int, threads: int, job: int, repeats: int) -> int:
    """Start the workers on a job, run the first share, and wait for the rest. A job of 0 stops them."""
    own = _slot(slots, 0)
    own[FAILED_AT] = _NEVER
    for thread in range(threads):
        _slot(slots, thread)[PROGRESS] = 0
    for thread in range(1, threads):
        slot = _slot(slots, thread)
        slot[JOB] = job
        slot[REPEATS] = repeats
        exchange(slot, JOB_NUMBER, slot[JOB_NUMBER] + 1)
        _wake(slot)
    if job:
        _run_share(slots, 0, _words(job), repeats)
        _publish(slots, own, threads, _NEVER)
        for thread in range(1, threads):
            _wait(own, advance(_slot(slots, thread), PROGRESS), _NEVER)
    return int(own[FAILED_AT] != _NEVER)


def run_worker(slots: int, me: int, job_number: int, _: int) -> int:
    """Run each job after number `job_number`, until told to stop."""
    own = _slot(slots, me)
    while True:
        job_number += 1
        _wait(own, advance(own, JOB_NUMBER), job_number)
        if not own[JOB]:
            return 0
        job = _words(own[JOB])
        threads = job[THREADS]  # the job may be freed as soon as thread 0 sees the end
        _run_share(slots, me, job, own[REPEATS])
        _publish(slots, own, threads, _NEVER)
