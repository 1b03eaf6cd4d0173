"""FetchPickAndPlace through a camera, in three looks. In this folder:

minitensor eval DIR --env fetch_looks:unseen

The unseen look stands in for the real world. Nothing is trained or tuned on it, or on its photographs. The
validation look is for tuning. In both, the robot and the block keep their colours, as real ones would.
"""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

from minitensor.vision import CameraEnv, Look

CAMERA = {"lookat": [1.34, 0.75, 0.58], "distance": 0.95, "azimuth": 180, "elevation": -30}
SIZE = 80
# The simulator's markers for the goal and the gripper's target, and two detailed parts of the robot's base.
HIDDEN = ["target0", "robot0:mocap", "robot0:estop_link", "robot0:laser_link"]

# Photographs that scikit-image ships. No two lists share one.
TRAINING_PHOTOGRAPHS = ["astronaut.png", "camera.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]
VALIDATION_PHOTOGRAPHS = ["grass.png", "ihc.png", "coins.png"]
UNSEEN_PHOTOGRAPHS = ["brick.png", "gravel.png", "chelsea.png"]


def photographs(names: list[str]) -> list[Path]:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        sys.exit(
            """this needs scikit-image's photographs. In minitensor's folder, run pip install ".[vision]\""""
        )
    return [Path(package.origin).parent / "data" / name for name in names]


def training(look: Look | None = None, **options: Any) -> CameraEnv:
    """The simulator's own look, unless another is given."""
    return CameraEnv("FetchPickAndPlace-v4", CAMERA, SIZE, hide=HIDDEN, look=look, **options)


def validation(**options: Any) -> CameraEnv:
    files = photographs(VALIDATION_PHOTOGRAPHS)
    look = Look(
        textures={"table0": files, "floor0": files},
        background=files,
        light_direction=(0.3, -0.6, -0.7),
        light_color=(0.6, 0.7, 0.85),
        ambient=0.3,
        shadows=True,
        camera_shift=(-0.04, -0.03, 0.04),
        camera_turn=(2, -1.5, -2.5),
        noise=9,
    )
    return training(look, **options)


def unseen(**options: Any) -> CameraEnv:
    files = photographs(UNSEEN_PHOTOGRAPHS)
    look = Look(
        textures={"table0": files, "floor0": files},
        background=files,
        light_direction=(-0.5, 0.5, -0.7),
        light_color=(0.9, 0.75, 0.55),
        ambient=0.35,
        shadows=True,
        camera_shift=(0.05, 0.03, -0.04),
        camera_turn=(-1.5, -2, 2),
        noise=8,
    )
    return training(look, **options)
