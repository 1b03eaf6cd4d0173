"""CameraEnv: a MuJoCo environment as its robot would sense it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from minitensor.backends.dtypes import Array
from minitensor.checks import unknown, whole_number
from minitensor.envs import make
from minitensor.envs.camera import shapes
from minitensor.envs.camera.look import Look
from minitensor.envs.camera.renderer import Renderer
from minitensor.envs.camera.textures import Textures
from minitensor.envs.camera.viewpoint import Camera, CameraSpec, Viewpoint, checked_pose, rotation_of

IMAGE, MASK, JOINTS, STATE = "image", "mask", "joints", "state"  # keys of the observation
SHORTEST_SIDE, LONGEST_SIDE = 8, 2048
MOST_CAMERAS = 16
_MOST_MASKS = 255
_DESCRIBED = ("camera", "size", "joints", "keep", "hide")
_WHITE = (1.0, 1.0, 1.0)


def _checked_size(size: Any) -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) and not isinstance(size, str) else [size, size]
    if len(sides) != 2:
        raise ValueError(f"size must be one number or (height, width), got {size!r}")
    height, width = (whole_number("size", side, SHORTEST_SIDE) for side in sides)
    if max(height, width) > LONGEST_SIDE:
        raise ValueError(f"size must be at most {LONGEST_SIDE:,} pixels a side, got {size!r}")
    return height, width


def _checked_cameras(camera: Any) -> list[CameraSpec]:
    specs = list(camera) if isinstance(camera, list | tuple) else [{} if camera is None else camera]
    if not all(isinstance(spec, str | Mapping) for spec in specs):
        raise TypeError(f"camera must be a name, a pose as a dict, or a list of those; got {camera!r}")
    if not 1 <= len(specs) <= MOST_CAMERAS:
        raise ValueError(f"camera must list from 1 to {MOST_CAMERAS} cameras, got {len(specs)}")
    return [spec if isinstance(spec, str) else checked_pose(spec) for spec in specs]


def _name_of(source: make.EnvSource) -> str:
    """A name that makes the same environment again, or "". A made one must be just as its id gives it."""
    if not make.is_made(source):
        return make.name_of(source)
    spec = source.spec
    registered = gymnasium.registry.get(spec.id) if spec else None
    if spec is None or registered is None or spec.additional_wrappers:
        return ""
    usual: Any = registered.kwargs
    changed = {key for key, value in spec.kwargs.items() if value is not usual.get(key)}
    is_same = all(np.array_equal(spec.kwargs[key], usual.get(key)) for key in changed - {"render_mode"})
    return spec.id if is_same and spec.max_episode_steps == registered.max_episode_steps else ""


class CameraEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A MuJoCo environment whose observation is a dict: an "image", the robot's "joints", and any goal.

    `env` is an environment, an id, "module:function" or a function. `camera` is the name of one in the model,
    a pose with the keys lookat, distance, azimuth and elevation, or a list of those. `size` is one number or
    (height, width). With `masks`, the key "mask" has 1 where the first of those objects is, and so on.

    `joints` names those to read, in place of the robot's own. `keep` names the keys of the environment's own
    observation to pass on, in place of "desired_goal". What `hide` names is not drawn. With `state`, the key
    "state" holds the environment's whole observation, for a teacher or a critic.
    """

    def __init__(
        self,
        env: make.EnvSource,
        camera: CameraSpec | Sequence[CameraSpec] | None = None,
        size: int | Sequence[int] = 64,
        *,
        masks: Sequence[str] = (),
        joints: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        hide: Sequence[str] = (),
        look: Look | None = None,
        state: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise unknown("render_mode", render_mode, ["rgb_array"])
        self.size = _checked_size(size)
        self._camera_specs = _checked_cameras(camera)
        self._masks = shapes.as_names("masks", masks)
        if len(self._masks) > _MOST_MASKS:
            raise ValueError(f"a mask holds at most {_MOST_MASKS} objects, got {len(self._masks)}")
        self._joints = None if joints is None else shapes.as_names("joints", joints)
        self._hide = shapes.as_names("hide", hide)
        if not isinstance(look, Look | None):
            raise TypeError(f"look must be a Look, got {look!r}")
        self.look = look or Look()
        self._rotation = rotation_of(self.look.camera_turn)
        self._has_state = state
        self._generator = np.random.default_rng()  # its own, so that a look changes no episode
        self._images: list[Array] = []
        self.env_name = _name_of(env)

        with contextlib.ExitStack() as stack:
            super().__init__(stack.enter_context(make.opened_single(env, {})))
            self._keep = self._checked_keys(keep)
            self._read_model()
            stack.pop_all()
        self.observation_space = self._space()
        self.metadata = {**self.env.metadata, "render_modes": ["rgb_array"]}

    def _checked_keys(self, keep: Sequence[str] | None) -> list[str]:
        space = self.env.observation_space
        offered = list(space) if isinstance(space, spaces.Dict) else []
        if keep is None:
            return [key for key in offered if key == "desired_goal"]
        keys = shapes.as_names("keep", keep)
        for key in keys:
            if not offered:
                raise ValueError(f"keep names {key!r}, but the environment's observation is not a Dict")
            if key not in offered:
                raise unknown("key in keep:", key, map(str, offered))
            if key in (IMAGE, MASK, JOINTS, STATE, "keypoints", "offsets"):
                raise ValueError(f"keep names {key!r}, which cameras and controllers use: rename that key")
        return keys

    def _read_model(self) -> None:
        model = getattr(self.unwrapped, "model", None)
        if not isinstance(model, mujoco.MjModel) or not isinstance(self.data, mujoco.MjData):
            raise TypeError(
                "CameraEnv needs a MuJoCo environment, with an MjModel as its `model` and an MjData as its "
                f"`data`, and {make.id_of(self.env)} is not one"
            )
        self.model: Any = model
        self.cameras = [Camera(model, spec, self.size) for spec in self._camera_specs]
        self._mask_numbers = shapes.numbering(model, self._masks)
        joints = (
            shapes.robot_joints(model) if self._joints is None else shapes.joints_named(model, self._joints)
        )
        self._positions, self._speeds = shapes.joint_columns(model, joints)
        self._textures = Textures(model, self.look, self.size)
        self._textures.choose(self._generator)
        self._colors: dict[int, Sequence[float]] = {}  # by shape
        for name, color in self.look.colors.items():
            self._colors |= dict.fromkeys(shapes.shapes_named(model, name), color)
        hidden = [shape for name in self._hide for shape in shapes.shapes_named(model, name)]
        self.renderer = Renderer(model, self.size, hidden)

    def _space(self) -> spaces.Dict:
        views = (len(self.cameras),) if len(self.cameras) > 1 else ()
        parts: dict[str, Any] = {IMAGE: spaces.Box(0, 255, (*views, *self.size, 3), np.uint8)}
        if self._masks:
            parts[MASK] = spaces.Box(0, len(self._masks), (*views, *self.size), np.uint8)
        if readings := len(self._positions) + len(self._speeds):
            parts[JOINTS] = spaces.Box(-np.inf, np.inf, (readings,), np.float32)
        for key in self._keep:
            parts[key] = self.env.observation_space[key]  # type: ignore[index]
        if self._has_state:
            parts[STATE] = self.env.observation_space
        return spaces.Dict(parts)

    @property
    def data(self) -> Any:
        return getattr(self.unwrapped, "data", None)

    def describe(self) -> dict[str, Any]:
        """The arguments that decide what a policy is given, as plain data."""
        return {
            "camera": self._camera_specs,
            "size": list(self.size),
            "joints": self._joints,
            "keep": self._keep,
            "hide": self._hide,
        }

    def viewpoints(self) -> list[Viewpoint]:
        """Each camera's, in this look."""
        shift = self.look.camera_shift
        return [camera.viewpoint(self.data).moved(shift, self._rotation) for camera in self.cameras]

    def follow_model(self) -> bool:
        """Call it after a reset, at which an environment may compile a new model. Returns whether it did."""
        if self.model is getattr(self.unwrapped, "model", None):
            return False
        self.renderer.close()
        self._read_model()
        return True

    def choose_look(self, seed: int | None) -> None:
        """Draw the look's photographs anew. A seed decides them, and the sensor's noise."""
        if seed is not None:
            self._generator = np.random.default_rng(seed).spawn(1)[0]
        self._textures.choose(self._generator)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        state, info = self.env.reset(seed=seed, options=options)
        self.follow_model()
        self.choose_look(seed)
        return self._observe(state), info

    def step(self, action: Any) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(state), reward, terminated, truncated, info

    def readings(self, state: Any) -> dict[str, Any]:
        """What the robot knows without a camera. `state` is the environment's own observation."""
        readings = {key: state[key] for key in self._keep}
        if len(self._positions):
            joints = [self.data.qpos[self._positions], self.data.qvel[self._speeds]]
            readings[JOINTS] = np.concatenate(joints, dtype=np.float32)
        return readings

    def _observe(self, state: Any) -> dict[str, Any]:
        views = zip(self.cameras, self.viewpoints(), strict=True)
        pictures = [self.photograph(camera, viewpoint, bool(self._masks)) for camera, viewpoint in views]
        self._images = [image for image, _ in pictures]
        observation = {IMAGE: joined(self._images)} | self.readings(state)
        if self._masks:
            observation[MASK] = joined([self._mask_numbers[seen] for _, seen in pictures])
        if self._has_state:
            observation[STATE] = state
        return observation

    def photograph(
        self,
        camera: Camera,
        viewpoint: Viewpoint,
        with_shapes: bool,
        lighting: Look | None = None,
        colors: Mapping[int, Sequence[float]] | None = None,
    ) -> tuple[Array, Any]:
        """An image in this look, and the shape at each pixel if that is asked for.

        The lights of `lighting`, and the `colors` of shapes, replace the look's own.
        """
        renderer = self.renderer
        colors = {**self._colors, **(colors or {}), **dict.fromkeys(self._textures.geoms, _WHITE)}
        renderer.compose(self.data, camera, viewpoint, lighting or self.look, colors)
        image = renderer.image()
        seen = renderer.shapes() if with_shapes or self._textures else None
        if seen is not None and self._textures:
            self._textures.apply(image, seen, viewpoint.unproject(renderer.depth()), self.data)
        if self.look.noise:
            noisy = image + self._generator.normal(0, self.look.noise, image.shape)
            image = noisy.round().clip(0, 255).astype(np.uint8)
        return image, seen

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def render(self) -> Any:
        """The latest images, side by side."""
        if not self._images:
            raise RuntimeError("there is no image yet: call reset() first")
        return np.hstack(self._images)

    def close(self) -> None:
        self.renderer.close()
        super().close()


def with_cameras(env: make.AnyEnv, description: Mapping[str, Any]) -> make.AnyEnv:
    """`env` in the CameraEnv that `describe` gave, unless it has images. Other arguments are ignored."""
    space, _ = make.spaces(env)
    if isinstance(space, spaces.Dict) and IMAGE in space.spaces:
        return env
    arguments: dict[str, Any] = {name: description[name] for name in _DESCRIBED if name in description}
    return CameraEnv(env, **arguments)


def joined(views: Sequence[Array]) -> Array:
    """One camera's array as it is. Those of several get a first axis."""
    return np.stack(views) if len(views) > 1 else views[0]
