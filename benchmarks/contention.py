"""Two trainings on the same cores: the speed that each keeps. Nothing but updates, which is the worst case.

python benchmarks/contention.py
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import workloads
from timing import machine

SECONDS, ROUNDS = 1.5, 7


def learner(size: int, pipe: Connection) -> None:
    agent = workloads.filled_agent(size, size, transitions=1000)
    update = workloads.agent_update(agent, workloads.ready_batches(agent))
    while pipe.recv_bytes():
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < SECONDS:
            update(10)
            count += 10
        pipe.send_bytes(str(count / (time.perf_counter() - began)).encode())


def rates(pipes: list[Connection]) -> list[float]:
    for pipe in pipes:
        pipe.send_bytes(b"go")
    return [float(pipe.recv_bytes()) for pipe in pipes]


def main() -> None:
    print(machine("numba"), end="\n\n")
    print("| Network, batch | Updates a second, alone | Each of two | Speed kept |\n" + "| --- " * 4 + "|")
    for size in (64, 256):
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(2)), strict=True)
        for pipe in theirs:
            multiprocessing.Process(target=learner, args=(size, pipe), daemon=True).start()
        rates(list(ours))
        rounds = [rates([ours[turn % 2]]) + rates(list(ours)) for turn in range(ROUNDS)]
        alone, *both = map(statistics.median, zip(*rounds, strict=True))
        each = " and ".join(f"{rate:,.0f}" for rate in both)
        print(f"| 3×{size}, {size} | {alone:,.0f} | {each} | {min(both) / alone:.0%} |")
        for pipe in ours:
            pipe.send_bytes(b"")


if __name__ == "__main__":
    main()
