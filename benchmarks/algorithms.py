"""SAC and PPO on Pendulum beside their peers, and the speed of the built-in CartPole.

    python benchmarks/algorithms.py [sac] [ppo] [cartpole] [--seeds N]

The trainers take turns, a process for each run, and each reports its median. RLtools needs g++ and OpenBLAS.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

from timing import machine, race, timed

import minitensor as mt
from minitensor.envs import evaluation, make, outcome

TRAINERS = Path(__file__).with_name("pendulum_trainers.py")
CONTESTS = {
    "sac": {
        "minitensor": "our_sac",
        "minitensor, 50 updates every 50 steps": "our_sac update_every=50",
        "RLtools": "rltools_sac",
        "SBX": "sbx_sac",
        "Stable-Baselines3": "sb3_sac",
    },
    "ppo": {
        "minitensor": "our_ppo",
        "minitensor, built-in Pendulum": 'our_ppo env="minitensor/Pendulum-v0"',
        "Stable-Baselines3": "sb3_ppo",
    },
}


def contest(trainers: dict[str, str], seeds: int) -> None:
    results: dict[str, list[list[float]]] = {name: [] for name in trainers}
    for seed in range(seeds):
        for name, command in trainers.items():
            trainer, *options = command.split()
            _, text = timed(TRAINERS, trainer, seed, *options)
            results[name].append([float(number) for number in text.split()[-2:]])
    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in results.items()}
    ours = [seconds for name, seconds in medians.items() if name.startswith("minitensor")]
    print("| Trainer | Return, by seed | Seconds, by seed | × each of our rows |\n| --- | --- | --- | --- |")
    for name, runs in results.items():
        returns, times = (
            "; ".join(f"{run[1]:.0f}" for run in runs),
            "; ".join(f"{run[0]:.1f}" for run in runs),
        )
        ratios = (
            "" if name.startswith("minitensor") else "; ".join(f"{medians[name] / own:.1f}" for own in ours)
        )
        print(f"| {name} | {returns.replace('-', '−')} | {times} | {ratios} |", flush=True)
    print()


def cartpole(seeds: int) -> None:
    """On one core. The random actions and the resets are part of the time."""
    mt.set_backend("cpu", threads=1)

    def stepper(count: int) -> object:
        copies = mt.tasks.TensorCopies(mt.tasks.CartPole(), count, seed=0)
        return mt.capture(lambda: copies.step(mt.rand(count) < 0.5)).repeat

    print("| Copies | Millions of steps a second |\n| --- | --- |")
    for count, seconds in race(
        {count: stepper(count) for count in (1, 64, 1024, 4096, 65_536)}, rounds=7
    ).items():
        print(f"| {count:,} | {count / seconds / 1e6:.1f} |")
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out, make.opened("CartPole-v1", {}) as stock:
            run = mt.rl.train("minitensor/CartPole-v0", "ppo", seed=seed, out=out, threads=1)
            last, (score, _) = (
                run.metrics[-1],
                outcome.averages(evaluation.evaluate(stock, run.policy, 20, 1000)),
            )
        rate = last["step"] / last["seconds"]
        print(f"PPO, seed {seed}: {rate:,.0f} steps a second; {score:.0f} on CartPole-v1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[*CONTESTS, "cartpole"], metavar="PART")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if wrong := set(args.parts) - {*CONTESTS, "cartpole"}:
        parser.error(f"no part named {wrong.pop()}")
    print(machine("numba", "gymnasium", "stable-baselines3", "sbx-rl", "rltools"), end="\n\n")
    for part in args.parts:
        contest(CONTESTS[part], args.seeds) if part in CONTESTS else cartpole(args.seeds)
