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
from pick_and_place import policy as teacher

import minitensor as mt
from minitensor.vision import CameraEnv, join, train_controller, train_vision

# The gripper is the controller's reference: its joints say where it is, wherever the camera has moved.
KEYPOINTS = ["object0", "robot0:grip"]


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
    parser.add_argument("--frames", type=int, default=10_000, help="rendered for the vision")
    parser.add_argument("--updates", type=int, default=4000, help="of the vision")
    parser.add_argument("--steps", type=int, default=80_000, help="of DAgger, for the controller")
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
    photographs = fetch_looks.photographs(fetch_looks.TRAINING_PHOTOGRAPHS)
    with fetch_looks.training() as env:
        vision = train_vision(
            env,
            KEYPOINTS,
            teacher,
            photographs=args.photographs or photographs,
            frames=args.frames,
            updates=args.updates,
            seed=args.seed,
            progress=True,
        )
        args.out.mkdir(parents=True, exist_ok=True)
        vision.save(args.out / "vision.safetensors")
        controller = train_controller(
            env,
            KEYPOINTS,
            teacher,
            steps=args.steps,
            seed=args.seed,
            out=args.out / "controller",
            progress=True,
        )
    join(vision, controller, args.out)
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
