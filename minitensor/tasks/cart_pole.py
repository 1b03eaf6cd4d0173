"""Balance a pole on a cart (Barto, Sutton and Anderson, 1983), as in Gymnasium's CartPole-v1."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from minitensor.functions import cos, sin, stack
from minitensor.random import rand
from minitensor.tasks.copies import State
from minitensor.tasks.tensor_env import TensorEnv
from minitensor.tensor import Tensor

GRAVITY, PUSH, SECONDS = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
FURTHEST, STEEPEST = 2.4, math.radians(12)


class CartPole(TensorEnv):
    """It sees the cart's position and speed, and the pole's angle and spin. Action 1 pushes right."""

    max_episode_steps = 500

    def __init__(self) -> None:
        reach = np.array([2 * FURTHEST, np.inf, 2 * STEEPEST, np.inf], np.float32)
        self.observation_space, self.action_space = Box(-reach, reach), Discrete(2)

    def start(self, count: int) -> State:
        return tuple(0.1 * rand(4, count) - 0.05)

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        position, speed, angle, spin = state
        sine, cosine, share = sin(angle), cos(angle), POLE_MASS / TOTAL_MASS
        thrust = (action.astype("float32") - 0.5) * (2 * PUSH / TOTAL_MASS)
        thrust = thrust + share * HALF_LENGTH * spin * spin * sine
        turning = (GRAVITY * sine - cosine * thrust) / (HALF_LENGTH * (4 / 3 - share * cosine * cosine))
        acceleration = thrust - share * HALF_LENGTH * turning * cosine
        position, speed = position + SECONDS * speed, speed + SECONDS * acceleration
        angle, spin = angle + SECONDS * spin, spin + SECONDS * turning
        return (position, speed, angle, spin), 1.0, (abs(position) > FURTHEST) | (abs(angle) > STEEPEST)

    def observe(self, state: State) -> Tensor:
        return stack(state, axis=1)
