"""From a camera to the arm: a vision network and a controller, trained apart and joined into one policy."""

from minitensor.envs.camera.env import CameraEnv
from minitensor.envs.camera.look import Look
from minitensor.policy.vision import Vision
from minitensor.vision.joining import join
from minitensor.vision.training import train_controller, train_vision

__all__ = ["CameraEnv", "Look", "Vision", "join", "train_controller", "train_vision"]
