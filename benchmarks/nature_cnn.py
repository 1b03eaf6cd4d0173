"""A training step of the Nature CNN, beside PyTorch and JAX at their best settings.

    python benchmarks/nature_cnn.py [--run DIR]

It times noise with fresh weights, and an encoder that PPO has trained on Pong, on shuffled frames from its
own play. The head is new, and the labels are random. The first use trains that encoder, for a few minutes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from image_steps import HEADER, Batches, compare
from timing import machine

import minitensor as mt
from minitensor import rl

TRAINING_STEPS = 256_000
FRAMES = 2048
ACTIONS = 6
LR = 1e-9  # so that the zeros stay where they are
# A layer's position here, and in an agent's encoder, whose layers hold their own ReLUs.
ENCODER_POSITIONS = {0: 0, 2: 1, 4: 2, 7: 4}


def network() -> mt.Sequential:
    return mt.Sequential(
        *(mt.Conv2d(4, 32, 8, stride=4, input_scale=1 / 255), mt.ReLU()),
        *(mt.Conv2d(32, 64, 4, stride=2), mt.ReLU()),
        *(mt.Conv2d(64, 64, 3), mt.ReLU()),
        *(mt.Flatten(), mt.Linear(64 * 7 * 7, 512), mt.ReLU(), mt.Linear(512, ACTIONS)),
    )


def trained_network(run: Path) -> mt.Sequential:
    settings = {"conv_channels": [32, 64, 64], "eval_episodes": 0}
    with rl.Trainer("PongNoFrameskip-v4", "ppo", TRAINING_STEPS, 0, run, **settings) as trainer:
        trainer.run_until()
        encoder = trainer.agent.image_encoder.networks[0]
    net = network()
    for ours, theirs in ENCODER_POSITIONS.items():
        net[ours].load_state_dict(encoder[theirs].state_dict())
    # The agent's centring and gain go into the weights, so that every library runs a plain convolution.
    net[0].weight[...] = encoder[0].effective(encoder[0].weight) * 255
    return net


def played_frames(run: Path) -> np.ndarray:
    """One frame in four, from two games side by side, which covers a whole game's scores."""
    from ale_py.vector_env import AtariVectorEnv

    policy = mt.load_policy(run)
    games = AtariVectorEnv("pong", num_envs=2, repeat_action_probability=0.0)
    observations, _ = games.reset(seed=0)
    frames = []
    for step in range(2 * FRAMES):
        observations = games.step(policy(observations))[0]
        if step % 4 == 0:
            frames.extend(observations.copy())
    games.close()
    return np.array(frames)


def batches_of(frames: np.ndarray, size: int) -> Batches:
    random = np.random.default_rng(0)
    shuffled = random.permutation(frames).reshape(-1, size, *frames.shape[1:])
    return [(images, random.integers(ACTIONS, size=size)) for images in shuffled]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", type=Path, default=Path("runs/nature-cnn"), help="keeps the Pong run")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    cases = {"Pong, trained weights": (trained_network(args.run), played_frames(args.run))}
    mt.seed(0)
    noise = np.random.default_rng(0).integers(256, size=(FRAMES, 4, 84, 84), dtype=np.uint8)
    cases["noise, fresh weights"] = network(), noise

    print(machine("torch", "jax"), HEADER, sep="\n\n")
    for name, (net, frames) in cases.items():
        for size in (32, 256):
            print(
                compare(f"{name}, batch {size}", net, batches_of(frames, size), LR, args.rounds), flush=True
            )


if __name__ == "__main__":
    main()
