"""A training step of a GRU and of an LSTM on the CPU, beside JAX (jitted and scanned) and PyTorch.

    python benchmarks/recurrent.py [GRU] [LSTM] [--inputs N] [--rounds N]

A step is the forward pass with a Linear head on every output, the squared error, the backward pass and Adam.
All three start from the same weights, and must give the same losses. Each peer's fastest setting counts.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from itertools import product

import jax
import jax.numpy as jnp
import jax_peers
import numpy as np
import torch
from jax_peers import Options, Tree
from timing import machine, race

import minitensor as mt
from minitensor.backends.limits import available_cores

STEPS = 32
SEQUENCES = 32
WIDTH = 64
LEARNING_RATE = 1e-3
UNROLLS = (1, 2, 4, 8, 32)

Train = Callable[[int], float]  # takes that many steps, and returns the last one's loss


def ours(start: mt.Sequential, x: mt.Tensor, y: mt.Tensor) -> Train:
    net = start.copy()
    loss = mt.MSELoss()
    optimizer = mt.optim.Adam(net.parameters(), lr=LEARNING_RATE)

    @mt.capture
    def step(x: mt.Tensor, y: mt.Tensor) -> mt.Tensor:
        value = loss(net(x), y)
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()
        return value

    def train(count: int) -> float:
        for _ in range(count):
            value = step(x, y)
        return value.item()

    return train


def with_torch(start: mt.Sequential, x: mt.Tensor, y: mt.Tensor, threads: int, onednn: bool) -> Train:
    rnn = getattr(torch.nn, type(start[0]).__name__)(x.shape[-1], WIDTH)
    head = torch.nn.Linear(WIDTH, 1)
    net = torch.nn.ModuleList([rnn, head])
    net.load_state_dict({name: torch.from_numpy(value) for name, value in start.state_dict().items()})
    optimizer = torch.optim.Adam(net.parameters(), lr=LEARNING_RATE, fused=True)
    inputs = torch.from_numpy(x.numpy())
    targets = torch.from_numpy(y.numpy())

    def train(count: int) -> float:
        torch.set_num_threads(threads)
        torch.backends.mkldnn.enabled = onednn
        for _ in range(count):
            optimizer.zero_grad()
            value = torch.nn.functional.mse_loss(head(rnn(inputs)[0]), targets)
            value.backward()
            optimizer.step()
        return value.item()

    return train


def gru_step(weight: jax.Array, bias: jax.Array, state: Tree, from_input: jax.Array) -> Tree:
    (h,) = state
    a_r, a_z, a_n = jnp.split(from_input, 3, axis=1)
    b_r, b_z, b_n = jnp.split(h @ weight + bias, 3, axis=1)
    n = jnp.tanh(a_n + jax.nn.sigmoid(a_r + b_r) * b_n)
    h = n + jax.nn.sigmoid(a_z + b_z) * (h - n)
    return (h,), h


def lstm_step(weight: jax.Array, bias: jax.Array, state: Tree, from_input: jax.Array) -> Tree:
    h, c = state
    i, f, g, o = jnp.split(h @ weight + bias + from_input, 4, axis=1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def with_jax(start: mt.Sequential, x: mt.Tensor, y: mt.Tensor, unroll: int, options: Options) -> Train:
    """The input's product is hoisted out of the scan over time, and the training loop is compiled too."""
    cell, parts = (gru_step, 1) if isinstance(start[0], mt.GRU) else (lstm_step, 2)

    def loss(weights: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
        weight_ih, weight_hh, bias_ih, bias_hh, head_weight, head_bias = weights
        zero_state = (jnp.zeros((SEQUENCES, WIDTH)),) * parts
        step = functools.partial(cell, weight_hh, bias_hh)
        _, output = jax.lax.scan(step, zero_state, x @ weight_ih + bias_ih, unroll=unroll)
        return jnp.mean((output @ head_weight + head_bias - y) ** 2)

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=options)
    def run(state: Tree, count: int, x: jax.Array, y: jax.Array) -> Tree:
        def step(_: int, state: Tree) -> Tree:
            weights, moments, number, _ = state
            value, gradient = jax.value_and_grad(loss)(weights, x, y)
            return *jax_peers.adam(weights, moments, gradient, LEARNING_RATE, number + 1), number + 1, value

        return jax.lax.fori_loop(0, count, step, state)

    weights = [jnp.array(parameter.numpy().T) for parameter in start.parameters()]
    moments = tuple(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    state = weights, moments, jnp.zeros(()), jnp.zeros(())
    batch = jnp.array(x.numpy()), jnp.array(y.numpy())

    def train(count: int) -> float:
        nonlocal state
        state = run(state, count, *batch)
        return float(state[-1])

    return train


def contest(kind: str, inputs: int, rounds: int) -> None:
    mt.seed(0)
    start = mt.Sequential(getattr(mt, kind)(inputs, WIDTH, returns="output"), mt.Linear(WIDTH, 1))
    x = mt.randn(STEPS, SEQUENCES, inputs)
    y = mt.randn(STEPS, SEQUENCES, 1)

    contenders: dict[tuple[str, str], Train] = {("minitensor", ""): ours(start, x, y)}
    for threads, onednn in product(sorted({1, available_cores()}), (True, False)):
        setting = f"threads={threads}, oneDNN {'on' if onednn else 'off'}"
        contenders["PyTorch", setting] = with_torch(start, x, y, threads, onednn)
    for unroll, (name, options) in product(UNROLLS, jax_peers.SETTINGS.items()):
        contenders["JAX", f"unroll={unroll}, {name}"] = with_jax(start, x, y, unroll, options)

    # The loss after 20 updates depends on every gradient.
    losses = {contender: (train(1), train(20)) for contender, train in contenders.items()}
    for contender, pair in losses.items():
        np.testing.assert_allclose(pair, losses["minitensor", ""], rtol=1e-4, err_msg=str(contender))

    seconds = race(contenders, rounds)
    own = seconds["minitensor", ""]
    print(f"{kind}({inputs}, {WIDTH}), {STEPS} steps × {SEQUENCES} sequences: {own * 1e3:.2f} ms")
    for peer in ("PyTorch", "JAX"):
        best, setting = min((time, setting) for (name, setting), time in seconds.items() if name == peer)
        print(f"  {peer:8}{best * 1e3:6.2f} ms, {best / own:.2f}× ours ({setting})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=["GRU", "LSTM"])
    parser.add_argument("--inputs", type=int, default=WIDTH, help="features in each step")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(f"{machine('torch', 'jax')}; {available_cores()} cores")
    for kind in arguments.kinds:
        contest(kind, arguments.inputs, arguments.rounds)


if __name__ == "__main__":
    main()
