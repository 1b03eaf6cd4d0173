"""Cloning, RL and both on FetchPickAndPlace: python benchmarks/imitation.py [--seeds 0 1 2] [--plot FILE]

Each seed has its own 100 scripted demonstrations. Every run has its default preset, and is scored every 5,000
steps on 50 unseen episodes. One without demonstrations stops once it has reached 90%. Nothing is timed, so
the seeds run at once, on a thread each.
"""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from timing import machine

import minitensor as mt
from minitensor.envs import make

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from pick_and_place import policy

ENV, GOAL, EVERY = "FetchPickAndPlace-v4", 0.9, 5000
RL, BOTH, CLONING = "DDPG+HER", "DDPG+HER with demonstrations", "cloning"
# The preset for demonstrations does not augment its batches, so the run without them does not either.
UNAUGMENTED = {"symmetries": False, "her_redraws": 0, "her_noise": 0.0}
RL_SETTINGS = UNAUGMENTED | {"acting_polyak": 0.99, "steps": 240_000, "eval_every": EVERY}
Curve = list[tuple[int, float]]


def curves_of(seed: int, scratch: str) -> dict[str, Curve]:
    def train(name: str, **settings: Any) -> Curve:
        settings |= {"eval_episodes": 50, "workers": 0, "threads": 1}
        run = mt.rl.train(ENV, seed=seed, out=f"{scratch}/{seed}-{name}", **settings)
        return [(row["step"], row["eval_success"]) for row in run.metrics if row["eval_success"] is not None]

    with make.opened(ENV, {}) as env:
        mt.rl.record(env, policy, demos := f"{scratch}/demos-{seed}", 100, seed)
    return {
        RL: train("rl", **RL_SETTINGS, callback=lambda row: (row["eval_success"] or 0) >= GOAL),
        BOTH: train("both", demos=demos, eval_every=EVERY),
        CLONING: [(0, train("bc", algo="bc", demos=demos, eval_every=0)[-1][1])],
    }


def draw(results: list[dict[str, Curve]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for colour, name in zip(("C0", "C1", "C2"), (RL, BOTH, CLONING), strict=True):
        for at, curves in enumerate(results):
            steps, success = np.array(curves[name]).T
            style = {"color": colour, "label": None if at else name, "linewidth": 1.2}
            axes.axhline(success[0], linestyle="--", **style) if name == CLONING else axes.plot(
                steps, success, **style
            )
    axes.set(
        xlabel="environment steps",
        ylabel="success",
        xlim=0,
        ylim=(-0.02, 1.02),
        title=f"{ENV}, a line for each seed",
    )
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    print(machine("numba", "mujoco", "minari"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(len(args.seeds)) as pool:
        results = list(pool.map(curves_of, args.seeds, [scratch] * len(args.seeds)))
    print(
        "| Method | Thousands of steps to 90%, by seed | Median | Last success, by seed |\n"
        + "| --- " * 4
        + "|"
    )
    for name in (RL, BOTH, CLONING):
        steps = [
            min((step / 1000 for step, score in one[name] if score >= GOAL), default=math.inf)
            for one in results
        ]
        cells = (
            "; ".join(f"{count:g}" for count in steps),
            f"{median(steps):g}",
            "; ".join(f"{one[name][-1][1]:.0%}" for one in results),
        )
        print(f"| {name} | {' | '.join(cells)} |".replace("inf", "never"))
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
