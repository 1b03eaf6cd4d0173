"""Atari from pixels: PPO's speed beside Stable-Baselines3, and the time that a game takes to learn.

    python benchmarks/atari.py speed
    python benchmarks/atari.py score --target 18 --seeds 0 1 2 --set env.repeat_action_probability=0
    python benchmarks/atari.py score --env minitensor/Pong-v0 --set env.repeat_action_probability=0

`speed` gives both libraries the Nature CNN, the same hyperparameters and ale-py's vector environment.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import rl
from minitensor.cli import arguments
from minitensor.envs import evaluation, make

ENVS = 16
ROLLOUT = 2048
BATCH_SIZE = 256
EPOCHS = 3
LEARNING_RATE = 2.5e-4
CLIP_RANGE = 0.2
ENTROPY_BONUS = 0.01


def our_seconds(env_id: str, rollouts: int) -> float:
    """For that many rollouts and their updates, after one that warms up."""
    settings = {
        "envs": ENVS,
        "rollout": ROLLOUT,
        "batch_size": BATCH_SIZE,
        "epochs": EPOCHS,
        "encoder_lr": LEARNING_RATE,
        "actor_lr": LEARNING_RATE,
        "critic_lr": LEARNING_RATE,
        "clip_range": CLIP_RANGE,
        "entropy_bonus": ENTROPY_BONUS,
        "conv_channels": [32, 64, 64],
        "conv_kernels": [8, 4, 3],
        "conv_strides": [4, 2, 1],
        "encoder_hidden": [512],
        "center_windows": False,
        "pixel_gain": 1.0,
        "gae_lambda": 0.95,
        "hidden": [],
        "decay_steps": 0,
        "eval_episodes": 0,
    }
    with rl.Trainer(env_id, "ppo", (rollouts + 1) * ROLLOUT, **settings) as trainer:
        trainer.run_until(ROLLOUT)
        began = time.perf_counter()
        trainer.run_until()
        return time.perf_counter() - began


def sb3_seconds(env_id: str, rollouts: int) -> float:
    import ale_py
    import gymnasium
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv

    class Games(VecEnv):
        """ale-py's vector environment, behind the peer's interface."""

        def __init__(self) -> None:
            self.games = gymnasium.make_vec(
                env_id, ENVS, autoreset_mode="SameStep", episodic_life=True, use_fire_reset=False
            )
            super().__init__(ENVS, self.games.single_observation_space, self.games.single_action_space)

        def reset(self) -> Any:
            return self.games.reset(seed=0)[0]

        def step_async(self, actions: Any) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            frames, rewards, terminated, truncated, _ = self.games.step(self.actions)
            return frames, rewards.astype(np.float32), terminated | truncated, [{} for _ in range(ENVS)]

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * ENVS

        close = set_attr = env_method = env_is_wrapped = get_attr

    gymnasium.register_envs(ale_py)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)  # or Adam's decaying moments would slow the peer down
    model = PPO(
        "CnnPolicy",
        Games(),
        learning_rate=LEARNING_RATE,
        n_steps=ROLLOUT // ENVS,
        batch_size=BATCH_SIZE,
        n_epochs=EPOCHS,
        clip_range=CLIP_RANGE,
        ent_coef=ENTROPY_BONUS,
        seed=0,
        device="cpu",
    )
    model.learn(ROLLOUT)
    began = time.perf_counter()
    model.learn(rollouts * ROLLOUT, reset_num_timesteps=False)
    return time.perf_counter() - began


TIMERS = {"minitensor": our_seconds, "Stable-Baselines3": sb3_seconds}


def speed(args: argparse.Namespace) -> None:
    """Each run has a process of its own, so that no library's threads disturb the other's."""
    if args.only:
        print(args.rollouts * ROLLOUT / TIMERS[args.only](args.env, args.rollouts))
        return
    rates: dict[str, list[float]] = {name: [] for name in TIMERS}
    command = [sys.executable, __file__, "speed", "--env", args.env, "--rollouts", str(args.rollouts)]
    for _ in range(args.repeats):
        for name in TIMERS:
            output = subprocess.check_output([*command, "--only", name], text=True)
            rates[name].append(float(output.split()[-1]))
    for name, measured in rates.items():
        print(f"{name:<18} {max(measured):,.0f} steps a second, the best of {args.repeats}")
    print(f"ratio {max(rates['minitensor']) / max(rates['Stable-Baselines3']):.2f}")


def score_on_ale(agent: rl.Agent, env_id: str, settings: dict[str, Any], games: int) -> float:
    """A policy from our own emulator is scored on the same game in ALE, with the same arguments."""
    name = re.sub(r"^minitensor/(\w+)-v0$", r"ALE/\1-v5", env_id)
    given = {key.removeprefix("env."): value for key, value in settings.items() if key.startswith("env.")}
    policy = functools.partial(agent.act, explore=False)
    with make.opened(name, given) as env:
        return statistics.mean(episode.total_reward for episode in evaluation.evaluate(env, policy, games))


def minutes_to_score(args: argparse.Namespace, seed: int) -> float:
    """Minutes of training, start-up included, until an evaluation reaches the target. Infinite if none does.

    Evaluations are slow, so they wait until training's own games come near the target.
    """
    out = args.out and args.out / f"seed{seed}"
    settings = {"eval_every": 0, "eval_episodes": 0} | arguments.assignments(args)
    began = time.perf_counter()
    evaluating = 0.0
    with rl.Trainer(args.env, args.algo, args.steps, seed, out, **settings) as trainer:
        minutes = 0.0
        while trainer.step < trainer.steps and minutes < args.minutes:
            rows_before = len(trainer.metrics)
            trainer.run_until(min(trainer.step + args.every, trainer.steps))
            paused = time.perf_counter()
            minutes = (paused - began - evaluating) / 60
            returns = [row["return"] for row in trainer.metrics[rows_before:] if row["return"] is not None]
            recent = statistics.mean(returns) if returns else math.nan
            line = f"seed {seed}  step {trainer.step:>9,}  {minutes:5.1f} min  training {recent:7.1f}"
            score = -math.inf
            if recent >= args.target - args.margin * abs(args.target) or trainer.step == trainer.steps:
                score = score_on_ale(trainer.agent, args.env, settings, args.games)
                evaluating += time.perf_counter() - paused
                line += f"  {args.games} unseen games on ALE {score:7.1f}"
            print(line, flush=True)
            if score >= args.target:
                return minutes
    return math.inf


def score(args: argparse.Namespace) -> None:
    minutes = [minutes_to_score(args, seed) for seed in args.seeds]
    each = ", ".join(f"{value:.1f}" if math.isfinite(value) else "not reached" for value in minutes)
    print(f"{args.env} to {args.target:g}, in minutes: {each}; median {statistics.median(minutes):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)

    mode = modes.add_parser("speed", help="PPO's steps a second")
    mode.set_defaults(run=speed)
    mode.add_argument("--env", default="ALE/Pong-v5")
    mode.add_argument("--rollouts", type=int, default=16, help="that are timed; enough for games to end")
    mode.add_argument("--repeats", type=int, default=2)
    mode.add_argument("--only", choices=TIMERS, help="time one library, in this process")

    mode = modes.add_parser("score", help="the time to a score")
    mode.set_defaults(run=score)
    mode.add_argument("--env", default="ALE/Pong-v5")
    mode.add_argument("--algo", default="ppo")
    mode.add_argument("--target", type=float, default=18)
    mode.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    mode.add_argument("--games", type=int, default=20, help="in an evaluation")
    mode.add_argument("--every", type=int, default=50_000, help="steps between looks at the score")
    mode.add_argument("--margin", type=float, default=0.5, help="evaluate within this share of the target")
    mode.add_argument("--steps", type=int, help="default: the preset's")
    mode.add_argument("--minutes", type=float, default=60, help="of training, after which a seed gives up")
    mode.add_argument("--out", type=Path, help="a new folder that keeps each seed's run")
    arguments.add_set(mode, "change a setting, as in minitensor train")

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
