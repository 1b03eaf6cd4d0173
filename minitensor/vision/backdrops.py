"""What to paste into frames: crops of photographs, made-up patterns, and distractors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.camera.photographs import pillow

_SHARE_OF_PHOTOGRAPHS = 0.6  # among the backdrops, if there are any


def _crop(photograph: Array, size: tuple[int, int], generator: np.random.Generator) -> Array:
    """At a random place, scale and angle. Beyond its edges the photograph is mirrored."""
    height, width = size
    y, x = np.ogrid[-height / 2 : height / 2, -width / 2 : width / 2]
    angle = generator.uniform(0, 2 * np.pi)
    scale = np.exp(generator.uniform(np.log(0.15), np.log(1.5))) * max(photograph.shape[:2]) / max(size)
    y = y * generator.uniform(1, 2)  # a surface that is seen at a slant
    offsets = [np.cos(angle) * y + np.sin(angle) * x, np.cos(angle) * x - np.sin(angle) * y]
    indices = []
    for offset, side in zip(offsets, photograph.shape[:2], strict=True):
        index = (generator.uniform(0, side) + scale * offset).astype(int) % (2 * side)
        indices.append(np.minimum(index, 2 * side - 1 - index))
    crop: Array = photograph[indices[0], indices[1]]
    return crop


def _clouds(size: tuple[int, int], generator: np.random.Generator) -> Array:
    """Smooth noise (height, width) of one random grain, which may be as fine as a pixel."""
    grain = np.exp(generator.uniform(0, np.log(max(size) / 2)) + generator.normal(0, 0.3, 2))
    coarse = generator.standard_normal(np.ceil(size / grain.clip(min=1)).astype(int) + 1, np.float32)
    return np.asarray(pillow().fromarray(coarse).resize(size[::-1], pillow().Resampling.BICUBIC))


def _stripes(size: tuple[int, int], generator: np.random.Generator) -> Array:
    y, x = np.indices(size)
    slope_y, slope_x = generator.normal(0, generator.uniform(0.1, 1), 2)
    wave: Array = np.sin(slope_y * y + slope_x * x + generator.uniform(0, 1) * _clouds(size, generator))
    return wave


def _pattern(size: tuple[int, int], generator: np.random.Generator) -> Array:
    """A colour, with a few layers of clouds or stripes on it. Some layers have sharp edges."""
    image = np.zeros((*size, 3)) + generator.uniform(60, 200) + generator.normal(0, 20, 3)
    contrast = generator.choice([25, 60], p=[0.65, 0.35])  # a bold pattern has patches that look like objects
    for _ in range(generator.integers(4)):
        layer = _clouds(size, generator) if generator.random() < 0.7 else _stripes(size, generator)
        if generator.random() < 0.4:
            layer = 2.0 * (layer > generator.uniform(0, 1)) - 0.5
        image += layer[..., None] * (generator.normal(0, contrast) + generator.normal(0, 6, 3))
    return image.clip(0, 255)


def backdrops(
    count: int, size: tuple[int, int], photographs: Sequence[Array], generator: np.random.Generator
) -> Array:
    """uint8 (count, 3, height, width)"""
    images = np.empty((count, 3, *size), np.uint8)
    for image in images:
        if photographs and generator.random() < _SHARE_OF_PHOTOGRAPHS:
            backdrop = _crop(photographs[int(generator.integers(len(photographs)))], size, generator)
        else:
            backdrop = _pattern(size, generator)
        image[...] = backdrop.transpose(2, 0, 1)
    return images


def _draw_distractor(draw: Any, size: tuple[int, int], generator: np.random.Generator) -> None:
    """An ellipse, a polygon or a bar, in a plain colour or as a shadow."""
    centre = generator.uniform(0, size[::-1])
    radii = max(size) * generator.uniform(0.02, 0.1, 2)
    color = (*generator.integers(0, 256, 3).tolist(), 255)
    if generator.random() < 0.4:
        color = (0, 0, 0, int(generator.integers(60, 180)))
    kind = generator.integers(3)
    if kind == 0:
        draw.ellipse([*(centre - radii), *(centre + radii)], fill=color)
    elif kind == 1:
        corners = centre + 2 * radii * generator.uniform(-1, 1, (generator.integers(3, 6), 2))
        draw.polygon(corners.ravel().tolist(), fill=color)
    else:
        end = centre + max(size) * generator.normal(0, 0.2, 2)
        draw.line([*centre, *end], fill=color, width=max(round(radii[0]), 1))


def distractors(count: int, size: tuple[int, int], generator: np.random.Generator) -> Array:
    """Transparent sheets, each with a few shapes on it: uint8 (count, 4, height, width), as RGBA."""
    sheets = np.empty((count, 4, *size), np.uint8)
    for sheet in sheets:
        image = pillow().new("RGBA", size[::-1])
        for _ in range(generator.integers(7)):
            _draw_distractor(pillow("ImageDraw").Draw(image), size, generator)
        sheet[...] = np.asarray(image).transpose(2, 0, 1)
    return sheets
