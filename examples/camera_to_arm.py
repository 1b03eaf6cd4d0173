"""FetchPickAndPlace from a camera, with vision split from control, tested in a look that it never saw.

pip install ".[vision]"
python examples/camera_to_arm.py --seed 0 --out runs/camera

The policy gets an 80×80 image, the robot's joint readings, and the goal as three numbers. It is never told
where the block is. No real robot is used: the unseen look of fetch_looks.py stands in for the real world.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import fetch_looks
import numpy as np
from pick_and_place import CLOSE, GAIN, OPEN

import minitensor as mt
from minitensor.vision import CameraEnv, join, train_controller, train_vision

# The gripper is the controller's reference: its joints say where it is, wherever the camera has moved.
KEYPOINTS = ["object0", "robot0:grip"]
FRAMES = 12_000
UPDATES = 11_000
STEPS = 100_000


def teacher(state: dict[str, np.ndarray]) -> np.ndarray:
    """A script that knows where the block is. Unlike pick_and_place.py's, it grasps from up to 3 cm aside.

    A pixel is about a centimetre, so a student could seldom meet a tighter condition for closing.
    """
    to_block = state["observation"][6:9]
    fingers = state["observation"][9:11].sum()
    aside = np.linalg.norm(to_block[:2])
    has_missed = fingers < 0.03  # the block is 5 cm wide
    if aside > 0.03 or to_block[2] < -0.02 or has_missed:  # come down a funnel, so as not to push the block
        move, grip = to_block + np.array([0, 0, np.clip(3 * (aside - 0.02), 0, 0.06)]), OPEN
    elif fingers > 0.056:
        move, grip = to_block, CLOSE
    else:
        move, grip = state["desired_goal"] - state["achieved_goal"], CLOSE
    return np.append((GAIN * move).clip(-1, 1), grip)


def train(
    out: Path,
    seed: int,
    frames: int = FRAMES,
    updates: int = UPDATES,
    steps: int = STEPS,
    photographs: Path | None = None,
) -> None:
    """Leave the joined policy in `out`, beside its two halves."""
    shipped = fetch_looks.photographs(fetch_looks.TRAINING_PHOTOGRAPHS)
    with fetch_looks.training() as env:
        vision = train_vision(
            env,
            KEYPOINTS,
            teacher,
            photographs=photographs or shipped,
            frames=frames,
            updates=updates,
            seed=seed,
            progress=True,
        )
        out.mkdir(parents=True, exist_ok=True)
        vision.save(out / "vision.safetensors")
        controller = train_controller(
            env, KEYPOINTS, teacher, steps=steps, seed=seed, out=out / "controller", progress=True
        )
    join(vision, controller, out)


def success_rate(policy: mt.rl.Policy, env: CameraEnv, episodes: int) -> float:
    """On the seeds from 0, which training never uses. The block must be at the goal at the last step."""
    successes = 0
    with env:
        for seed in range(episodes):
            observation, info = env.reset(seed=seed)
            truncated = False
            while not truncated:
                observation, _, _, truncated, info = env.step(policy(observation))
            successes += bool(info["is_success"])
    return successes / episodes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/camera"), help="a new folder for the policy")
    parser.add_argument(
        "--photographs", type=Path, help="a folder of your own; default: five of scikit-image's"
    )
    parser.add_argument("--frames", type=int, default=FRAMES, help="rendered for the vision")
    parser.add_argument("--updates", type=int, default=UPDATES, help="of the vision")
    parser.add_argument("--steps", type=int, default=STEPS, help="of DAgger, for the controller")
    parser.add_argument("--episodes", type=int, default=100, help="in each look")
    args = parser.parse_args()
    if min(args.frames, args.updates, args.steps, args.episodes) < 1:
        parser.error("--frames, --updates, --steps and --episodes must be at least 1")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"{args.out} already exists: choose another --out, so that nothing is overwritten")
    return args


def main() -> None:
    args = parse_arguments()
    began = time.monotonic()
    train(args.out, args.seed, args.frames, args.updates, args.steps, args.photographs)
    print(f"trained in {time.monotonic() - began:.0f} s. To film it: minitensor video {args.out}", flush=True)

    policy = mt.load_policy(args.out, compile=True)
    seen = success_rate(policy, fetch_looks.training(), args.episodes)
    unseen = success_rate(policy, fetch_looks.unseen(), args.episodes)
    print(f"success: {seen:.0%} in the training look, {unseen:.0%} in the unseen look")


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError, MemoryError) as error:
        sys.exit(f"error: {error}")
