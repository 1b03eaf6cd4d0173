"""`minitensor train` with no flags on the Fetch tasks, beside an estimate for the published recipe.

    python benchmarks/fetch_tasks.py [TASK...] [--seeds 0 1 2] [--out DIR]

The time is the whole process's. The score is `minitensor eval`'s, on the stock environment. The estimate is
the time of one published worker's cycle in PyTorch, measured here on one core, times the published cycles of
all the workers, shared perfectly between two cores.
"""

from __future__ import annotations

import argparse
import csv
import re
import tempfile
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
import torch_peers
import workloads
from timing import machine, race, repeated, timed

from minitensor.envs import make

# Over all its workers, to 90% (Slide: 70%), read from the plots of TianhongDai/hindsight-experience-replay.
PUBLISHED_STEPS = {"Push": 640_000, "PickAndPlace": 2_600_000, "Slide": 4_600_000}
CYCLE_STEPS, CYCLE_UPDATES, CORES = 100, 40, 2


def published_seconds(task: str) -> float:
    """It leaves out sampling, relabelling, evaluation and the workers' all-reduce, in the peer's favour."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    agent = workloads.filled_agent(256, 256)
    update = torch_peers.ddpg_update(agent, workloads.ready_batches(agent))
    act = torch_peers.one_action(workloads.policy_network(256))
    actions = np.random.default_rng(0).uniform(-1, 1, (2, CYCLE_STEPS // 2, 4)).astype(np.float32)
    with make.opened(f"Fetch{task}-v4", {}) as env:

        def cycle() -> None:
            for seed, episode in enumerate(actions):
                env.reset(seed=seed)
                for action in episode:
                    act(1)
                    env.step(action)
            update(CYCLE_UPDATES)

        seconds = race({"cycle": repeated(cycle)}, rounds=9)["cycle"]
    return seconds * PUBLISHED_STEPS[task] / CYCLE_STEPS / CORES


def held_from(rows: list[dict[str, str]]) -> str:
    """The steps and training seconds at the first evaluation from which none falls below 90%."""
    evaluated = [row for row in rows if row["eval_success"]]
    held = list(takewhile(lambda row: float(row["eval_success"]) >= 0.9, reversed(evaluated)))
    if not held:
        return "never | "
    return f"{int(held[-1]['step']):,} | {float(held[-1]['seconds']):.0f}"


def report(task: str, seed: int, out: Path, estimate: float) -> str:
    seconds, _ = timed("-m", "minitensor", "train", f"Fetch{task}-v4", "--seed", seed, "--out", out)
    _, score = timed("-m", "minitensor", "eval", out, "--seed", 1000)  # not the episodes of its own log
    success = float(re.findall(r"success (.*)%", score)[0])
    with (out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    counts = f"{held_from(rows)} | {int(rows[-1]['step']):,}"
    times = f"{seconds / 60:.1f} | {estimate / 60:.0f} | {estimate / seconds:.0f}×"
    return f"| {task} | {seed} | {success:.0f}% | {counts} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(PUBLISHED_STEPS), metavar="TASK")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", help="keep the runs in this folder, which must be new")
    args = parser.parse_args()
    if wrong := set(args.tasks) - set(PUBLISHED_STEPS):
        parser.error(f"no task named {wrong.pop()}; choose from {', '.join(PUBLISHED_STEPS)}")
    if args.out and Path(args.out).exists():
        parser.error(f"{args.out} exists, and a resumed run would look faster than it is")
    print(machine("numba", "torch", "mujoco"), end="\n\n")
    print("| Task | Seed | Success | 90% holds from: steps | seconds | Whole run: steps | minutes |", end=" ")
    print("Published recipe, estimated | Ratio |")
    print("| --- " * 9 + "|")
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        for task in args.tasks:
            estimate = published_seconds(task)
            for seed in args.seeds:
                print(
                    report(task, seed, Path(args.out or scratch, task, f"seed-{seed}"), estimate), flush=True
                )


if __name__ == "__main__":
    main()
