"""Where a camera stands, and where points in the world fall in its image. None of it needs OpenGL."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import real_number, unknown
from minitensor.envs.camera.look import three_numbers
from minitensor.envs.camera.shapes import ids_by_name

CameraSpec = str | Mapping[str, Any]  # the name of a camera in the model, or a pose
_POSE_KEYS = ("lookat", "distance", "azimuth", "elevation")


class Viewpoint(NamedTuple):
    """In an image, x runs from −1 at the left edge to 1 at the right, and y from −1 at the top to 1."""

    position: Array
    axes: Array  # (3, 3): its rows are right, up and forward
    centre: Array  # (2,): the image's centre, to the right and up, at a distance of 1
    half_size: Array  # (2,): half of its width and height there
    near: float  # nothing closer is drawn
    far: float

    def moved(self, shift: Sequence[float], rotation: Array) -> Viewpoint:
        """Along its own axes, and then about them."""
        return self._replace(position=self.position + shift @ self.axes, axes=rotation @ self.axes)

    def project(self, points: Array) -> Array:
        """Points (n, 3) in the world to (n, 2) in the image. One that is out of view goes to the edge."""
        local = (points - self.position) @ self.axes.T
        on_plane = local[:, :2] / np.maximum(local[:, 2:], self.near)
        image: Array = ((on_plane - self.centre) / self.half_size * (1, -1)).clip(-1, 1)
        return image

    def unproject(self, depth: Array) -> Array:
        """Each pixel's distance along the forward axis (height, width), to its point in the world."""
        x, y = np.meshgrid(*(cell_centres(count) for count in depth.shape[::-1]))
        on_plane = np.stack([x, -y], axis=-1) * self.half_size + self.centre
        local = np.dstack([on_plane * depth[..., None], depth])
        points: Array = self.position + local @ self.axes
        return points

    def sees(self, centres: Array, radii: Array) -> Array:
        """Whether each sphere may reach into the view."""
        local = (centres - self.position) @ self.axes.T
        slopes = np.abs(self.centre) + self.half_size
        outside = (np.abs(local[:, :2]) - slopes * local[:, 2:]) / np.hypot(1, slopes)
        return np.asarray(outside.max(axis=1) <= radii)


def cell_centres(count: int) -> Array:
    """Of `count` equal cells from −1 to 1."""
    return (2 * np.arange(count) + 1) / count - 1


def rotation_of(turn: Sequence[float]) -> Array:
    """For a pan to the right, a tilt upwards and a clockwise roll, in degrees."""
    rotation = np.eye(3)
    right, up, forward = range(3)
    for degrees, axis, towards in zip(turn, (forward, forward, up), (right, up, right), strict=True):
        step = np.eye(3)
        step[axis, axis] = step[towards, towards] = math.cos(math.radians(degrees))
        step[axis, towards] = math.sin(math.radians(degrees))
        step[towards, axis] = -step[axis, towards]
        rotation = step @ rotation
    return rotation


def checked_pose(pose: Mapping[str, Any]) -> dict[str, Any]:
    """As plain numbers, which a policy file can hold."""
    checked: dict[str, Any] = {}
    for key, value in pose.items():
        if key not in _POSE_KEYS:
            raise unknown("key in a camera's pose:", key, _POSE_KEYS)
        if key == "lookat":
            checked[key] = list(three_numbers(key, value))
        else:
            checked[key] = real_number(key, value, "(0, inf)" if key == "distance" else "(-inf, inf)")
    return checked


class Camera:
    """One of the model's cameras, or MuJoCo's free camera at a pose."""

    def __init__(self, model: Any, spec: CameraSpec, size: tuple[int, int]) -> None:
        self._model = model
        self._aspect = size[1] / size[0]
        self._scene = mujoco.MjvScene(model, maxgeom=0)
        self.abstract = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, self.abstract)
        if not isinstance(spec, str):
            for key, value in spec.items():
                setattr(self.abstract, key, value)
            return
        cameras = ids_by_name(model, "camera")
        if spec not in cameras:
            raise ValueError(
                f"{unknown('camera', spec, cameras)} Or give a pose, as in "
                'camera={"lookat": [0, 0, 0], "distance": 1, "azimuth": 90, "elevation": -45}'
            )
        self.abstract.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.abstract.fixedcamid = cameras[spec]

    def viewpoint(self, data: Any) -> Viewpoint:
        mujoco.mjv_updateCamera(self._model, data, self.abstract, self._scene)
        left, right = self._scene.camera  # MuJoCo keeps two eyes, and draws from between them
        if left.orthographic:
            raise ValueError("the camera is orthographic: choose one with perspective, as a real one has")
        position = (left.pos.astype(float) + right.pos) / 2
        axes = np.array([_cross(left.forward, left.up), left.up, left.forward], float)

        near = left.frustum_near
        half_height = (left.frustum_top - left.frustum_bottom) / 2
        half_width = left.frustum_width or self._aspect * half_height
        centre = [(left.frustum_center + right.frustum_center) / 2, left.frustum_bottom + half_height]
        half_size = [half_width, half_height]
        return Viewpoint(
            position, axes, np.array(centre) / near, np.array(half_size) / near, near, left.frustum_far
        )


def _cross(a: Array, b: Array) -> Array:
    """`np.cross` takes ten times as long."""
    result = np.empty(3)
    mujoco.mju_cross(result, a.astype(float), b.astype(float))
    return result
