"""Drawing small images of a MuJoCo scene with no display, and no more of it than is needed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.camera.canvas import Canvas
from minitensor.envs.camera.look import Look
from minitensor.envs.camera.shapes import NO_SHAPE
from minitensor.envs.camera.viewpoint import Camera, Viewpoint

_SPARE_GEOMS = 1000  # in a scene, for tendons and the like
_FLAGS = mujoco.mjtRndFlag


class Renderer:
    """Call `compose`, and then read the `image`, its `depth` and its `shapes`. The model is never changed."""

    def __init__(self, model: Any, size: tuple[int, int], hidden: Collection[int]) -> None:
        self._model = model
        self._size = size
        self._hidden = set(hidden)
        self._options = mujoco.MjvOption()
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + model.nsite + _SPARE_GEOMS)
        self._scene.flags[_FLAGS.mjRND_REFLECTION] = False
        self._geoms = self._scene.geoms
        self._first_shapes = {int(mujoco.mjtObj.mjOBJ_GEOM): 0, int(mujoco.mjtObj.mjOBJ_SITE): model.ngeom}
        # Each shape lies within a sphere of this radius. A plane has none.
        site_radii = np.linalg.norm(model.site_size, axis=1) + model.site_size[:, 0]
        self._radii = np.concatenate([np.where(model.geom_rbound > 0, model.geom_rbound, np.inf), site_radii])
        self._shapes: list[int] = []  # of the scene's geoms
        self._canvas: Canvas | None = None  # opened when it is first needed

    def compose(
        self,
        data: Any,
        camera: Camera,
        viewpoint: Viewpoint,
        look: Look,
        colors: Mapping[int, Sequence[float]],
    ) -> None:
        """Set the scene, with the look's lights. `colors` are by shape."""
        if self._canvas is None or not self._canvas.is_usable():
            self._canvas = Canvas(self._model, self._size)
        self._viewpoint = viewpoint
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, camera.abstract, everything, self._scene
        )
        for eye in self._scene.camera:
            eye.pos = viewpoint.position
            _, eye.up, eye.forward = viewpoint.axes
        self._set_lights(look)

        # A shape that is out of view is skipped, unless its shadow may be in view.
        is_needed = (
            viewpoint.sees(np.concatenate([data.geom_xpos, data.site_xpos]), self._radii) | look.shadows
        )
        self._shapes = []
        for geom in self._geoms[: self._scene.ngeom]:
            first = self._first_shapes.get(geom.objtype)
            shape = NO_SHAPE if first is None else first + geom.objid
            self._shapes.append(shape)
            if shape in self._hidden or (shape != NO_SHAPE and not is_needed[shape]):
                geom.type = mujoco.mjtGeom.mjGEOM_NONE
            elif shape in colors:
                _paint(geom, colors[shape])

    def _set_lights(self, look: Look) -> None:
        scene = self._scene
        scene.flags[_FLAGS.mjRND_SHADOW] = look.shadows
        if look.light_direction is None:
            return
        # The ambient light is a second one, since a shadow takes away all that its light gives.
        scene.nlight = 2
        direct, ambient = scene.lights[:2]
        for light in (direct, ambient):
            if hasattr(light, "type"):
                light.type = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
            else:  # in older versions of MuJoCo
                light.directional = True
            light.headlight = False
            light.castshadow = light is direct
            light.dir = np.divide(look.light_direction, np.linalg.norm(look.light_direction))
            light.pos = self._model.stat.center - self._model.stat.extent * light.dir  # shadows start here
            light.ambient = light.diffuse = light.specular = (0, 0, 0)
        direct.diffuse = look.light_color
        direct.specular = np.multiply(look.light_color, 0.3)
        ambient.ambient = [look.ambient] * 3

    def _render(self, as_segments: bool) -> Array:
        assert self._canvas is not None
        self._scene.flags[_FLAGS.mjRND_SEGMENT] = as_segments
        self._scene.flags[_FLAGS.mjRND_IDCOLOR] = as_segments
        return self._canvas.draw(self._scene)

    def image(self) -> Array:
        """uint8 (height, width, 3)"""
        return self._render(as_segments=False)

    def shapes(self) -> Array:
        """The shape at each pixel (height, width), or NO_SHAPE."""
        # MuJoCo gives the scene's geom number i the colour i + 1, with red as its lowest byte.
        numbers = self._render(as_segments=True) @ np.array([1, 2**8, 2**16])
        shapes: Array = np.array([NO_SHAPE, *self._shapes]).take(numbers, mode="clip")
        return shapes

    def depth(self) -> Array:
        """Of what was last drawn: each pixel's distance along the camera's forward axis."""
        assert self._canvas is not None
        near, far = self._viewpoint.near, self._viewpoint.far
        return near / (1 - self._canvas.depth_buffer() * (1 - near / far))

    def close(self) -> None:
        if self._canvas is not None:
            self._canvas.close()


def _paint(geom: Any, color: Sequence[float]) -> None:
    """A plain colour, in place of any texture."""
    geom.rgba[:3] = color
    for field in ("matid", "texid"):  # which of them a geom has depends on MuJoCo's version
        if hasattr(geom, field):
            setattr(geom, field, -1)
