"""How far a real camera may stand from where the model has it. Both halves train for that."""

from __future__ import annotations

import dataclasses

import numpy as np

from minitensor.checks import real_number
from minitensor.envs.camera.viewpoint import Viewpoint, rotation_of


@dataclasses.dataclass(frozen=True)
class MountingError:
    shift: float  # the most along each of the camera's axes, in metres
    turn: float  # and about each, in degrees

    def __post_init__(self) -> None:
        real_number("camera_shift", self.shift)
        real_number("camera_turn", self.turn, "[0, 180]")

    def moved(self, viewpoint: Viewpoint, generator: np.random.Generator) -> Viewpoint:
        shift = generator.uniform(-self.shift, self.shift, 3).tolist()
        turn = generator.uniform(-self.turn, self.turn, 3).tolist()
        return viewpoint.moved(shift, rotation_of(turn))
