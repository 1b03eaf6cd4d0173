"""Steer a mass to a goal and keep it there, for a sparse reward."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Box, Dict

from minitensor.checks import real_number, whole_number
from minitensor.functions import concat, zeros
from minitensor.random import rand
from minitensor.tasks.copies import State
from minitensor.tasks.tensor_env import TensorEnv
from minitensor.tensor import Tensor

SECONDS, KEPT_SPEED = 0.15, 0.6


class PointGoal(TensorEnv):
    """A damped mass in the box [−1, 1]. The reward is 0 within `tolerance` of the goal, and else −1."""

    max_episode_steps = 50

    def __init__(self, dimensions: int = 2, tolerance: float = 0.1) -> None:
        self.dimensions = whole_number("dimensions", dimensions)
        self.tolerance = real_number("tolerance", tolerance, "(0, inf)")
        place = Box(-1, 1, (dimensions,))
        motion = Box(-1, 1, (2 * dimensions,))  # the position and the speed
        self.observation_space = Dict(observation=motion, achieved_goal=place, desired_goal=place)
        self.action_space = Box(-1, 1, (dimensions,))

    def _reached(self, achieved: Any, desired: Any) -> Any:
        """For tensors and for arrays."""
        return ((achieved - desired) ** 2).sum(axis=-1) < self.tolerance**2

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """0 within `tolerance` of the goal, and otherwise −1. It takes NumPy arrays, batched or not."""
        return self._reached(achieved_goal, desired_goal) - 1.0

    def start(self, count: int) -> State:
        position, goal = 1.8 * rand(2, count, self.dimensions) - 0.9
        return position, zeros((count, self.dimensions)), goal

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        position, speed, goal = state
        speed = KEPT_SPEED * speed + (1 - KEPT_SPEED) * action.clip(-1, 1)
        position = (position + SECONDS * speed).clip(-1, 1)
        return (position, speed, goal), self.compute_reward(position, goal, None), False

    def observe(self, state: State) -> dict[str, Tensor]:
        position, speed, goal = state
        return {
            "observation": concat([position, speed], axis=1),
            "achieved_goal": position,
            "desired_goal": goal,
        }

    def success(self, state: State) -> Tensor:
        reached: Tensor = self._reached(state[0], state[2])
        return reached
