"""Covering a scene's surfaces with photographs, in perspective.

MuJoCo fixes a model's textures when it compiles it. So a surface is drawn white, and each of its pixels is
then multiplied by the colour that the photograph has at that point of the surface.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.camera.look import Look
from minitensor.envs.camera.photographs import pillow, read_photographs
from minitensor.envs.camera.shapes import NO_SHAPE, shapes_named

_DETAIL = 2  # a photograph's pixels for each of the image's. More would only flicker


class Textures:
    """A look's photographs, and those that this episode uses. It is false if there are none."""

    def __init__(self, model: Any, look: Look, size: tuple[int, int]) -> None:
        self._model = model
        side = _DETAIL * max(size)
        self._choices: dict[int, list[Array]] = {}  # by shape
        for name, source in look.textures.items():
            geoms = [shape for shape in shapes_named(model, name) if shape < model.ngeom]
            if not geoms:
                raise ValueError(f"{name} has no geom for a texture to cover")
            self._choices |= dict.fromkeys(geoms, read_photographs(source, side))
        self.geoms = list(self._choices)
        if look.background is not None:
            photographs = map(pillow().fromarray, read_photographs(look.background, side))
            fitted = (pillow("ImageOps").fit(photograph, size[::-1]) for photograph in photographs)
            self._choices[NO_SHAPE] = [np.asarray(photograph) for photograph in fitted]
        self._chosen: dict[int, Array] = {}

    def __bool__(self) -> bool:
        return bool(self._choices)

    def choose(self, generator: np.random.Generator) -> None:
        for shape, photographs in self._choices.items():
            self._chosen[shape] = photographs[generator.integers(len(photographs))]

    def apply(self, image: Array, shapes: Array, points: Array, data: Any) -> None:
        """Change `image` in place. `points` (height, width, 3) has each pixel's place in the world."""
        for shape, photograph in self._chosen.items():
            pixels = shapes == shape
            if shape == NO_SHAPE:
                image[pixels] = photograph[pixels]
            else:
                image[pixels] = image[pixels] / 255 * self._colors(shape, photograph, points[pixels], data)

    def _colors(self, geom: int, photograph: Array, points: Array, data: Any) -> Array:
        """The photograph is projected onto each face of the geom's bounding box, and repeats if need be."""
        model = self._model
        local = (points - data.geom_xpos[geom]) @ data.geom_xmat[geom].reshape(3, 3)
        if model.geom_rbound[geom]:
            centre, half_sides = model.geom_aabb[geom].reshape(2, 3)
            local -= centre
            facing = np.abs(local / half_sides).argmax(axis=1)
            extent = 2 * half_sides.max()
        else:  # a plane, which may be endless
            facing = np.full(len(local), 2)
            extent = 2 * model.geom_size[geom, :2].max() or model.stat.extent
        along_face = np.take_along_axis(local, (facing[:, None] + (1, 2)) % 3, axis=1)
        sides = np.array(photograph.shape[:2])
        rows, columns = (np.floor(along_face / extent * sides.max() + sides / 2).astype(int) % sides).T
        colors: Array = photograph[rows, columns]
        return colors
