"""One training run for `algorithms.py`: python pendulum_trainers.py TRAINER SEED [KEY=VALUE...]

Prints the seconds of training, without imports, compiling and evaluation, and the mean return over 100 unseen
episodes of Gymnasium's Pendulum. Every trainer has the same settings.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

ENV, HIDDEN, LR = "Pendulum-v1", [64, 64], 1e-3
SAC_STEPS, SAC_BATCH, SAC_GAMMA, TAU, TEMPERATURE = 10_000, 100, 0.99, 0.005, 0.5
PPO_STEPS, ENVS, TICKS, PPO_BATCH, EPOCHS, PPO_GAMMA = 300_000, 4, 1024, 256, 2, 0.95

Trained = tuple[float, Callable[[Any], Any]]  # seconds, and the deterministic policy


def _ours(env: str, algo: str, seed: int, **settings: Any) -> Trained:
    import minitensor as mt

    common = {"hidden": HIDDEN, "activation": "relu", "actor_lr": LR, "critic_lr": LR, "decay_steps": 0}
    common |= {"normalize_inputs": False, "eval_episodes": 0, "checkpoint_every": 0}
    with tempfile.TemporaryDirectory() as out:
        run = mt.rl.train(env, algo, seed=seed, out=out, **common | settings)
    return run.metrics[-1]["seconds"], run.policy


def our_sac(seed: int, update_every: int = 1) -> Trained:
    settings = {"steps": SAC_STEPS, "batch_size": SAC_BATCH, "random_steps": SAC_BATCH, "gamma": SAC_GAMMA}
    settings |= {"polyak": 1 - TAU, "target_every": 1, "temperature": TEMPERATURE, "temperature_lr": LR}
    return _ours(ENV, "sac", seed, update_every=update_every, updates_per_step=1, actor_every=1, **settings)


def our_ppo(seed: int, env: str = ENV, workers: int | None = None) -> Trained:
    settings = {"steps": PPO_STEPS, "envs": ENVS, "rollout": ENVS * TICKS, "log_every": ENVS * TICKS}
    settings |= {"batch_size": PPO_BATCH, "epochs": EPOCHS, "gamma": PPO_GAMMA, "gae_lambda": 0.95}
    return _ours(env, "ppo", seed, workers=workers, initial_std=0.5, entropy_bonus=0, **settings)


def _learnt(model: Any, steps: int) -> Trained:
    began = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - began, lambda seen: model.predict(seen, deterministic=True)[0]


def _sac_like_sb3(kind: Any, seed: int, **more: Any) -> Trained:
    settings = {
        "learning_rate": LR,
        "batch_size": SAC_BATCH,
        "learning_starts": SAC_BATCH,
        "gamma": SAC_GAMMA,
    }
    settings |= {"tau": TAU, "ent_coef": f"auto_{TEMPERATURE}", "policy_kwargs": {"net_arch": HIDDEN}}
    model = kind("MlpPolicy", ENV, seed=seed, **settings, **more)
    model.learn(warm_up := 2 * SAC_BATCH)  # it compiles here, and these steps are not timed
    return _learnt(model, SAC_STEPS - warm_up)


def sb3_sac(seed: int, threads: int = 1) -> Trained:
    import stable_baselines3
    import torch

    torch.set_num_threads(threads)
    return _sac_like_sb3(stable_baselines3.SAC, seed, device="cpu")


def sbx_sac(seed: int) -> Trained:
    import sbx

    return _sac_like_sb3(sbx.SAC, seed)


def rltools_sac(seed: int) -> Trained:
    """Its defaults are the settings above."""
    import rltools

    def make() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(gymnasium.make(ENV), -1, 1)
        env.reset(seed=seed)
        return env

    state = rltools.SAC(make, enable_evaluation=False, STEP_LIMIT=SAC_STEPS).State(seed)
    began = time.perf_counter()
    while not state.step():
        pass
    return time.perf_counter() - began, lambda seen: 2 * np.array(state.action(seen), np.float32)


def sb3_ppo(seed: int, threads: int = 1) -> Trained:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    settings = {"learning_rate": LR, "n_steps": TICKS, "batch_size": PPO_BATCH, "n_epochs": EPOCHS}
    settings |= {"gamma": PPO_GAMMA, "policy_kwargs": {"net_arch": HIDDEN, "activation_fn": torch.nn.ReLU}}
    model = PPO("MlpPolicy", make_vec_env(ENV, ENVS, seed=seed), seed=seed, device="cpu", **settings)
    return _learnt(model, PPO_STEPS // (ENVS * TICKS) * ENVS * TICKS)


def score(policy: Callable[[Any], Any]) -> float:
    env, total = gymnasium.make(ENV), 0.0
    for seed in range(1000, 1100):
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(policy(observation))
            total += float(reward)
    return total / 100


if __name__ == "__main__":
    options = {key: json.loads(value) for key, _, value in (text.partition("=") for text in sys.argv[3:])}
    seconds, policy = globals()[sys.argv[1]](int(sys.argv[2]), **options)
    print(seconds, score(policy))
