"""Eager code, with no `capture`, against eager PyTorch at its best number of threads.

python benchmarks/eager.py
"""

from __future__ import annotations

import argparse
import operator
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from timing import Work, machine, race, repeated

import minitensor as mt
from minitensor.backends.limits import available_cores

SIZES = (16, 64, 64, 4)
BATCH = 32
RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(2, 32, 32)).astype(np.float32)
X = RANDOM.normal(size=(BATCH, SIZES[0])).astype(np.float32)
Y = RANDOM.normal(size=(BATCH, SIZES[-1])).astype(np.float32)

Job = Callable[[], object]


def single_ops(library: ModuleType, a: Any, b: Any) -> dict[str, Job]:
    return {
        "add": lambda: a + b,
        "multiply by a number": lambda: a * 0.5,
        "exp": lambda: library.exp(a),
        "tanh": lambda: library.tanh(a),
        "maximum": lambda: library.maximum(a, b),
        "in-place add": partial(operator.iadd, a + 0, b),
        "sum": lambda: a.sum(),
        "sum(axis=0)": lambda: a.sum(0),
        "sum(axis=1)": lambda: a.sum(1),
    }


def our_step(optimizer_name: str) -> Job:
    x, y = mt.Tensor(X), mt.Tensor(Y)
    net = mt.MLP(SIZES)
    loss = mt.MSELoss()
    optimizer = getattr(mt.optim, optimizer_name)(net.parameters(), lr=1e-3)

    def step() -> None:
        loss(net(x), y)
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()

    return step


def torch_step(optimizer_name: str, **options: bool) -> Job:
    x, y = torch.tensor(X), torch.tensor(Y)
    first, second, third = map(torch.nn.Linear, SIZES, SIZES[1:])
    net = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), third)
    loss = torch.nn.MSELoss()
    optimizer = getattr(torch.optim, optimizer_name)(net.parameters(), lr=1e-3, **options)

    def step() -> None:
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()

    return step


def on_threads(threads: int, job: Job) -> Work:
    def work(count: int) -> None:
        torch.set_num_threads(threads)
        repeated(job)(count)

    return work


def compare(name: str, ours: Job, theirs: dict[str, Job], rounds: int) -> None:
    """Print a row of the table. PyTorch's time is that of its best variant and number of threads."""
    contenders = {"minitensor": repeated(ours)}
    for threads in sorted({1, available_cores()}):
        for variant, job in theirs.items():
            contenders[f"{variant}, threads={threads}"] = on_threads(threads, job)
    seconds = race(contenders, rounds, seconds_a_turn=0.05, pause=0.01)
    our_time = seconds.pop("minitensor")
    best = min(seconds, key=seconds.__getitem__)
    ratio = our_time / seconds[best]
    print(f"| {name} | {our_time * 1e6:.1f} | {seconds[best] * 1e6:.1f} | {ratio:.2f} | {best} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    print(machine("numpy", "torch"))
    print("| Work | minitensor, µs | PyTorch, µs | Ratio of times | PyTorch's best settings |")
    print("| --- | --- | --- | --- | --- |")
    theirs = single_ops(torch, torch.tensor(A), torch.tensor(B))
    for name, ours in single_ops(mt, mt.Tensor(A), mt.Tensor(B)).items():
        compare(f"{name}, 32×32", ours, {"default": theirs[name]}, rounds)
    for name in ("Adam", "SGD"):
        variants = {
            "default": torch_step(name),
            "foreach": torch_step(name, foreach=True),
            "fused": torch_step(name, fused=True),
        }
        compare(f"training step, {name}", our_step(name), variants, rounds)


if __name__ == "__main__":
    main()
