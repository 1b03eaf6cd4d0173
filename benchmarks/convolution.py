"""A training step of a two-convolution Fashion-MNIST network, beside PyTorch and JAX at their best settings.

    python benchmarks/convolution.py [--batch N]

All start from the same weights and take the same batches. Their losses are compared before anything is timed.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax_peers
import numpy as np
import torch
from timing import Work, machine, race, repeated

import minitensor as mt

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import fashion_mnist

BATCHES = 50
LR = 1e-3
Batches = list[tuple[np.ndarray, np.ndarray]]  # images (batch, 1, 28, 28) in [0, 1], and labels
Step = Callable[[], Any]  # trains on the next batch, and returns the loss


def network(layers: Any) -> Any:
    """The same words build it from minitensor or from torch.nn."""
    return layers.Sequential(
        *(layers.Conv2d(1, 32, 3, padding=1), layers.ReLU(), layers.MaxPool2d(2)),
        *(layers.Conv2d(32, 64, 3, padding=1), layers.ReLU(), layers.MaxPool2d(2)),
        *(layers.Flatten(), layers.Linear(64 * 7 * 7, 128), layers.ReLU(), layers.Linear(128, 10)),
    )


def our_step(net: mt.Sequential, batches: Batches) -> Step:
    loss = mt.CrossEntropyLoss()
    optimizer = mt.optim.Adam(net.parameters(), LR)

    @mt.capture
    def step(images: mt.Tensor, labels: mt.Tensor) -> mt.Tensor:
        value = loss(net(images), labels)
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()
        return value

    turns = itertools.cycle([(mt.Tensor(images), mt.Tensor(labels)) for images, labels in batches])
    return lambda: step(*next(turns))


def torch_step(weights: dict[str, np.ndarray], batches: Batches, layout: Any, threads: int) -> Step:
    net = network(torch.nn)
    net.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    net.to(memory_format=layout)
    for layer in net:
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = True
    optimizer = torch.optim.Adam(net.parameters(), LR, fused=True)
    turns = itertools.cycle([(torch.tensor(x).to(memory_format=layout), torch.tensor(y)) for x, y in batches])

    def step() -> torch.Tensor:
        torch.set_num_threads(threads)
        images, labels = next(turns)
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(net(images), labels)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def pool_by_window(x: jax.Array) -> jax.Array:
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def pool_by_reshape(x: jax.Array) -> jax.Array:
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def jax_step(
    weights: dict[str, np.ndarray], batches: Batches, pool: Callable[[jax.Array], jax.Array]
) -> Step:
    """Channels-last, which is what XLA's CPU convolutions use."""
    first, second, hidden, last = (weights[f"{at}.weight"] for at in (0, 3, 7, 9))
    hidden = hidden.reshape(-1, 64, 7, 7).transpose(2, 3, 1, 0).reshape(-1, len(hidden))
    matrices = first.transpose(2, 3, 1, 0), second.transpose(2, 3, 1, 0), hidden, last.T
    biases = (weights[f"{at}.bias"] for at in (0, 3, 7, 9))
    layers = [(jnp.array(matrix), jnp.array(bias)) for matrix, bias in zip(matrices, biases, strict=True)]

    def loss(layers: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        for filters, bias in layers[:2]:
            x = jax.lax.conv_general_dilated(
                x, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = pool(jax.nn.relu(x + bias))
        logits = jax_peers.forward(layers[2:], x.reshape(len(x), -1))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()

    def update(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        layers, moments, count = state
        value, gradient = jax.value_and_grad(loss)(layers, images, labels)
        return (*jax_peers.adam(layers, moments, gradient, LR, count + 1), count + 1), value

    jitted = jax.jit(update, donate_argnums=0)
    state = layers, tuple(jax.tree.map(jnp.zeros_like, layers) for _ in range(2)), jnp.zeros(())
    turns = itertools.cycle([(jnp.array(x.transpose(0, 2, 3, 1)), jnp.array(y)) for x, y in batches])

    def step() -> jax.Array:
        nonlocal state
        state, value = jitted(state, *next(turns))
        return value.block_until_ready()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    args = parser.parse_args()
    images, labels = fashion_mnist.read(fashion_mnist.FOLDER, "train")
    starts = range(0, BATCHES * args.batch, args.batch)
    batches = [
        (images[at : at + args.batch] / np.float32(255), labels[at : at + args.batch]) for at in starts
    ]

    mt.seed(0)
    net = network(mt)
    weights = net.state_dict()
    steps = {"minitensor": our_step(net, batches)}
    layouts = {"channels-last": torch.channels_last, "channels-first": torch.contiguous_format}
    for (name, layout), threads in itertools.product(layouts.items(), sorted({1, torch.get_num_threads()})):
        steps[f"PyTorch, {name}, threads={threads}"] = torch_step(weights, batches, layout, threads)
    for pool in (pool_by_window, pool_by_reshape):
        steps[f"JAX, {pool.__name__.replace('_', ' ')}"] = jax_step(weights, batches, pool)

    losses = {name: [float(step()) for _ in range(4)] for name, step in steps.items()}
    for name, theirs in losses.items():
        np.testing.assert_allclose(theirs, losses["minitensor"], rtol=1e-3, err_msg=name)

    work: dict[str, Work] = {name: repeated(step) for name, step in steps.items()}
    seconds = race(work, rounds=11, seconds_a_turn=0.4)
    print(
        machine("torch", "jax"),
        "\n\n| Batch of",
        args.batch,
        "| ms a step | Times ours |\n| --- | --- | --- |",
    )
    for name, time in seconds.items():
        print(f"| {name} | {1e3 * time:.1f} | {time / seconds['minitensor']:.2f} |")


if __name__ == "__main__":
    main()
