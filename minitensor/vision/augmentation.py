"""Making a new image of a rendered frame each time that it is used, which costs far less than rendering.

It is Tensor code, so it is recorded with the training step.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import exp, where
from minitensor.random import rand, randint, randn
from minitensor.tensor import Tensor
from minitensor.vision import backdrops
from minitensor.vision.frames import MOVING, OTHER_SURFACES, SKY, SURFACES, TRACKED, Frames

_MOST_SHEETS = 3000  # of backdrops, and of distractors
_MOST_NOISE = 14  # its standard deviation, where pixels run to 255


def _sometimes(count: int, chance: float) -> Tensor:
    return rand(count, 1, 1, 1) < chance


def _gains(count: int, brightness: float, tint: float) -> Tensor:
    """Log-normal factors (count, 3, 1, 1). The two arguments are standard deviations."""
    return exp(brightness * randn(count, 1, 1, 1) + tint * randn(count, 3, 1, 1))


def _sample(sheets: Tensor, count: int) -> Tensor:
    return sheets[randint(len(sheets), size=count)].astype("float32")


class Augmentation:
    """Pastes new scenery behind the robot and its objects, adds distractors, and imitates a poor sensor."""

    def __init__(
        self, size: tuple[int, int], photographs: Sequence[Array], frames: int, generator: np.random.Generator
    ) -> None:
        sheets = min(frames, _MOST_SHEETS)
        self._backdrops = Tensor(backdrops.backdrops(sheets, size, photographs, generator))
        self._distractors = Tensor(backdrops.distractors(sheets, size, generator))

    def __call__(self, frames: Frames) -> Tensor:
        """float32 (batch, 3, height, width), from 0 to 255."""
        images = frames.images.astype("float32")
        layers = frames.layers.astype("float32")
        count = len(images)
        scenery = self._scenery(images, layers, frames.shading.astype("float32") / 255)
        robot = images * _gains(count, 0.2, 0.08)
        objects = images * _gains(count, 0.25, 0.08)
        images = where(layers == TRACKED, objects, where(layers == MOVING, robot, scenery))
        return self._through_sensor(images)

    def _backdrop(self, count: int) -> Tensor:
        """With its own contrast, brightness and tint."""
        contrast = 0.3 + 0.9 * rand(count, 1, 1, 1)
        return (128 + contrast * (_sample(self._backdrops, count) - 128)) * _gains(count, 0.35, 0.12)

    def _scenery(self, images: Tensor, layers: Tensor, shading: Tensor) -> Tensor:
        count = len(images)
        sky = self._backdrop(count)
        scenery = where((layers == SKY) & _sometimes(count, 0.9), sky, images)
        for layer in (SURFACES, OTHER_SURFACES):  # a new texture keeps the old shadows
            is_covered = (layers == layer) & _sometimes(count, 0.9)
            scenery = where(is_covered, self._backdrop(count) * shading, scenery)
        scenery = where(_sometimes(count, 0.1), sky, scenery)  # only the robot and its objects are left
        scenery = where(_sometimes(count, 0.12), images, scenery)  # or all stays as it was rendered

        sheets = _sample(self._distractors, count)
        opacity = sheets[:, 3:] / 255
        return scenery + opacity * (sheets[:, :3] - scenery)

    def _through_sensor(self, images: Tensor) -> Tensor:
        """Exposure and white balance, then blur, then noise."""
        count = len(images)
        images = images * _gains(count, 0.2, 0.1) + 8 * randn(count, 1, 1, 1)
        neighbours = (
            images[..., :-2, 1:-1] + images[..., 2:, 1:-1] + images[..., 1:-1, :-2] + images[..., 1:-1, 2:]
        )
        inner = images[..., 1:-1, 1:-1]
        inner += (rand(count, 1, 1, 1) - 0.4).clip(0, 1) * (neighbours / 4 - inner)
        noise = _MOST_NOISE * rand(count, 1, 1, 1) * randn(*images.shape)
        return (images + noise).clip(0, 255)
