"""Training the two halves: a vision, and a controller."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import limits
from minitensor.backends.dtypes import UINT8
from minitensor.capture import capture
from minitensor.checks import real_number, whole_number
from minitensor.envs import make
from minitensor.envs.camera.env import STATE, CameraEnv
from minitensor.envs.camera.photographs import pillow, read_photographs
from minitensor.envs.camera.shapes import Points, as_names
from minitensor.optim.adam import AdamW
from minitensor.optim.lr_scheduler import CosineAnnealingLR
from minitensor.policy.trace import record
from minitensor.policy.vision import Vision
from minitensor.random import drawing_from, new_stream, randint
from minitensor.rl.named_policy import policy_named
from minitensor.rl.teacher import check_teacher_fits
from minitensor.rl.training import Run, train
from minitensor.runs.progress import say
from minitensor.tensor import Tensor
from minitensor.vision.augmentation import Augmentation
from minitensor.vision.frames import Frames, render_frames
from minitensor.vision.keypoint_env import KeypointEnv
from minitensor.vision.mounting import MountingError
from minitensor.vision.network import KeypointNetwork

_BATCH_SIZE = 32
_LEARNING_RATE = 8e-3
_WEIGHT_DECAY = 0.05
_PHOTOGRAPH_SIDE = 256  # the least, in pixels, that a photograph is shrunk to
_REPORTS = 10
_TEST_FRAMES = 200
_MISS = 3  # pixels
# Bytes for each pixel of an image: in the frames, which are held twice at one point, and in a training step.
_FRAME_BYTES = 10
_STEP_BYTES = 200 * _BATCH_SIZE


def _checked_keypoints(env: CameraEnv, keypoints: Sequence[str]) -> list[str]:
    if not isinstance(env, CameraEnv):
        raise TypeError(f"env must be a CameraEnv, with any other wrappers inside it; got {env!r}")
    names = list(dict.fromkeys(as_names("keypoints", keypoints)))
    if not names:
        raise ValueError("keypoints must name at least one site, geom or body")
    Points(env.model, names)  # raises if one is unknown
    return names


def _check_memory(frames: int, size: tuple[int, int]) -> None:
    needed = math.prod(size) * (frames * _FRAME_BYTES + _STEP_BYTES)
    free = min(limits.available_memory(), limits.available_address_space())
    if needed > free:
        raise MemoryError(
            f"{frames:,} frames of {size[0]}×{size[1]} need {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB is free: use fewer frames, or a smaller size"
        )


def train_vision(
    env: CameraEnv,
    keypoints: Sequence[str],
    teacher: Any = None,
    *,
    photographs: Any = None,
    frames: int = 5000,
    updates: int = 3000,
    randomize: bool = True,
    camera_shift: float = 0.07,
    camera_turn: float = 3.0,
    seed: int = 0,
    progress: bool = False,
) -> Vision:
    """Train a network to find `keypoints` in the images of `env`. Each names a site, a geom or a body.

    It renders `frames` moments of the `teacher`'s play, or of random play, and learns from `updates` batches
    of them. With `randomize`, their colours, lighting, scenery and noise vary, and the camera moves by up to
    `camera_shift` metres and `camera_turn` degrees. `photographs` is a folder, a file or a list, to paste in.
    With `progress`, it prints the loss, and then each keypoint's error in the env's own look.
    """
    names = _checked_keypoints(env, keypoints)
    frames = whole_number("frames", frames)
    updates = whole_number("updates", updates)
    seed = whole_number("seed", seed, 0)
    mounting = MountingError(camera_shift, camera_turn)
    _check_memory(frames, env.size)
    if teacher is not None:
        teacher = policy_named(teacher)
        check_teacher_fits(teacher, *make.spaces(env.env))
    if photographs is not None and not randomize:
        raise ValueError("photographs are pasted in only while randomising: leave out randomize=False")
    if randomize:
        pillow()  # so that it is not found missing after the rendering
    side = max(_PHOTOGRAPH_SIDE, *env.size)
    pictures = [] if photographs is None else read_photographs(photographs, side)

    began = time.monotonic()

    def report(text: str) -> None:
        if progress:
            say(f"vision: {text}  {time.monotonic() - began:.0f} s")

    report(f"rendering {frames:,} frames")
    rendered = Frames(
        *map(Tensor, render_frames(env, names, teacher, frames, mounting if randomize else None, seed))
    )
    _warn_of_points_out_of_view(names, rendered.keypoints.numpy())
    report("learning")
    with drawing_from(new_stream(seed)):
        network = KeypointNetwork(env.size, len(names))
        augmentation = (
            Augmentation(env.size, pictures, frames, np.random.default_rng(seed)) if randomize else None
        )
        _fit(network, rendered, augmentation, updates, report)
    trace = record(lambda image: [network.locate(image)], ((3, *env.size), UINT8))
    vision = Vision(trace, names, env.describe(), env.env_name)
    if progress:
        _report_errors(vision, render_frames(env, names, teacher, min(frames, _TEST_FRAMES), None, seed + 1))
    return vision


def _report_errors(vision: Vision, frames: Frames) -> None:
    found = vision(frames.images.transpose(0, 2, 3, 1))
    in_pixels = (found - frames.keypoints) / 2 * vision.size[::-1]
    distances = np.linalg.norm(in_pixels, axis=2)  # (frames, keypoints)
    for name, errors in zip(vision.keypoints, distances.T, strict=True):
        say(
            f"vision: {name} has a median error of {np.median(errors):.1f} pixels, "
            f"and is over {_MISS} off in {np.mean(errors > _MISS):.0%} of {len(errors)} new frames"
        )


def _warn_of_points_out_of_view(names: Sequence[str], keypoints: np.ndarray) -> None:
    shares = (np.abs(keypoints) >= 1).any(axis=2).mean(axis=0)
    for name, share in zip(names, shares, strict=True):
        if share > 0.5:
            warnings.warn(
                f"{name} is out of view in {share:.0%} of the frames: check the camera", stacklevel=3
            )


def _fit(
    network: KeypointNetwork,
    frames: Frames,
    augmentation: Augmentation | None,
    updates: int,
    report: Callable[[str], None],
) -> None:
    optimizer = AdamW(network.layers.parameters(), lr=_LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = CosineAnnealingLR(optimizer, updates)

    @capture
    def step() -> Tensor:
        rows = randint(len(frames.images), size=_BATCH_SIZE)
        batch = Frames(*(field[rows] for field in frames))
        images = augmentation(batch) if augmentation else batch.images.astype("float32")
        loss = network.backpropagate(images, batch.keypoints)
        optimizer.step()
        schedule.step()
        return loss

    between_reports = math.ceil(updates / _REPORTS)
    for done in range(0, updates, between_reports):
        count = min(between_reports, updates - done)
        loss = sum(step().item() for _ in range(count)) / count
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the vision's loss is {loss} by update {done + count:,}: learning diverged"
            )
        report(f"update {done + count:,}/{updates:,}  loss {loss:.3f}")


def train_controller(
    env: CameraEnv,
    keypoints: Sequence[str],
    teacher: Any,
    *,
    steps: int = 50_000,
    camera_shift: float = 0.07,
    camera_turn: float = 3.0,
    noise: float = 0.5,
    seed: int = 0,
    out: state.PathLike | None = None,
    **settings: Any,
) -> Run:
    """Train a policy from `keypoints` and the robot's readings to actions, by DAgger. Nothing is rendered.

    `teacher` acts on the observations of the environment inside `env`. It is a policy, a function, or the
    name of either. The keypoints are projected from the simulator, through a camera that moves by up to
    `camera_shift` metres and `camera_turn` degrees, and are wrong by about `noise` pixels. `out` and the
    `settings` are those of `rl.train`.
    """
    names = _checked_keypoints(env, keypoints)
    steps = whole_number("steps", steps)
    simulated = KeypointEnv(env, names, MountingError(camera_shift, camera_turn), real_number("noise", noise))
    if len(names) == 1 and (camera_shift or camera_turn):
        warnings.warn(
            f"with one keypoint, a controller cannot tell whether {names[0]} has moved or the camera has: "
            "add a keypoint on the robot's hand, or pass camera_shift=0 and camera_turn=0",
            stacklevel=2,
        )
    defaults: dict[str, Any] = {
        "actor_lr": 2e-3,
        "weight_decay": 0.5,
        "updates_per_step": 0.5,
        "decay_steps": steps,
    }
    return train(
        simulated, "dagger", steps, seed, out, teacher=teacher, teacher_key=STATE, **defaults | settings
    )
