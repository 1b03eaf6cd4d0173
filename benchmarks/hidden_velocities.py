"""CartPole and Pendulum without their velocities, which an agent must work out from what it remembers."""

from __future__ import annotations

import gymnasium
import numpy as np


def _only(env_id: str, columns: list[int]) -> gymnasium.Env:
    env = gymnasium.make(env_id)
    box = env.observation_space
    space = gymnasium.spaces.Box(box.low[columns], box.high[columns], dtype=np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[columns], space)


def cartpole() -> gymnasium.Env:
    return _only("CartPole-v1", [0, 2])


def pendulum() -> gymnasium.Env:
    return _only("Pendulum-v1", [0, 1])
