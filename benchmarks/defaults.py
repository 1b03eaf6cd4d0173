"""The defaults for Box actions, on tasks that have no preset, and their speed beside Stable-Baselines3's SAC.

    python benchmarks/defaults.py scores [--envs NAME...] [--seeds 0 1 2] [--jobs N] [--out DIR]
    python benchmarks/defaults.py speed

A score is `minitensor eval`'s mean over 100 unseen episodes. Runs in DIR are kept, and resumed. For speed,
both libraries have their defaults and all the cores. They are timed on a short stretch of learning.
"""

from __future__ import annotations

import argparse
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import machine, timed

from minitensor import rl

SOLVED = {"MountainCarContinuous-v0": 90, "LunarLanderContinuous-v3": 200, "BipedalWalker-v3": 300}
# SAC after 300,000 steps, from Fujimoto et al. (2023), on version 4 of each task.
PUBLISHED = {"HalfCheetah-v5": 8592, "Hopper-v5": 2160, "Walker2d-v5": 2469, "Ant-v5": 3532}
PUBLISHED_STEPS = 300_000


def score(env: str, seed: int, folder: Path) -> float:
    out = folder / f"{env}-{seed}"
    steps = ["--steps", PUBLISHED_STEPS] if env in PUBLISHED else []
    timed("-m", "minitensor", "train", env, *steps, "--seed", seed, "--out", out)
    _, text = timed("-m", "minitensor", "eval", out, "--seed", 1000, "--backend", "cpu")
    return float(re.findall(r"return (.*)", text)[0])


def scores(args: argparse.Namespace) -> None:
    os.environ |= {"MINITENSOR_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    print("| Environment | Score, by seed | Solved at, or published |\n| --- | --- | --- |")
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {env: [pool.submit(score, env, seed, args.out) for seed in args.seeds] for env in args.envs}
        for env, pending in runs.items():
            each = "; ".join(f"{one.result():,.0f}" for one in pending)
            print(f"| {env} | {each} | {(SOLVED | PUBLISHED)[env]:,} |", flush=True)


def our_seconds(env: str) -> float:
    with rl.Trainer(env, eval_episodes=0) as trainer:
        trainer.run_until(3000)
        began = time.perf_counter()
        trainer.run_until(8000)
        return (time.perf_counter() - began) / 5000


def peers_seconds(env: str, threads: int) -> float:
    import stable_baselines3
    import torch

    torch.set_num_threads(threads)
    model = stable_baselines3.SAC("MlpPolicy", env, seed=0, device="cpu").learn(200)
    began = time.perf_counter()
    model.learn(600, reset_num_timesteps=False)
    return (time.perf_counter() - began) / 600


def speed(args: argparse.Namespace) -> None:
    """The peer's time is that of its better number of threads."""
    print("| Environment | ms a step: minitensor | Stable-Baselines3 | Ratio |\n| --- | --- | --- | --- |")
    for env in filter(PUBLISHED.get, args.envs):
        ours = our_seconds(env)
        peers = min(peers_seconds(env, threads) for threads in (1, 2))
        print(f"| {env} | {1000 * ours:.2f} | {1000 * peers:.2f} | {peers / ours:.1f} |", flush=True)


if __name__ == "__main__":
    parts = {"scores": scores, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--envs", nargs="+", default=[*SOLVED, *PUBLISHED], choices=[*SOLVED, *PUBLISHED])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    arguments = parser.parse_args()
    print(machine("numba", "gymnasium", "mujoco"), end="\n\n")
    parts[arguments.part](arguments)
