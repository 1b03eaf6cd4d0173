"""Environments in Tensor code, which training steps inside the recorded program.

Importing this registers the built-in ones with Gymnasium, as minitensor/CartPole-v0 and so on.
"""

import functools
from typing import Any

import gymnasium

from minitensor.tasks.cart_pole import CartPole
from minitensor.tasks.copies import State, TensorCopies
from minitensor.tasks.grid_world import GridWorld
from minitensor.tasks.pendulum import Pendulum
from minitensor.tasks.point_goal import PointGoal
from minitensor.tasks.tensor_env import TensorEnv

__all__ = ["CartPole", "GridWorld", "Pendulum", "PointGoal", "State", "TensorCopies", "TensorEnv"]


def _unlimited(kind: type[TensorEnv], **arguments: Any) -> TensorEnv:
    """Gymnasium adds the time limit, so that `make(max_episode_steps=...)` can raise it too."""
    env = kind(**arguments)
    env.max_episode_steps = None
    return env


for _kind in (CartPole, Pendulum, GridWorld, PointGoal):
    gymnasium.register(
        f"minitensor/{_kind.__name__}-v0",
        functools.partial(_unlimited, _kind),
        max_episode_steps=_kind.max_episode_steps,
    )
