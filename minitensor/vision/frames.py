"""Rendering the frames that a vision network learns from, with the labels that the simulator knows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs import make
from minitensor.envs.camera import shapes
from minitensor.envs.camera.env import CameraEnv
from minitensor.envs.camera.look import Look
from minitensor.envs.episodes import begin_episode, training_seed
from minitensor.envs.playing import random_action
from minitensor.spaces.actions import actions_of
from minitensor.vision.mounting import MountingError

# Each pixel belongs to a layer, which is repainted as a whole. The first three are the scenery.
SKY, SURFACES, OTHER_SURFACES, MOVING, TRACKED = range(5)
_LONGEST_EPISODE = 200  # steps. More episodes give more placements of the objects
_FRAMES_PER_EPISODE = 12  # about, in a whole one
_SMALLEST_SURFACE = 0.01  # as a share of the image


class Frames(NamedTuple):
    """A row for each frame. They are arrays, or tensors."""

    images: Any  # uint8 (frames, 3, height, width)
    layers: Any  # uint8 (frames, 1, height, width)
    shading: Any  # uint8 (frames, 1, height, width): 255 where a layer is brightest
    keypoints: Any  # float32 (frames, keypoints, 2)


def _layers_of_shapes(model: Any, keypoints: Sequence[str]) -> Array:
    """A table from a shape to its layer. Surfaces take turns, so that a table differs from its floor."""
    bodies = shapes.bodies_of_shapes(model)
    is_fixed = (model.body_weldid[bodies] == 0) & (model.body_mocapid[model.body_rootid[bodies]] < 0)
    layers = np.full(len(bodies) + 1, MOVING, np.uint8)
    layers[np.flatnonzero(is_fixed)] = np.resize([SURFACES, OTHER_SURFACES], is_fixed.sum())
    layers[shapes.numbering(model, keypoints) > 0] = TRACKED
    for name, site in shapes.ids_by_name(model, "site").items():
        if name in keypoints:  # a site is often invisible, and is then found by the body that carries it
            layers[np.flatnonzero((bodies == model.site_bodyid[site]) & ~is_fixed)] = TRACKED
    layers[shapes.NO_SHAPE] = SKY
    return layers


def _layers_of_pixels(layers_of_shapes: Array, seen: Array) -> Array:
    """A small fixture, such as a robot's base, is kept like the robot.

    If it were pasted over, the network would never learn that it is not one of the objects.
    """
    layers: Array = layers_of_shapes[seen]
    areas = np.bincount(seen.ravel() - shapes.NO_SHAPE)[seen - shapes.NO_SHAPE]
    is_surface = (layers == SURFACES) | (layers == OTHER_SURFACES)
    layers[is_surface & (areas < _SMALLEST_SURFACE * seen.size)] = MOVING
    return layers


def _chance_of_straying(generator: np.random.Generator) -> float:
    """The share of an episode's actions that are random, and not the teacher's."""
    never = 0.0  # shows the task done, when the hand often hides its object
    sometimes = generator.uniform(0, 0.6)  # as a controller will
    always = 1.0  # or the network would learn to look for an object wherever the hand is
    return float(generator.choice([never, sometimes, always], p=[0.25, 0.4, 0.35]))


def _moments(
    env: make.Env, teacher: Callable[[Any], Any] | None, seed: int, generator: np.random.Generator
) -> Iterator[None]:
    """Plays for ever, and pauses at the moments that are to be drawn.

    Episodes are cut at random, since a teacher that has finished stands still.
    """
    actions = actions_of(make.action_space(env))
    longest = min(make.time_limit(env) or _LONGEST_EPISODE, _LONGEST_EPISODE)
    chance_of_frame = min(_FRAMES_PER_EPISODE / longest, 1)
    for episode in itertools.count():
        state, _ = begin_episode(env, training_seed(seed, episode))
        if hasattr(teacher, "reset"):
            teacher.reset()  # type: ignore[union-attr]
        yield
        chance_of_straying = _chance_of_straying(generator)
        for _ in range(1 + int(longest * generator.random() ** 1.5)):
            action = teacher(state) if teacher else None
            if teacher is None or generator.random() < chance_of_straying:
                action = random_action(actions, None, generator)
            state, _, terminated, truncated, _ = env.step(action)
            if generator.random() < chance_of_frame:
                yield
            if terminated or truncated:
                break


def _random_lighting(look: Look, generator: np.random.Generator) -> Look:
    """Mostly a tinted light from anywhere above. Shadows are slow to draw, so only some frames have them."""
    if generator.random() < 0.2:
        return look
    return dataclasses.replace(
        look,
        light_direction=(*generator.normal(0, 0.7, 2), -generator.uniform(0.3, 1)),
        light_color=tuple(generator.uniform(0.4, 1) * generator.uniform(0.7, 1.1, 3)),
        ambient=generator.uniform(0.15, 0.6),
        shadows=generator.random() < 0.4,
    )


def _random_colors(layers: Array, generator: np.random.Generator) -> dict[int, Sequence[float]]:
    """By shape. Tracked objects mostly keep their own, since colour may be all that tells two apart."""
    chances = np.zeros(TRACKED + 1)
    chances[[SURFACES, OTHER_SURFACES]] = generator.choice([0, 0.8])
    chances[MOVING] = generator.choice([0, 0.2, 0.8], p=[0.5, 0.3, 0.2])
    chances[TRACKED] = 0.1
    painted = np.flatnonzero(generator.random(len(layers)) < chances[layers])
    return dict(zip(painted.tolist(), generator.uniform(0.05, 0.9, (len(painted), 3)), strict=True))


def _shading(image: Array, layers: Array) -> Array:
    """The light and shadow on each surface, without its colour."""
    brightness = image @ np.ones(3, np.float32) + 1
    shading = np.full(layers.shape, 255, np.uint8)
    for layer in (SURFACES, OTHER_SURFACES):
        pixels = layers == layer
        shading[pixels] = 255 * brightness[pixels] / brightness[pixels].max(initial=1)
    return shading


def render_frames(
    env: CameraEnv,
    keypoints: Sequence[str],
    teacher: Callable[[Any], Any] | None,
    count: int,
    mounting: MountingError | None,
    seed: int,
) -> Frames:
    """They are in the env's look. With `mounting`, each has its own camera pose, lighting and colours."""
    generator = np.random.default_rng(seed)
    frames = Frames(
        images=np.zeros((count, 3, *env.size), np.uint8),
        layers=np.zeros((count, 1, *env.size), np.uint8),
        shading=np.zeros((count, 1, *env.size), np.uint8),
        keypoints=np.zeros((count, len(keypoints), 2), np.float32),
    )
    model = None
    for at, _ in zip(range(count), _moments(env.env, teacher, seed, generator), strict=False):
        env.follow_model()
        env.choose_look(training_seed(seed, at))
        if model is not env.model:
            model = env.model
            points = shapes.Points(model, keypoints)
            layers_of_shapes = _layers_of_shapes(model, keypoints)
        view = at % len(env.cameras)
        camera = env.cameras[view]
        viewpoint = env.viewpoints()[view]
        if mounting is None:
            image, _ = env.photograph(camera, viewpoint, with_shapes=False)
        else:
            viewpoint = mounting.moved(viewpoint, generator)
            colors = _random_colors(layers_of_shapes, generator)
            lighting = _random_lighting(env.look, generator)
            image, seen = env.photograph(camera, viewpoint, True, lighting, colors)
            layers = _layers_of_pixels(layers_of_shapes, seen)
            frames.layers[at] = layers
            frames.shading[at] = _shading(image, layers)
        frames.images[at] = image.transpose(2, 0, 1)
        frames.keypoints[at] = viewpoint.project(points(env.data))
    return frames
