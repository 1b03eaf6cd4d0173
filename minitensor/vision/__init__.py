"""From a camera to the arm: a vision network and a controller, trained apart and joined into one policy."""

from minitensor.envs.camera.env import CameraEnv
from minitensor.envs.camera.look import Look

__all__ = ["CameraEnv", "Look"]
