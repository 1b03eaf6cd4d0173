"""PPO and MAPPO on two of mpe2's tasks, beside random play and Stable-Baselines3's PPO through SuperSuit.

    python benchmarks/teams.py [--tasks NAME...] [--seeds 0 1 2] [--peer-seconds S]

A score is the deterministic policy's return, as a mean over the agents and 200 unseen episodes. The peer
trains for a fixed time, and its score is the best of its evaluations. Then each of ours trains with no flags,
and the table has the time at which it first reached that score. Times leave out start-up and evaluation.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import machine

from minitensor import rl

TASKS = {
    "simple_spread": "mpe2.simple_spread_v4",
    "simple_speaker_listener": "mpe2.simple_speaker_listener_v4",
}
EPISODES = 200
PEER_GAMES = 8  # as in PettingZoo's tutorials for Stable-Baselines3, which also give the two settings below
PEER_SETTINGS = {"learning_rate": 1e-3, "batch_size": 256}
OUR_EVALUATIONS = (10_000, 20_000, 30_000, 45_000, 60_000, 80_000, 100_000, 150_000, 200_000, 250_000)

Act = Callable[[str, np.ndarray], Any]  # from an agent's name and a batch of its observations to actions


def mean_return(make: Callable[[], Any], act: Act) -> float:
    envs = [make() for _ in range(EPISODES)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    agents = envs[0].possible_agents
    total = 0.0
    while envs[0].agents:  # every episode has the same length
        actions = {agent: act(agent, np.array([seen[agent] for seen in observations])) for agent in agents}
        for at, env in enumerate(envs):
            observations[at], rewards, *_ = env.step({agent: actions[agent][at] for agent in agents})
            total += statistics.mean(rewards.values())
    return total / EPISODES


def random_score(make: Callable[[], Any]) -> float:
    env = make()
    random = np.random.default_rng(0)
    return mean_return(make, lambda agent, rows: random.integers(env.action_space(agent).n, size=len(rows)))


def peers_best(make: Callable[[], Any], seed: int, seconds: float) -> tuple[float, float]:
    """Its best score, and the seconds to it. It has one policy, so unlike agents' spaces are padded."""
    import stable_baselines3
    import supersuit
    import torch

    def padded() -> Any:
        return supersuit.pad_action_space_v0(supersuit.pad_observations_v0(make()))

    def act(agent: str, rows: np.ndarray) -> np.ndarray:
        return model.predict(rows, deterministic=True)[0]

    torch.set_num_threads(1)  # the games have a process on each core
    torch.manual_seed(seed)
    games = supersuit.pettingzoo_env_to_vec_env_v1(padded())
    games = supersuit.concat_vec_envs_v1(games, PEER_GAMES, num_cpus=2, base_class="stable_baselines3")
    model = stable_baselines3.PPO("MlpPolicy", games, device="cpu", **PEER_SETTINGS)
    spent = 0.0
    results = []
    while spent < seconds:
        began = time.perf_counter()
        model.learn(2 * model.n_steps * games.num_envs, reset_num_timesteps=False)
        spent += time.perf_counter() - began
        results.append((mean_return(padded, act), spent))
    games.close()
    return max(results)


def our_curve(
    make: Callable[[], Any], algo: str, seed: int, target: float
) -> tuple[float | None, float, float]:
    """The seconds to the target, the final score, and the seconds of the whole run."""
    reached_at = None
    spent = 0.0
    with rl.Trainer(make, algo, seed=seed, eval_episodes=0) as trainer:
        for step in (*OUR_EVALUATIONS, trainer.steps):
            began = time.perf_counter()
            trainer.run_until(step)
            spent += time.perf_counter() - began
            if reached_at is None or step == trainer.steps:
                policy = trainer.policy()
                score = mean_return(make, lambda agent, rows, policy=policy: policy(rows, agent=agent))
                reached_at = reached_at or (spent if score >= target else None)
    return reached_at, score, spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer-seconds", type=float, default=120)
    args = parser.parse_args()
    print(machine("numba", "mpe2", "supersuit", "stable-baselines3"), end="\n\n")
    print(
        "| Task | Seed | Agent | Score | Seconds | Seconds to the peer's score | Ratio |\n"
        + "| --- " * 7
        + "|"
    )
    for task in args.tasks:
        make = importlib.import_module(TASKS[task]).parallel_env
        print(f"| {task} | | random | {random_score(make):.1f} | | | |", flush=True)
        for seed in args.seeds:
            target, peers_seconds = peers_best(make, seed, args.peer_seconds)
            print(
                f"| {task} | {seed} | Stable-Baselines3 | {target:.1f} | | {peers_seconds:.0f} | |",
                flush=True,
            )
            for algo in ("ppo", "mappo"):
                reached_at, score, spent = our_curve(make, algo, seed, target)
                cells = f"{reached_at:.1f} | {peers_seconds / reached_at:.1f}" if reached_at else "never | "
                print(f"| {task} | {seed} | {algo} | {score:.1f} | {spent:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
