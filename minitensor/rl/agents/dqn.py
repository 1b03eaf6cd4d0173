"""Deep Q-learning (Mnih et al., 2015), and with every option on, Rainbow (Hessel et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from minitensor.config.settings import defaults, setting
from minitensor.functions import arange
from minitensor.nn.layer import Layer
from minitensor.nn.sequential import MLP, Sequential
from minitensor.policy.policy import Policy
from minitensor.rl.agents.agent import Network
from minitensor.rl.agents.off_policy import OffPolicyAgent, OffPolicySettings, Transitions
from minitensor.rl.agents.q_networks import Dueling, for_ranking, with_noise
from minitensor.rl.agents.quantiles import quantile_loss
from minitensor.rl.replay.ring import Replay
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(batch_size=64, random_actions=0.05, exploration_steps=10_000)
class DQNSettings(OffPolicySettings):
    lr: float = setting(5e-4, "Adam's learning rate", "[0, inf)")
    max_grad_norm: float = setting(10.0, "a longer gradient is shortened to this", "(0, inf)")
    huber: bool = setting(
        False, "count errors beyond 1 linearly: steadier, but it undervalues rare large rewards"
    )
    double: bool = setting(True, "the online network picks the next action, and the target values it")
    dueling: bool = setting(False, "the last hidden layer splits into a value and an advantage stream")
    noisy: bool = setting(False, "explore by learnt noise in the last layer's weights")
    weight_noise: float = setting(0.5, "the size of that noise at the start", "[0, inf)")
    distributional: bool = setting(False, "learn quantiles of the return, and not only its mean")
    quantiles: int = setting(16, "how many quantiles stand for the return's distribution", 1)


class DQN(OffPolicyAgent):
    """A critic learns the value of every action, and the agent takes the best.

    A `critic` of your own gives (batch, actions), or with `distributional` (batch, quantiles × actions).
    """

    settings_type = DQNSettings
    settings: DQNSettings
    metric_names = ("critic_loss",)
    action_spaces = ("Discrete",)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        replay: Replay | None = None,
        *,
        critic: Network | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, replay, seed, settings)
        given = self.settings
        if critic is not None and (given.dueling or given.noisy):
            raise ValueError("dueling and noisy shape the default critic: with your own, set both to false")
        self._quantiles = given.quantiles if given.distributional else 1
        critic = self._default_critic if critic is None else critic
        self.critic = self._network(
            "critic", critic, self._inputs.width, self._quantiles * self._actions.outputs
        )
        self.target_critic = self._follower_of(self.critic, given.polyak)
        self.critic_optimizer = self._adam(self.critic.parameters(), given.lr)
        self._act_with(self.critic)

    def _default_critic(self, inputs: int, outputs: int) -> Layer:
        given = self.settings

        def mlp(*sizes: int) -> Sequential:
            network = MLP(sizes, given.activation, layer_norm=given.layer_norm)
            return with_noise(network, given.weight_noise) if given.noisy else network

        if not given.dueling:
            return mlp(inputs, *given.hidden, outputs)
        shared, own = [inputs, *given.hidden[:-1]], given.hidden[-1:]
        trunk = MLP([*shared, 1], given.activation, layer_norm=given.layer_norm).layers[:-1]
        return Sequential(
            *trunk, Dueling(mlp(shared[-1], *own, self._quantiles), mlp(shared[-1], *own, outputs))
        )

    def _by_action(self, output: Tensor) -> Tensor:
        return output.reshape(len(output), self._quantiles, -1)  # (batch, quantiles, actions)

    def _best(self, output: Tensor) -> Tensor:
        """The action whose mean return is highest, (batch, 1)."""
        return self._actions.best(self._by_action(output).sum(axis=1) if self._quantiles > 1 else output)

    def _one_hot(self, action: Tensor) -> Tensor:
        return (action == arange(self._actions.outputs, dtype=action.dtype)).astype(action.dtype)[:, None, :]

    def _choose(self, network: Layer, inputs: Tensor, explore: bool) -> Tensor:
        return self._best((network if explore else for_ranking(network)).predict(inputs))

    def _learn(self, batch: Transitions, actor_too: bool = True) -> tuple[Tensor, ...]:
        loss, errors = self._critic_gradient(batch, self._critic_target(batch))
        self._descend(self.critic_optimizer, max_norm=self.settings.max_grad_norm)
        return errors, loss

    def _critic_target(self, batch: Transitions) -> Tensor:
        """r + γ Q'(s', the best action in s'), (batch, quantiles)"""
        values = self.target_critic.predict(batch.next_inputs)
        ranks = for_ranking(self.critic).predict(batch.next_inputs) if self.settings.double else values
        next_value = (self._by_action(values) * self._one_hot(self._best(ranks))).sum(axis=2)
        return batch.reward + batch.discount * next_value

    def _critic_gradient(self, batch: Transitions, target: Tensor) -> tuple[Tensor, Tensor]:
        """Loss: the quantile loss of the action taken. With one quantile, half of Huber's or error² / 4."""
        taken = self._one_hot(batch.action)
        predicted = (self._by_action(self.critic(batch.inputs)) * taken).sum(axis=2)
        bend = 1.0 if self.settings.huber or self.settings.distributional else math.inf
        loss, d_predicted, losses = quantile_loss(predicted, target, batch.weight, bend)
        self.critic.compute_gradient((d_predicted[:, :, None] * taken).reshape(len(target), -1))
        return loss, losses if self.settings.distributional else predicted - target

    def policy(self) -> Policy:
        return self._policy_of(for_ranking(self.critic), readout=[1 / self._quantiles] * self._quantiles)


@dataclass(frozen=True)
@defaults(dueling=True, noisy=True, distributional=True, random_actions=0.0, exploration_steps=0)
class RainbowSettings(DQNSettings):
    pass


class Rainbow(DQN):
    settings_type = RainbowSettings
    replay_defaults: ClassVar[Mapping[str, Any]] = {"n_step": 3, "prioritized": True}
