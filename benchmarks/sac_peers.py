"""A SAC update with ELU and LayerNorm, so with no zeros to skip: ours, JAX's and PyTorch's.

All start from the same weights and get ready-made batches. Ours draws its noise inside the update, and the
peers get theirs with the batch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax_peers
import numpy as np
import torch
from timing import Work, repeated
from workloads import ACTION, BATCHES, filled_agent, ready_batches

import minitensor as mt

Tree = Any
LOG_STD_RANGE = -10, 2
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def agent_and_batches(hidden: int, batch: int) -> tuple[mt.rl.SAC, list[mt.Tensor]]:
    settings = {"activation": "elu", "layer_norm": True, "temperature_lr": 1e-9}
    agent = filled_agent(hidden, batch, layers=2, kind=mt.rl.SAC, **settings)
    return agent, ready_batches(agent)


def with_noise(batches: Sequence[mt.Tensor]) -> list[np.ndarray]:
    noise = np.random.default_rng(0).normal(size=(2, BATCHES, batches[0].shape[1], ACTION))
    return [*(part.numpy() for part in batches), *noise.astype(np.float32)]


def networks_of(agent: mt.rl.SAC) -> list[mt.Sequential]:
    critic = agent.critic
    target = agent.target_critic
    return [agent.actor, critic.first, critic.second, target.first, target.second]


# JAX


def jax_forward(layers: Tree, *inputs: jax.Array) -> jax.Array:
    """The layers are (weight, bias) pairs: a Linear's and a LayerNorm's in turn, and a last Linear's."""
    x = jnp.concatenate(inputs, axis=1)
    for (weight, bias), (scale, shift) in zip(layers[:-1:2], layers[1::2], strict=True):
        x = jax.nn.elu(jax.nn.standardize(x @ weight + bias, epsilon=1e-5) * scale + shift)
    return x @ layers[-1][0] + layers[-1][1]


def jax_sample(actor: Tree, observation: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean, log_std = jnp.split(jax_forward(actor, observation), 2, axis=1)
    log_std = jnp.clip(log_std, *LOG_STD_RANGE)
    u = mean + jnp.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    return jnp.tanh(u), (-0.5 * noise**2 - log_std - log_slope - LOG_SQRT_2PI).sum(axis=1, keepdims=True)


def jax_state(agent: mt.rl.SAC) -> Tree:
    actor, *critics = (
        jax_peers.layers_of([layer for layer in net if layer.parameters()]) for net in networks_of(agent)
    )
    trained = actor, critics[:2], jnp.array(agent.log_temperature.numpy())
    moments = tuple(jax.tree.map(jnp.zeros_like, trained) for _ in range(2))
    return trained, critics[2:], moments, jnp.zeros((), jnp.float32)


def jax_step(settings: Any, state: Tree, batch: Sequence[jax.Array]) -> tuple[Tree, Tree]:
    (actor, critics, log_temperature), targets, moments, step = state
    observation, action, reward, next_observation, discount, next_noise, noise = batch
    temperature = jnp.exp(log_temperature)
    next_action, next_log_prob = jax_sample(actor, next_observation, next_noise)
    next_value = jnp.minimum(*(jax_forward(net, next_observation, next_action) for net in targets))
    target = reward + discount * (next_value - temperature * next_log_prob)

    def critic_loss(critics: Tree) -> jax.Array:
        return sum(jnp.mean((jax_forward(net, observation, action) - target) ** 2) for net in critics)

    def actor_loss(actor: Tree) -> tuple[jax.Array, jax.Array]:
        chosen, log_prob = jax_sample(actor, observation, noise)
        value = jnp.minimum(*(jax_forward(net, observation, chosen) for net in critics))
        return jnp.mean(temperature * log_prob - value), -jnp.mean(log_prob)

    first, of_critics = jax.value_and_grad(critic_loss)(critics)
    (second, entropy), of_actor = jax.value_and_grad(actor_loss, has_aux=True)(actor)
    gradient = of_actor, of_critics, entropy - settings.target_entropy * ACTION
    trained, moments = jax_peers.adam(state[0], moments, gradient, settings.critic_lr, step + 1)
    targets = jax.tree.map(lambda old, new: old + (1 - settings.polyak) * (new - old), targets, trained[1])
    return (trained, targets, moments, step + 1), (first, second)


def jax_update(agent: mt.rl.SAC, batches: Sequence[mt.Tensor], options: jax_peers.Options) -> Work:
    arrays = [jnp.array(part) for part in with_noise(batches)]
    return jax_peers.scanned(lambda *both: jax_step(agent.settings, *both), jax_state(agent), arrays, options)


# PyTorch


def torch_network(ours: mt.Sequential) -> torch.nn.Sequential:
    def same_layer(layer: mt.Layer) -> torch.nn.Module:
        if isinstance(layer, mt.Linear):
            return torch.nn.Linear(layer.in_features, layer.out_features)
        return torch.nn.LayerNorm(layer.features) if isinstance(layer, mt.LayerNorm) else torch.nn.ELU()

    network = torch.nn.Sequential(*map(same_layer, ours))
    network.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()})
    return network


