"""FetchPickAndPlace from a camera.

python benchmarks/camera.py speed                       # what a frame costs
python benchmarks/camera.py table --seed 1 --out DIR    # four ways to a policy, each scored in two looks

In the table, the split policy with transferred vision is that of examples/camera_to_arm.py. Each end-to-end
policy then trains for as long as that did. Every policy is kept in DIR, and one that is there is only scored.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import mujoco
import numpy as np
from timing import machine

import minitensor as mt
from minitensor.envs.camera.canvas import Canvas
from minitensor.vision import Look, join, train_vision
from minitensor.vision.augmentation import Augmentation
from minitensor.vision.frames import Frames, render_frames
from minitensor.vision.mounting import MountingError

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import camera_to_arm
import fetch_looks
from camera_to_arm import KEYPOINTS, success_rate, teacher

ENCODER = {
    "conv_channels": [32, 32, 32],
    "conv_kernels": [4, 4, 4],
    "conv_strides": [4, 2, 2],
    "encoder_hidden": [128],
    "center_windows": True,
    "pixel_gain": 4,
}
# HER needs the block's position to relabel goals. Without `relative_goal`, no network is given it.
WITH_GOALS = {"keep": ["desired_goal", "achieved_goal"]}


def milliseconds(function: Callable[[], object], calls: int = 30) -> float:
    def once() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            function()
        return 1000 * (time.perf_counter() - began) / calls

    return median(once() for _ in range(7))


def as_mujoco_draws(env: Any) -> Callable[[], None]:
    """The same view, with the model's own settings for quality, and with every geom."""
    model = env.model
    scene = mujoco.MjvScene(model, 1000)
    context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    viewport = mujoco.MjrRect(0, 0, *env.size[::-1])
    pixels = np.empty((*env.size, 3), np.uint8)
    everything = mujoco.mjtCatBit.mjCAT_ALL

    def draw() -> None:
        mujoco.mjv_updateScene(
            model, env.data, mujoco.MjvOption(), None, env.cameras[0].abstract, everything, scene
        )
        mujoco.mjr_render(viewport, scene, context)
        mujoco.mjr_readPixels(pixels, None, viewport, context)

    return draw


def speed() -> None:
    def show(name: str, taken: float) -> None:
        print(f"| {name} | {taken:.2f} |", flush=True)

    print("| One 80×80 frame | ms |\n| --- | --- |")
    shadows = dataclasses.replace(Look(), light_direction=(0.3, 0.3, -1), shadows=True)
    for name, look, with_mask in [
        ("CameraEnv", None, False),
        ("with a mask", None, True),
        ("with shadows", shadows, False),
    ]:
        with fetch_looks.training(look) as env:
            env.reset(seed=0)
            show(
                name,
                milliseconds(
                    functools.partial(env.photograph, env.cameras[0], env.viewpoints()[0], with_mask)
                ),
            )

    with fetch_looks.training() as env:
        frames = Frames(
            *map(mt.Tensor, render_frames(env, KEYPOINTS, teacher, 32, MountingError(0.07, 3), 0))
        )
        augmentation = Augmentation(env.size, [], 300, np.random.default_rng(0))
        show("made from an earlier frame", milliseconds(mt.capture(lambda: augmentation(frames))) / 32)
        env.reset(seed=0)
        canvas = Canvas(env.model, env.size)  # only for its OpenGL context
        show("with MuJoCo's own settings", milliseconds(as_mujoco_draws(env)))
        canvas.close()


def end_to_end(out: Path, seed: int, seconds: float, env_options: dict[str, Any], **settings: Any) -> int:
    """Train for that long, while the learning rates fall to nothing. Returns the steps that it took."""
    env = functools.partial(fetch_looks.training, **env_options)
    settings |= ENCODER | {"eval_episodes": 0, "buffer_size": 200_000, "decay_steps": 0}
    with mt.rl.Trainer(env, steps=10**7, seed=seed, out=out, checkpoint_every=0, **settings) as trainer:
        own = dataclasses.asdict(trainer.agent.settings)
        rates = {name: own[name] for name in ("actor_lr", "critic_lr", "encoder_lr") if name in own}
        began = time.monotonic()
        while (left := 1 - (time.monotonic() - began) / seconds) > 0:
            trainer.retune(**{name: rate * min(2 * left, 1) for name, rate in rates.items()})
            trainer.run_until(trainer.step + 1000)
        return trainer.step


def table(out: Path, seed: int, rows: list[str]) -> None:
    def transferred(folder: Path) -> None:
        camera_to_arm.train(folder, seed)

    def plain(folder: Path) -> None:
        """The same controller, and a vision of the same size that has seen only the training look."""
        sizes = {"frames": camera_to_arm.FRAMES, "updates": camera_to_arm.UPDATES}
        with fetch_looks.training() as env:
            vision = train_vision(env, KEYPOINTS, teacher, randomize=False, seed=seed, **sizes)
        join(vision, mt.load_policy(out / "transferred").controller, folder)

    def imitation(folder: Path) -> int:
        settings = {"teacher": teacher, "teacher_key": "state", "batch_size": 64, "updates_per_step": 0.25}
        settings |= {"actor_lr": 2e-3, "encoder_lr": 1e-3, "weight_decay": 0.5}
        return end_to_end(folder, seed, seconds["transferred"], {"state": True}, **settings)

    def rl(folder: Path) -> int:
        """DDPG+HER with Fetch's preset, less what needs the block's position as an input."""
        settings = {"algo": "ddpg", "relative_goal": False, "symmetries": False, "critic_embedding": 0}
        settings |= {"batch_size": 64, "updates_per_step": 0.25}
        return end_to_end(folder, seed, seconds["transferred"], WITH_GOALS, **settings)

    times = out / "seconds.json"
    seconds = json.loads(times.read_text()) if times.exists() else {}
    for train in (transferred, plain, imitation, rl):
        name = train.__name__
        steps = None
        if name not in seconds and name in (*rows, "transferred"):
            began = time.monotonic()
            steps = train(out / name)
            seconds[name] = time.monotonic() - began
            times.write_text(json.dumps(seconds))
        if name in rows:
            policy = mt.load_policy(out / name, compile=True)
            options = WITH_GOALS if train is rl else {}
            seen, unseen = (
                success_rate(policy, look(**options), 100)
                for look in (fetch_looks.training, fetch_looks.unseen)
            )
            effort = f"{seconds[name]:.0f} s" + (f", {steps:,} steps" if steps else "")
            print(
                f"{name}, seed {seed}: training look {seen:.0%}, unseen look {unseen:.0%} ({effort})",
                flush=True,
            )


def main() -> None:
    rows = ["transferred", "plain", "imitation", "rl"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "table"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--out", type=Path, help="default: runs/camera-table-SEED")
    args = parser.parse_args()
    print(machine(), flush=True)
    if args.what == "speed":
        speed()
    else:
        table(args.out or Path(f"runs/camera-table-{args.seed}"), args.seed, args.rows)


if __name__ == "__main__":
    main()
