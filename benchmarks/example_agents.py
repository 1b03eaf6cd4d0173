"""Each example agent beside the plain agent, seed by seed.

    python benchmarks/example_agents.py [--seeds 0 1 2]

Every score is of the deterministic policy, on episodes that training did not see.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from minitensor import rl

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from curiosity import CuriousPPO
from lagrangian_ppo import LagrangianPPO
from model_based_sac import ModelBasedSAC
from small_tasks import CombinationLock, Highway

SOLVED = -200  # Pendulum's mean return once the policy swings up and balances from every start
MOST_STEPS = 10_000


def highway_cost(algo: Any, seed: int, **settings: Any) -> str:
    """The mean cost of a step, and the mean return."""
    with rl.Trainer(Highway, algo, steps=30_000, seed=seed, eval_episodes=0, **settings) as trainer:
        trainer.run_until()
        policy = trainer.policy()

    env = Highway()
    costs = []
    rewards = []
    for episode in range(10):
        observation, _ = env.reset(seed=episode)
        for _ in range(env.episode_steps):
            observation, reward, _, _, info = env.step(policy(observation))
            costs.append(info["cost"])
            rewards.append(reward)
    return f"{statistics.mean(costs):.3f} ({sum(rewards) / 10:.0f})"


def lock_opens(algo: Any, seed: int, **settings: Any) -> str:
    with rl.Trainer(CombinationLock, algo, steps=20_000, seed=seed, eval_episodes=0, **settings) as trainer:
        trainer.run_until()
        return "yes" if trainer.evaluate(episodes=1)["success"] else "no"


def steps_to_swing_up(algo: Any, seed: int, **settings: Any) -> str:
    """The real steps until an evaluation first passes. There is one after each episode."""
    with rl.Trainer("Pendulum-v1", algo, steps=MOST_STEPS, seed=seed, eval_episodes=0, **settings) as trainer:
        for step in range(200, MOST_STEPS + 1, 200):
            trainer.run_until(step)
            if trainer.evaluate(episodes=10)["return"] > SOLVED:
                return f"{step:,}"
    return f"over {MOST_STEPS:,}"


# The plain agents get the defaults that the examples declare. SAC keeps its larger batch of real steps.
LIKE_LAGRANGIAN_PPO = {"rollout": 500, "epochs": 5, "gamma": 0.9, "gae_lambda": 0.9, "entropy_bonus": 0.05}
LIKE_CURIOUS_PPO = {"rollout": 512, "epochs": 4, "gamma": 0.95, "entropy_bonus": 0.1}
LIKE_MODEL_BASED_SAC = {"random_steps": 200, "target_every": 4, "normalize_inputs": False}
COMPARISONS = {
    "Highway: cost of a step (and return)": (
        highway_cost,
        [("`LagrangianPPO`", LagrangianPPO, {}), ("PPO", "ppo", LIKE_LAGRANGIAN_PPO)],
    ),
    "CombinationLock: opened": (
        lock_opens,
        [("`CuriousPPO`", CuriousPPO, {}), ("PPO", "ppo", LIKE_CURIOUS_PPO)],
    ),
    "Pendulum-v1: real steps to solve": (
        steps_to_swing_up,
        [
            ("`ModelBasedSAC`, 20 updates a step", ModelBasedSAC, {}),
            ("SAC, 20 updates a step", "sac", {"updates_per_step": 20, **LIKE_MODEL_BASED_SAC}),
            ("SAC, 1 update a step", "sac", LIKE_MODEL_BASED_SAC),
            ("SAC, default preset", "sac", {}),
        ],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    print("| Task and measure | Agent | " + " | ".join(f"Seed {seed}" for seed in seeds) + " |")
    print("| --- " * (2 + len(seeds)) + "|")
    for task, (measure, agents) in COMPARISONS.items():
        for name, algo, settings in agents:
            scores = [measure(algo, seed, **settings) for seed in seeds]
            print(f"| {task} | {name} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