class TorchSAC:
    def __init__(self, agent: mt.rl.SAC, compiled: bool = False) -> None:
        self.settings = agent.settings
        self.actor, *critics = map(torch_network, networks_of(agent))
        self.critics = torch.nn.ModuleList(critics[:2])
        self.targets = torch.nn.ModuleList(critics[2:])
        self.log_temperature = torch.tensor(agent.log_temperature.numpy(), requires_grad=True)
        # The actor's loss goes through aliases of the critics' weights, which take no gradient.
        self.frozen = [{name: w.detach() for name, w in net.named_parameters()} for net in self.critics]
        self.followed = list(self.critics.parameters())
        self.following = list(self.targets.parameters())
        trained = [*self.actor.parameters(), *self.followed, self.log_temperature]
        self.optimizer = torch.optim.Adam(trained, self.settings.critic_lr, fused=True)
        self.run_losses = torch.compile(self.losses) if compiled else self.losses

    def sample(self, observation: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_std = self.actor(observation).chunk(2, dim=1)
        log_std = log_std.clamp(*LOG_STD_RANGE)
        u = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - u - torch.nn.functional.softplus(-2 * u))
        return u.tanh(), (-0.5 * noise**2 - log_std - log_slope - LOG_SQRT_2PI).sum(1, keepdim=True)

    def losses(self, *batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        observation, action, reward, next_observation, discount, next_noise, noise = batch
        with torch.no_grad():
            temperature = self.log_temperature.exp()
            next_action, next_log_prob = self.sample(next_observation, next_noise)
            next_inputs = torch.cat([next_observation, next_action], 1)
            next_value = torch.minimum(*[net(next_inputs) for net in self.targets])
            target = reward + discount * (next_value - temperature * next_log_prob)
        inputs = torch.cat([observation, action], 1)
        critic_loss = sum(torch.nn.functional.mse_loss(net(inputs), target) for net in self.critics)

        chosen, log_prob = self.sample(observation, noise)
        inputs = torch.cat([observation, chosen], 1)
        pairs = zip(self.critics, self.frozen, strict=True)
        value = torch.minimum(*[torch.func.functional_call(net, weights, inputs) for net, weights in pairs])
        actor_loss = (temperature * log_prob - value).mean()
        excess_entropy = -log_prob.detach().mean() - self.settings.target_entropy * ACTION
        return critic_loss, actor_loss, self.log_temperature * excess_entropy

    def update(self, *batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        losses = self.run_losses(*batch)
        self.optimizer.zero_grad()
        sum(losses).backward()
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.following, self.followed, 1 - self.settings.polyak)
        return losses[:2]


def torch_update(agent: mt.rl.SAC, batches: Sequence[mt.Tensor], compiled: bool) -> Work:
    peer = TorchSAC(agent, compiled)
    turns = itertools.cycle(list(zip(*map(torch.from_numpy, with_noise(batches)), strict=True)))
    return repeated(lambda: peer.update(*next(turns)))
