"""Cameras for a MuJoCo environment."""

from minitensor.envs.rendering import import_mujoco

import_mujoco()
