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

GRAVITY = 9.8
PUSH = 10.0  # newtons
SECONDS = 0.02  # of one step
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_LENGTH = 0.5  # of the pole
# An episode ends when the cart or the pole goes beyond these.
FURTHEST = 2.4
STEEPEST = math.radians(12)


class CartPole(TensorEnv):
    """It sees the cart's position and speed, and the pole's angle and spin. Action 1 pushes right."""

    max_episode_steps = 500

    def __init__(self) -> None:
        reach = np.array([2 * FURTHEST, np.inf, 2 * STEEPEST, np.inf], np.float32)
        self.observation_space = Box(-reach, reach)
        self.action_space = Discrete(2)

    def start(self, count: int) -> State:
        return tuple(0.1 * rand(4, count) - 0.05)

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        position, speed, angle, spin = state
        sine = sin(angle)
        cosine = cos(angle)
        share = POLE_MASS / TOTAL_MASS

        # The pole's angular acceleration, and the cart's acceleration.
        thrust = (action.astype("float32") - 0.5) * (2 * PUSH / TOTAL_MASS)
        thrust = thrust + share * HALF_LENGTH * spin * spin * sine
        turning = (GRAVITY * sine - cosine * thrust) / (HALF_LENGTH * (4 / 3 - share * cosine * cosine))
        acceleration = thrust - share * HALF_LENGTH * turning * cosine

        # One step of Euler's method.
        position = position + SECONDS * speed
        speed = speed + SECONDS * acceleration
        angle = angle + SECONDS * spin
        spin = spin + SECONDS * turning
        terminated = (abs(position) > FURTHEST) | (abs(angle) > STEEPEST)
        return (position, speed, angle, spin), 1.0, terminated

    def observe(self, state: State) -> Tensor:
        return stack(state, axis=1)
