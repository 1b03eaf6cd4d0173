"""Swing a pendulum up with a weak motor, as in Gymnasium's Pendulum-v1."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from minitensor.checks import real_number
from minitensor.functions import cos, sin, stack
from minitensor.random import rand
from minitensor.tasks.copies import State
from minitensor.tasks.tensor_env import TensorEnv
from minitensor.tensor import Tensor

FASTEST = 8.0  # spin, in radians a second
STRONGEST = 2.0  # torque
SECONDS = 0.05  # of one step


class Pendulum(TensorEnv):
    """A rod of 1 kg and 1 m. Its angle is 0 when upright; it sees the cosine, the sine and the spin."""

    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.g = real_number("g", g)
        reach = np.array([1, 1, FASTEST], np.float32)
        self.observation_space = Box(-reach, reach)
        self.action_space = Box(-STRONGEST, STRONGEST, (1,))

    def start(self, count: int) -> State:
        angle, spin = 2 * rand(2, count) - 1
        return math.pi * angle, spin

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        angle, spin = state
        torque = action[:, 0].clip(-STRONGEST, STRONGEST)
        reward = -0.001 * torque * torque - 0.1 * spin * spin - angle * angle
        spin = (spin + 1.5 * self.g * SECONDS * sin(angle) + 3 * SECONDS * torque).clip(-FASTEST, FASTEST)
        angle = (angle + SECONDS * spin + math.pi) % math.tau - math.pi  # kept in [−π, π)
        return (angle, spin), reward, False

    def observe(self, state: State) -> Tensor:
        angle, spin = state
        return stack([cos(angle), sin(angle), spin], axis=1)
