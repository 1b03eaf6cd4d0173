"""Recurrent PPO on CartPole and Pendulum without velocities, and its speed beside sb3-contrib's.

    python benchmarks/memory.py [scores] [speed]

Scores are over 100 unseen episodes. For speed, both libraries have the same networks, rollouts and epochs,
and take turns. Their time leaves out start-up and the first rollout.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import gymnasium
import hidden_velocities
from timing import machine

from minitensor import rl
from minitensor.envs import evaluation, outcome

Make = Callable[[], gymnasium.Env]

# Each task's settings, and RL Baselines3 Zoo's score for RecurrentPPO after as many steps.
TASKS = {
    "CartPole": (hidden_velocities.cartpole, {}, 500),
    "Pendulum": (hidden_velocities.pendulum, {"gamma": 0.95}, -218),
}
STEPS = 100_000
ENVS = 8
ROLLOUT = 2048
TIMED_STEPS = 4 * ROLLOUT
TURNS = 3


def scores() -> None:
    print("| Task | Layer | Score, by seed | Published | Seconds |\n| --- | --- | --- | --- | --- |")
    for name, (make, settings, published) in TASKS.items():
        for layer in ("gru", "lstm"):
            returns = []
            seconds = []
            for seed in range(3):
                options = {"recurrent": layer, "envs": ENVS, "eval_episodes": 0, **settings}
                with rl.Trainer(make, "ppo", STEPS, seed, **options) as trainer:
                    trainer.run_until()
                    played = evaluation.evaluate(make(), trainer.policy(), 100, first_seed=1000)
                returns.append(f"{outcome.averages(played)[0]:.0f}")
                seconds.append(trainer.metrics[-1]["seconds"])
            median = statistics.median(seconds)
            row = f"| {name} | {layer} | {'; '.join(returns)} | {published} | {median:.1f} |"
            print(row.replace(" -", " −"), flush=True)


def our_rate(make: Make) -> float:
    with rl.Trainer(make, "ppo", recurrent="lstm", envs=ENVS, rollout=ROLLOUT, eval_episodes=0) as trainer:
        trainer.run_until(ROLLOUT)
        began = time.perf_counter()
        trainer.run_until(ROLLOUT + TIMED_STEPS)
        return TIMED_STEPS / (time.perf_counter() - began)


def peers_rate(make: Make, threads: int, is_shared: bool) -> float:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    networks = {"lstm_hidden_size": 64, "net_arch": [64, 64], "activation_fn": torch.nn.ReLU}
    networks |= {"shared_lstm": is_shared, "enable_critic_lstm": not is_shared}
    options = {"n_steps": ROLLOUT // ENVS, "batch_size": 128, "n_epochs": 10, "policy_kwargs": networks}
    model = RecurrentPPO("MlpLstmPolicy", make_vec_env(make, ENVS), seed=0, **options).learn(ROLLOUT)
    began = time.perf_counter()
    model.learn(TIMED_STEPS, reset_num_timesteps=False)
    return TIMED_STEPS / (time.perf_counter() - began)


def speed() -> None:
    """The peer's rate is that of its better number of threads."""
    print(
        "| Task | Steps a second: minitensor | RecurrentPPO, one LSTM | Ratio | its default of two | Ratio |"
    )
    print("| --- " * 6 + "|")
    for name, (make, _, _) in TASKS.items():
        threads = max((1, 2), key=lambda count, make=make: peers_rate(make, count, is_shared=True))
        turns = [
            (our_rate(make), peers_rate(make, threads, True), peers_rate(make, threads, False))
            for _ in range(TURNS)
        ]
        ours, *peers = map(statistics.median, zip(*turns, strict=True))
        cells = " | ".join(f"{rate:,.0f} | {ours / rate:.1f}" for rate in peers)
        print(f"| {name} | {ours:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    parts = {"scores": scores, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    chosen = parser.parse_args().parts
    if wrong := set(chosen) - set(parts):
        parser.error(f"no part named {wrong.pop()}")
    print(machine("numba", "gymnasium", "sb3-contrib"), end="\n\n")
    for part in chosen:
        parts[part]()
        print()
