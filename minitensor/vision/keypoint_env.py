"""What a controller trains in: the keypoints that a vision would find, worked out with no rendering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from minitensor.backends.dtypes import Array
from minitensor.envs.camera.env import IMAGE, MASK, STATE, CameraEnv, joined
from minitensor.envs.camera.shapes import Points
from minitensor.policy.keypoints import controller_inputs
from minitensor.vision.mounting import MountingError

_CHANCE_OF_MISTAKE = 0.02  # that a keypoint is found in quite the wrong place
_SIZE_OF_MISTAKE = 0.2  # its standard deviation, where the image spans 2


def _space_like(inputs: Any) -> spaces.Space[Any]:
    if isinstance(inputs, dict):
        return spaces.Dict([(key, _space_like(part)) for key, part in inputs.items()])
    return spaces.Box(-2, 2, inputs.shape, np.float32)


class KeypointEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A CameraEnv with keypoints in place of its image, and with the "state" for a teacher.

    The keypoints err as a vision's do: usually by about `noise` pixels, and now and then by far. The cameras
    move at every step. With one pose for a whole episode, a controller would learn each episode by heart.
    """

    def __init__(
        self, camera_env: CameraEnv, names: Sequence[str], mounting: MountingError, noise: float
    ) -> None:
        super().__init__(camera_env.env)
        self._camera_env = camera_env
        self._names = sorted(names)
        self._mounting = mounting
        self._noise = noise * 2 / np.array(camera_env.size[::-1])  # along x and y
        self._points = Points(camera_env.model, self._names)
        self._generator = np.random.default_rng()

        readings = dict(cast(spaces.Dict, camera_env.observation_space).items())
        for key in (IMAGE, MASK):
            readings.pop(key, None)
        inputs = self._inputs(np.zeros((len(camera_env.cameras), len(names), 2)))
        keypoints = {key: _space_like(part) for key, part in inputs.items()}
        self.observation_space = spaces.Dict(readings | keypoints | {STATE: self.env.observation_space})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        state, info = self.env.reset(seed=seed, options=options)
        if self._camera_env.follow_model():
            self._points = Points(self._camera_env.model, self._names)
        if seed is not None:
            self._generator = np.random.default_rng(seed).spawn(1)[0]
        return self._observe(state), info

    def step(self, action: Any) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(state), reward, terminated, truncated, info

    def _observe(self, state: Any) -> dict[str, Any]:
        points = self._points(self._camera_env.data)
        viewpoints = [self._mounting.moved(one, self._generator) for one in self._camera_env.viewpoints()]
        keypoints = np.array([viewpoint.project(points) for viewpoint in viewpoints])
        if self._noise.any():
            keypoints = self._with_errors(keypoints)
        return self._camera_env.readings(state) | self._inputs(keypoints) | {STATE: state}

    def _with_errors(self, keypoints: Array) -> Array:
        is_mistaken = self._generator.random((*keypoints.shape[:2], 1)) < _CHANCE_OF_MISTAKE
        spread = np.where(is_mistaken, _SIZE_OF_MISTAKE, self._noise)
        return np.clip(keypoints + spread * self._generator.standard_normal(keypoints.shape), -1, 1)

    def _inputs(self, keypoints: Array) -> dict[str, Any]:
        """From (cameras, keypoints, 2)."""
        each = keypoints.astype(np.float32).transpose(1, 0, 2)
        return controller_inputs(
            {name: joined(list(views)) for name, views in zip(self._names, each, strict=True)}
        )
