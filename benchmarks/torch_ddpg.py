"""The peer's DDPG update in eager PyTorch: the same arithmetic as ours, from the same weights."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn

import minitensor as mt


def same_network(ours: mt.Sequential) -> nn.Sequential:
    weights = list(ours.state_dict().values())
    sizes = [weights[0].shape[1], *(len(bias) for bias in weights[1::2])]
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    network = nn.Sequential(*layers[:-1])
    with torch.no_grad():
        for parameter, value in zip(network.parameters(), weights, strict=True):
            parameter.copy_(torch.from_numpy(value))
    return network


class TorchDDPG:
    def __init__(self, agent: mt.rl.DDPG, fused: bool, device: str = "cpu", capturable: bool = False) -> None:
        self.settings = agent.settings
        self.actor, self.critic, self.target_actor, self.target_critic = (
            same_network(net).to(device)
            for net in (agent.actor, agent.critic, agent.target_actor, agent.target_critic)
        )
        self.actor_parameters = list(self.actor.parameters())
        self.online = [*self.actor.parameters(), *self.critic.parameters()]
        self.targets = [*self.target_actor.parameters(), *self.target_critic.parameters()]
        options = {"fused": fused, "capturable": capturable}
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), self.settings.actor_lr, **options)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), self.settings.critic_lr, **options)

    def update(self, *batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """On normalised inputs, with rewards in [−1, 0]."""
        inputs, action, reward, next_inputs, discount = batch
        gamma = self.settings.gamma
        with torch.no_grad():
            next_value = self.target_critic(
                torch.cat([next_inputs, self.target_actor(next_inputs).tanh()], 1)
            )
            target = (reward + discount * next_value).clamp(-1 / (1 - gamma), 0)
        critic_loss = nn.functional.mse_loss(self.critic(torch.cat([inputs, action], 1)), target)
        self.critic_optimizer.zero_grad()
        critic_loss.backward()

        chosen = self.actor(inputs).tanh()
        value = self.critic(torch.cat([inputs, chosen], 1))
        actor_loss = self.settings.action_penalty * chosen.square().mean() - value.mean()
        self.actor_optimizer.zero_grad()
        actor_loss.backward(inputs=self.actor_parameters)  # no gradients for the critic's weights
        self.critic_optimizer.step()
        self.actor_optimizer.step()

        with torch.no_grad():
            torch._foreach_lerp_(self.targets, self.online, 1 - self.settings.polyak)
        return critic_loss, actor_loss
