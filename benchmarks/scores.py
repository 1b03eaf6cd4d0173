"""Each agent on the stock Gymnasium environments, with no flags, beside the published score.

    python benchmarks/scores.py [--envs NAME...] [--algos NAME...] [--seeds 0 1 2] [--jobs N]

Every run is held to one core. Its time is the whole process's, and its score is `minitensor eval`'s mean over
100 episodes that neither training nor the run's own evaluations saw. LunarLander needs Box2D.
"""

from __future__ import annotations

import argparse
import csv
import os
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import machine, timed

# RL Baselines3 Zoo's benchmark: (score, thousands of steps), each from a single run.
PUBLISHED = {
    "CartPole-v1": {"ppo": (500, 100), "a2c": (500, 500), "trpo": (500, 100), "dqn": (500, 50)},
    "Acrobot-v1": {"ppo": (-74, 1000), "a2c": (-83, 500), "trpo": (-83, 100), "dqn": (-77, 100)},
    "Pendulum-v1": {"ppo": (-172, 100), "a2c": (-163, 1000), "trpo": (-175, 100)}
    | {"sac": (-157, 20), "td3": (-152, 20)},
    "LunarLander-v3": {"ppo": (242, 1000), "a2c": (156, 200), "trpo": (133, 200), "dqn": (154, 100)},
    "LunarLanderContinuous-v3": {"sac": (260, 500), "td3": (207, 300)},
    "HalfCheetah-v5": {"ppo": (5819, 1000), "sac": (9535, 1000)},
}
UNPUBLISHED = {"CartPole-v1": ["reinforce", "rainbow"], "Pendulum-v1": ["reinforce", "ddpg", "d4pg"]}


def run(env: str, algo: str, seed: int, scratch: str) -> tuple[float, int, float]:
    """The score, the steps and the seconds."""
    out = Path(scratch, f"{env}-{algo}-{seed}")
    seconds, _ = timed("-m", "minitensor", "train", env, "--algo", algo, "--seed", seed, "--out", out)
    _, text = timed("-m", "minitensor", "eval", out, "--seed", 1000, "--backend", "cpu")
    with (out / "metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    return float(re.findall(r"return (.*)", text)[0]), int(last["step"]), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--envs", nargs="+", default=list(PUBLISHED), choices=PUBLISHED)
    parser.add_argument("--algos", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 0 1 2, and 0 for HalfCheetah")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    os.environ |= {"MINITENSOR_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    print(machine("numba", "gymnasium"), end="\n\n")
    print(
        "| Environment | Agent | Score, by seed | Mean | Published | Steps, thousands | Published | Seconds |"
    )
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory(dir=".") as scratch, ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            (env, algo): [
                pool.submit(run, env, algo, seed, scratch)
                for seed in args.seeds or range(1 if "Cheetah" in env else 3)
            ]
            for env in args.envs
            for algo in (*PUBLISHED[env], *UNPUBLISHED.get(env, ()))
            if algo in (args.algos or [algo])
        }
        for (env, algo), pending in runs.items():
            scores, steps, seconds = zip(*(one.result() for one in pending), strict=True)
            published = [f"{number:,}" for number in PUBLISHED[env].get(algo, ())] or ["", ""]
            each, mean = "; ".join(f"{score:,.0f}" for score in scores), f"{statistics.mean(scores):,.0f}"
            cells = [each, mean, published[0], f"{steps[0] // 1000:,}", published[1]]
            row = f"| {env} | {algo} | {' | '.join(cells)} | {statistics.median(seconds):,.0f} |"
            print(row.replace(" -", " −"), flush=True)


if __name__ == "__main__":
    main()
