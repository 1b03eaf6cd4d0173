"""A training step of a two-convolution Fashion-MNIST network, beside PyTorch and JAX at their best settings.

python benchmarks/convolution.py [--batch N]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from image_steps import HEADER, compare
from timing import machine

import minitensor as mt

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import fashion_mnist

BATCHES = 50


def network() -> mt.Sequential:
    return mt.Sequential(
        *(mt.Conv2d(1, 32, 3, padding=1, input_scale=1 / 255), mt.ReLU(), mt.MaxPool2d(2)),
        *(mt.Conv2d(32, 64, 3, padding=1), mt.ReLU(), mt.MaxPool2d(2)),
        *(mt.Flatten(), mt.Linear(64 * 7 * 7, 128), mt.ReLU(), mt.Linear(128, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    images, labels = fashion_mnist.read(fashion_mnist.FOLDER, "train")
    starts = range(0, BATCHES * args.batch, args.batch)
    batches = [(images[at : at + args.batch], labels[at : at + args.batch]) for at in starts]

    mt.seed(0)
    print(machine("torch", "jax"), HEADER, sep="\n\n")
    print(compare(f"Fashion-MNIST, batch {args.batch}", network(), batches, 1e-3, args.rounds))


if __name__ == "__main__":
    main()
