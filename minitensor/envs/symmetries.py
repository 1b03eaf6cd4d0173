"""A task's symmetries: changes to observations and actions that keep its dynamics and rewards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array

# From a batch of observations and their actions to their mirror images. It may change the arrays in place.
Symmetry = Callable[[Any, Any], tuple[Any, Any]]

# Where each triple of x, y and z starts, in the observation of a Fetch task with an object.
_POSITIONS = (0, 3)  # of the gripper and the object
_VECTORS = (6, 14, 20)  # the object's relative position and velocity, and the gripper's velocity
_ROTATIONS = (11, 17)  # the object's Euler angles and angular velocity
_FINGERS = (9, 23)  # pairs, of the right and the left: positions, and velocities
_X = 0
_Y = 1


@dataclass(frozen=True)
class FetchMirror:
    """Reflects a Fetch task in the upright plane that crosses `axis` at `plane`.

    The arm itself is not symmetric, but the agent sees and moves only the gripper.
    """

    axis: int
    plane: float

    def __call__(self, observation: dict[str, Array], action: Array) -> tuple[Any, Any]:
        axis = self.axis
        state = observation["observation"]
        positions = [state[:, start : start + 3] for start in _POSITIONS]
        for position in (*positions, observation["achieved_goal"], observation["desired_goal"]):
            position[:, axis] = 2 * self.plane - position[:, axis]
        for start in _VECTORS:
            state[:, start + axis] *= -1
        for start in _ROTATIONS:  # a mirror reverses the turns about the two axes that lie in it
            for other_axis in {0, 1, 2} - {axis}:
                state[:, start + other_axis] *= -1
        if axis == _Y:
            for start in _FINGERS:
                state[:, [start, start + 1]] = state[:, [start + 1, start]]
        action[:, axis] *= -1
        return observation, action


def fetch_mirrors(env: Any) -> list[FetchMirror]:
    """Those of a stock Fetch task with an object. Any other environment has none."""
    task = env.unwrapped
    is_stock = type(task).__module__.startswith("gymnasium_robotics.envs.fetch.")
    if not (is_stock and task.has_object and env.spec) or env.spec.additional_wrappers:
        return []
    # The mirrors stand where the gripper starts. In Slide, the goals lie to one side along x.
    axes = [_Y] if np.any(task.target_offset) else [_X, _Y]
    return [FetchMirror(axis, float(task.initial_gripper_xpos[axis])) for axis in axes]
