"""One training step of a convolutional classifier, in minitensor, PyTorch and JAX, from the same weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax_peers
import numpy as np
import torch
from timing import race, repeated

import minitensor as mt

Batches = list[tuple[np.ndarray, np.ndarray]]  # uint8 images (batch, C, H, W), and labels
Step = Callable[[], Any]  # trains on the next batch with Adam, and returns the cross-entropy
Pool = Callable[[jax.Array], jax.Array]
TORCH_THREADS = sorted({1, torch.get_num_threads()})


def our_step(net: mt.Sequential, batches: Batches, lr: float) -> Step:
    """Our first layer scales the pixels by 1 / 255. The peers get batches that are scaled already."""
    loss = mt.CrossEntropyLoss()
    optimizer = mt.optim.Adam(net.parameters(), lr)

    @mt.capture
    def step(images: mt.Tensor, labels: mt.Tensor) -> mt.Tensor:
        value = loss(net(images), labels)
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()
        return value

    turns = itertools.cycle([(mt.Tensor(images), mt.Tensor(labels)) for images, labels in batches])
    return lambda: step(*next(turns))


def torch_layer(layer: Any) -> torch.nn.Module:
    if isinstance(layer, mt.Conv2d):
        shape = layer.in_channels, layer.out_channels, layer.kernel_size
        return torch.nn.Conv2d(*shape, layer.stride, layer.padding)
    if isinstance(layer, mt.Linear):
        return torch.nn.Linear(layer.in_features, layer.out_features)
    if isinstance(layer, mt.MaxPool2d):
        return torch.nn.MaxPool2d(layer.kernel_size)
    return torch.nn.ReLU(inplace=True) if isinstance(layer, mt.ReLU) else torch.nn.Flatten()


def torch_step(ours: mt.Sequential, batches: Batches, lr: float, layout: Any, threads: int) -> Step:
    net = torch.nn.Sequential(*map(torch_layer, ours))
    net.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()})
    net.to(memory_format=layout)
    optimizer = torch.optim.Adam(net.parameters(), lr, fused=True)
    ready = [((torch.tensor(x) / 255).to(memory_format=layout), torch.tensor(y)) for x, y in batches]
    turns = itertools.cycle(ready)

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


def jax_logits(ours: mt.Sequential, weights: Any, x: jax.Array, pool: Pool) -> jax.Array:
    """Channels-last, which is what XLA's CPU convolutions use."""
    remaining = iter(weights)
    for layer in ours:
        if isinstance(layer, mt.Conv2d):
            filters, bias = next(remaining)
            padding = [(margin, margin) for margin in layer.padding]
            axes = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, filters, layer.stride, padding, dimension_numbers=axes) + bias
        elif isinstance(layer, mt.Linear):
            matrix, bias = next(remaining)
            x = x @ matrix + bias
        elif isinstance(layer, mt.Flatten):
            x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        else:
            x = jax.nn.relu(x) if isinstance(layer, mt.ReLU) else pool(x)
    return x


def jax_step(ours: mt.Sequential, batches: Batches, lr: float, pool: Pool) -> Step:
    def loss(weights: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(jax_logits(ours, weights, images, pool))
        return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()

    def update(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        weights, moments, count = state
        value, gradient = jax.value_and_grad(loss)(weights, images, labels)
        return (*jax_peers.adam(weights, moments, gradient, lr, count + 1), count + 1), value

    weights = []
    for layer in ours:
        if isinstance(layer, mt.Conv2d | mt.Linear):
            weight = layer.weight.numpy()
            inputs_first = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
            weights.append((jnp.array(inputs_first), jnp.array(layer.bias.numpy())))
    state = weights, tuple(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(())
    jitted = jax.jit(update, donate_argnums=0)
    turns = itertools.cycle([(jnp.array(x.transpose(0, 2, 3, 1)) / 255, jnp.array(y)) for x, y in batches])

    def step() -> jax.Array:
        nonlocal state
        state, value = jitted(state, *next(turns))
        return value.block_until_ready()

    return step


HEADER = """| Work | ms: minitensor | PyTorch | JAX | × the faster peer | The peers' best settings |
| --- | --- | --- | --- | --- | --- |"""


def compare(name: str, net: mt.Sequential, batches: Batches, lr: float, rounds: int) -> str:
    """A row under HEADER. It first checks that all give the same losses."""
    torch.set_flush_denormal(True)
    steps = {}
    layouts = {"channels-last": torch.channels_last, "channels-first": torch.contiguous_format}
    for (layout_name, layout), threads in itertools.product(layouts.items(), TORCH_THREADS):
        steps["PyTorch", f"{layout_name}, threads={threads}"] = torch_step(net, batches, lr, layout, threads)
    has_pooling = any(isinstance(layer, mt.MaxPool2d) for layer in net)
    for pool in (pool_by_window, pool_by_reshape) if has_pooling else (pool_by_window,):
        steps["JAX", pool.__name__.replace("_", " ") if has_pooling else "jit"] = jax_step(
            net, batches, lr, pool
        )
    steps["minitensor", ""] = our_step(net, batches, lr)

    losses = {key: [float(step()) for _ in range(3)] for key, step in steps.items()}
    for key, theirs in losses.items():
        np.testing.assert_allclose(theirs, losses["minitensor", ""], rtol=2e-3, err_msg=str(key))

    seconds = race({key: repeated(step) for key, step in steps.items()}, rounds, seconds_a_turn=0.3)
    libraries = ("minitensor", "PyTorch", "JAX")
    best = [min((key for key in seconds if key[0] == library), key=seconds.get) for library in libraries]
    ours, *peers = (1e3 * seconds[key] for key in best)
    figures = f"{ours:.1f} | {peers[0]:.1f} | {peers[1]:.1f} | {min(peers) / ours:.2f}"
    return f"| {name} | {figures} | {best[1][1]}; {best[2][1]} |"
