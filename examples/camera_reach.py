"""Continuous control from a noisy camera: a two-joint arm learns to touch a ball that it can only see.

python examples/camera_reach.py
"""

from __future__ import annotations

import argparse
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from minitensor import rl

SIDE = 48  # pixels
STEPS = 40  # in an episode
LINK = 0.45  # each link's length. The image spans [−1, 1]
TOP_SPEED = 0.25  # radians a step
NEAR = 0.12  # the hand touches the ball within this distance
NOISE = 12  # the camera adds less than this to each pixel
PIXEL_X, PIXEL_Y = np.meshgrid(np.linspace(-1, 1, SIDE), np.linspace(-1, 1, SIDE))


def joints(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the elbow and the hand are."""
    directions = np.cumsum(angles)
    links = LINK * np.stack([np.cos(directions), np.sin(directions)], axis=1)
    return links[0], links[0] + links[1]


def paint(image: np.ndarray, centre: np.ndarray, radius: float, colour: tuple[int, int, int]) -> None:
    image[(PIXEL_X - centre[0]) ** 2 + (PIXEL_Y - centre[1]) ** 2 < radius**2] = colour


class CameraReach(gymnasium.Env[np.ndarray, np.ndarray]):
    """The observation is the image alone. An action is the two joints' speeds."""

    observation_space = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.angles = self.random_angles()
        _, self.ball = joints(self.random_angles())
        self.steps = 0
        return self.photograph(), {}

    def random_angles(self) -> np.ndarray:
        return self.np_random.uniform([-np.pi, 0.5], [np.pi, 2.2])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before = self.distance()
        self.angles += TOP_SPEED * action
        self.angles[1] = np.clip(self.angles[1], 0.2, 2.6)
        self.steps += 1
        distance = self.distance()
        reward = before - distance
        return self.photograph(), reward, False, self.steps == STEPS, {"is_success": distance < NEAR}

    def distance(self) -> float:
        _, hand = joints(self.angles)
        return float(np.linalg.norm(hand - self.ball))

    def photograph(self) -> np.ndarray:
        image = np.full((SIDE, SIDE, 3), 110, np.uint8)
        elbow, hand = joints(self.angles)
        paint(image, self.ball, 0.14, (230, 40, 40))
        paint(image, elbow, 0.09, (40, 40, 230))
        paint(image, hand, 0.09, (40, 230, 40))
        return image + self.np_random.integers(NOISE, size=image.shape, dtype=np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="a folder that keeps the run")
    args = parser.parse_args()
    run = rl.train(
        CameraReach,
        "ppo",
        args.steps,
        args.seed,
        args.out,
        progress=True,
        envs=16,
        rollout=1024,
        epochs=3,
        gamma=0.8,
        gae_lambda=0.7,
        decay_steps=args.steps,
        conv_channels=[16, 32, 32],
        conv_kernels=[4, 4, 3],
        conv_strides=[4, 2, 1],
        encoder_hidden=[256],
        center_windows=True,
        pixel_gain=4,
        eval_episodes=100,
    )
    print(f"success over 100 unseen episodes: {run.metrics[-1]['eval_success']:.0%}")


if __name__ == "__main__":
    main()
