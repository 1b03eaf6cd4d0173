"""JAX's side of `cpu.py`: each step jitted and scanned, from our weights, with the same arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Work, repeated
from workloads import chain

import minitensor as mt

Tree = Any
Options = dict[str, Any]
SETTINGS: dict[str, Options] = {"default": {}, "1 thread": {"xla_cpu_multi_thread_eigen": False}}


def layers_of(network: mt.Sequential) -> Tree:
    """[(weight (in, out), bias), …]"""
    return [(jnp.array(layer.weight.numpy().T), jnp.array(layer.bias.numpy())) for layer in network]


def forward(layers: Tree, *inputs: jax.Array) -> jax.Array:
    x = jnp.concatenate(inputs, axis=1)
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def adam(layers: Tree, moments: Tree, gradient: Tree, lr: float, step: jax.Array) -> tuple[Tree, Tree]:
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradient)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], gradient)
    size, unbias = lr / (1 - 0.9**step), (1 - 0.999**step) ** -0.5
    moved = jax.tree.map(lambda p, m, v: p - size * m / (jnp.sqrt(v) * unbias + 1e-8), layers, mean, square)
    return moved, (mean, square)


def ddpg_state(agent: mt.rl.DDPG) -> Tree:
    networks = agent.actor, agent.critic, agent.target_actor, agent.target_critic
    moments = [tuple(jax.tree.map(jnp.zeros_like, layers_of(net)) for _ in range(2)) for net in networks[:2]]
    return *map(layers_of, networks), *moments, jnp.zeros((), jnp.float32)


def ddpg_step(settings: Any, state: Tree, batch: Sequence[jax.Array]) -> tuple[Tree, Tree]:
    """On normalised inputs, with rewards in [−1, 0]."""
    actor, critic, target_actor, target_critic, actor_moments, critic_moments, step = state
    inputs, action, reward, next_inputs, discount = batch
    next_value = forward(target_critic, next_inputs, jnp.tanh(forward(target_actor, next_inputs)))
    target = jnp.clip(reward + discount * next_value, -1 / (1 - settings.gamma), 0)

    def critic_loss(critic: Tree) -> jax.Array:
        return jnp.mean((forward(critic, inputs, action) - target) ** 2)

    def actor_loss(actor: Tree) -> jax.Array:
        chosen = jnp.tanh(forward(actor, inputs))
        return settings.action_penalty * jnp.mean(chosen**2) - jnp.mean(forward(critic, inputs, chosen))

    first, of_critic = jax.value_and_grad(critic_loss)(critic)
    second, of_actor = jax.value_and_grad(actor_loss)(actor)
    critic, critic_moments = adam(critic, critic_moments, of_critic, settings.critic_lr, step + 1)
    actor, actor_moments = adam(actor, actor_moments, of_actor, settings.actor_lr, step + 1)
    targets = jax.tree.map(
        lambda old, new: old + (1 - settings.polyak) * (new - old),
        (target_actor, target_critic),
        (actor, critic),
    )
    return (actor, critic, *targets, actor_moments, critic_moments, step + 1), (first, second)


def scanned(step: Callable[[Tree, Tree], Tree], state: Tree, batches: Tree, options: Options) -> Work:
    """A job is one step. They run a scan at a time, so the count is rounded up, and returned."""
    length = len(jax.tree.leaves(batches)[0])
    scan = jax.jit(lambda *both: jax.lax.scan(step, *both)[0], donate_argnums=0, compiler_options=options)

    def work(count: int) -> int:
        nonlocal state
        for _ in range(scans := -(-count // length)):
            state = scan(state, batches)
        jax.block_until_ready(state)
        return scans * length

    return work


def ddpg_update(agent: mt.rl.DDPG, batches: Sequence[mt.Tensor], options: Options) -> Work:
    arrays = [jnp.array(part.numpy()) for part in batches]
    return scanned(lambda *both: ddpg_step(agent.settings, *both), ddpg_state(agent), arrays, options)


def add3_step(net: mt.Sequential, options: Options) -> Work:
    """The examples are ready-made, where ours are drawn inside the step."""

    def step(layers: Tree, x: jax.Array) -> tuple[Tree, None]:
        gradient = jax.grad(lambda layers: jnp.mean((forward(layers, x) - 2 * x.sum()) ** 2))(layers)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, layers, gradient), None

    return scanned(step, layers_of(net), jax.random.uniform(jax.random.key(0), (1000, 1, 3)), options)


def one_action(net: mt.Sequential, observation: np.ndarray, options: Options) -> Work:
    layers = layers_of(net)
    policy = jax.jit(lambda x: jnp.tanh(forward(layers, x)), compiler_options=options)  # weights as constants

    def work(count: int) -> None:
        for _ in range(count):
            np.asarray(policy(observation))

    return work


def chain_call(x: np.ndarray, y: np.ndarray, options: Options) -> Work:
    jitted = jax.jit(lambda x, y: chain(x, y, jnp), compiler_options=options)
    arrays = jnp.array(x), jnp.array(y)
    return repeated(lambda: jitted(*arrays).block_until_ready())
