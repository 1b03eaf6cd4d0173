"""A population that starts with learning rates 30 times too low or too high, beside independent runs.

    python benchmarks/population.py [--seeds 0 1 2] [--steps N] [--out DIR]

The independent runs are as many, as long, and start from the same rates as the members, which are spread by
up to 3 times around the wrong one. The best of them is chosen as the population's best member is. Scores are
over 100 episodes that neither choice saw.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
from timing import machine

import minitensor as mt
from minitensor import rl
from minitensor.envs import evaluation, outcome

ENV = "minitensor/Pendulum-v0"
SETTINGS = {"algo": "ppo", "decay_steps": 0}
RATES = {"actor_lr": 5e-4, "critic_lr": 2e-3}  # the preset's
MEMBERS = 8


def score(folder: Path) -> float:
    played = evaluation.evaluate(gymnasium.make(ENV), mt.load_policy(folder), 100, first_seed=1000)
    return outcome.averages(played)[0]


def train(arguments: dict) -> tuple[float, Path]:
    run = rl.train(ENV, **SETTINGS | arguments)
    return run.metrics[-1]["eval_return"], run.folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=40_960, help="of each member")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    args = parser.parse_args()
    print(machine("numba", "gymnasium"), end="\n\n")
    print("| Rates | Seed | Population | Its last `actor_lr` | Best independent run |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, factor in (("low", 1 / 30), ("high", 30)):
            for seed in args.seeds:
                folder = Path(args.out or scratch, f"{name}-{seed}")
                rates = {setting: rate * factor for setting, rate in RATES.items()}
                run = rl.train(
                    ENV, seed=seed, out=folder, steps=args.steps, population=MEMBERS, **SETTINGS, **rates
                )
                alone = []
                for number in range(MEMBERS):
                    member = folder / "members" / f"member-{number}"
                    header, first, *_ = (member / "metrics.csv").read_text().splitlines()
                    row = dict(zip(header.split(","), first.split(","), strict=True))
                    own = {setting: float(row[setting]) for setting in RATES} | {
                        "threads": 1,
                        "steps": args.steps,
                    }
                    alone.append(own | {"seed": seed * MEMBERS + number, "out": f"{folder}-alone/{number}"})
                with ProcessPoolExecutor(os.cpu_count()) as pool:
                    _, best = max(pool.map(train, alone))
                cells = [f"{score(folder):.0f}", f"{run.metrics[-1]['actor_lr']:.1e}", f"{score(best):.0f}"]
                print(f"| 30× too {name} | {seed} | {' | '.join(cells)} |".replace(" -", " −"), flush=True)


if __name__ == "__main__":
    main()
