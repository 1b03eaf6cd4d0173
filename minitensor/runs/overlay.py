"""Drawing what a vision finds over the images that it was given."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra
from minitensor.policy.vision import Vision

_LEAST_HEIGHT = 400  # pixels. A camera's image is too small to draw on
_RADIUS = 7
_LINE_HEIGHT = 14
COLORS = [(255, 40, 40), (255, 220, 0), (0, 230, 255), (255, 0, 255), (0, 255, 60), (255, 140, 0)]


def with_keypoints(frames: Iterable[Array], vision: Vision) -> Iterator[Array]:
    """Each frame has the cameras' images side by side. It is enlarged, and gets a ring at each keypoint."""
    pillow = needs_extra("PIL.Image", "viz", "a video")
    drawing = needs_extra("PIL.ImageDraw", "viz", "a video")
    zoom = math.ceil(_LEAST_HEIGHT / vision.size[0])
    height, width = (zoom * side for side in vision.size)
    for frame in frames:
        found = vision(np.stack(np.hsplit(frame, vision.views)))  # (views, keypoints, 2)
        pixels = (found + 1) / 2 * (width, height)
        pixels[..., 0] += width * np.arange(vision.views)[:, None]

        image = pillow.fromarray(frame.repeat(zoom, axis=0).repeat(zoom, axis=1))
        draw = drawing.Draw(image)
        for at, (name, color) in enumerate(zip(vision.keypoints, itertools.cycle(COLORS))):
            for centre in pixels[:, at]:
                draw.ellipse([*(centre - _RADIUS), *(centre + _RADIUS)], outline=color, width=3)
            corner = (4, 2 + _LINE_HEIGHT * at)
            draw.rectangle(draw.textbbox(corner, name), fill="black")
            draw.text(corner, name, fill=color)
        yield np.asarray(image)
