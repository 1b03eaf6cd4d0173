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
from minitensor.rl.actor import Actor
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.losses import quantile_loss
from minitensor.rl.networks import Dueling, Network, NoisyLinear
from minitensor.rl.off_policy import OffPolicyAgent, OffPolicySettings
from minitensor.spaces.actions import Actions
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(batch_size=64, random_actions=0.05, exploration_steps=10_000)
class DQNSettings(OffPolicySettings):
    lr: float = setting(5e-4, "Adam's learning rate", "[0, inf)", tunable=True)
    max_grad_norm: float = setting(10.0, "a longer gradient is shortened to this", "(0, inf)", tunable=True)
    huber: bool = setting(
        False, "count errors beyond 1 linearly: steadier, but it undervalues rare large rewards"
    )
    double: bool = setting(True, "the online network picks the next action, and the target values it")
    dueling: bool = setting(False, "the last hidden layer splits into a value and an advantage stream")
    noisy: bool = setting(False, "explore by learnt noise in the last layer's weights")
    weight_noise: float = setting(0.5, "the size of that noise at the start", "[0, inf)")
    distributional: bool = setting(False, "learn quantiles of the return, and not only its mean")
    quantiles: int = setting(16, "how many quantiles stand for the return's distribution", 1)


def best_action(output: Tensor, actions: Actions) -> Tensor:
    """The action whose mean return is highest, (batch, 1), from (batch, quantiles × actions)."""
    if output.shape[1] > actions.outputs:
        output = output.reshape(len(output), -1, actions.outputs).sum(axis=1)
    return actions.best(output)


def for_ranking(network: Layer) -> Layer:
    """The parts that decide the best action: no noise and no value stream. It shares their weights."""
    if isinstance(network, NoisyLinear):
        return network.mean
    if isinstance(network, Dueling):
        return for_ranking(network.advantage)
    if type(network) is Sequential:
        return Sequential([for_ranking(part) for part in network])
    return network


class GreedyActor(Actor):
    """The best action. Any noise in the network's weights counts only while it explores."""

    def choose(self, observation: Tensor, explore: bool) -> Tensor:
        network = self.network if explore else for_ranking(self.network)
        return best_action(network.predict(observation), self.actions)


class DQN(OffPolicyAgent):
    """A critic learns the value of every action, and the agent takes the best.

    A `critic` of your own gives (batch, actions), or with `distributional` (batch, quantiles × actions).
    """

    settings_type: ClassVar[type[DQNSettings]] = DQNSettings
    metric_names: ClassVar[tuple[str, ...]] = ("critic_loss",)
    action_spaces = ("Discrete",)
    preset_tables = ("off_policy", "dqn")

    def build(self, critic: Network | None = None) -> None:
        if critic is None:
            critic = self._default_critic
        elif self.settings.dueling or self.settings.noisy:
            raise ValueError("dueling and noisy shape the default critic: with your own, set both to false")
        self._quantiles = self.settings.quantiles if self.settings.distributional else 1
        self.critic = self.network(
            "critic", critic, self.input_size, self._quantiles * self.schema.actions.outputs
        )
        self.target_critic = self.make_target(self.critic)
        self.critic_optimizer = self.adam(self.critic.parameters(), "lr")

    def make_actor(self) -> Actor:
        return GreedyActor(self, self.critic)

    def learn(self, batch: Batch) -> Losses:
        loss, errors = self.critic_gradient(batch, self.critic_target(batch))
        self.prioritize(errors)
        self.apply_gradients(self.critic_optimizer, max_norm=self.settings.max_grad_norm)
        return {"critic_loss": loss}

    def critic_target(self, batch: Batch) -> Tensor:
        """y = r + γ Q'(s', a'), where a' is the best allowed action in s'. It is (batch, quantiles)."""
        next_values = self.target_critic.predict(batch.next_observation)
        ranking = next_values
        if self.settings.double:
            ranking = for_ranking(self.critic).predict(self.online(batch.next_observation))
        next_action = self._one_hot(best_action(ranking, self.schema.actions.restricted_to(batch.next_mask)))
        next_value = (self._by_action(next_values) * next_action).sum(axis=2)
        target: Tensor = batch.reward + batch.discount * next_value
        return target

    def critic_gradient(self, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor]:
        """Backpropagate the quantile loss of the action taken. Returns it, and each row's error.

        With one quantile, that loss is half of Huber's, or error² / 4.
        """
        taken = self._one_hot(batch.action)
        predicted = (self._by_action(self.critic(batch.observation)) * taken).sum(axis=2)
        kappa = 1.0 if self.settings.huber or self.settings.distributional else math.inf
        loss, d_predicted, row_losses = quantile_loss(predicted, target, batch.weight, kappa)
        self.critic.compute_gradient((d_predicted[:, :, None] * taken).reshape(len(target), -1))
        return loss, row_losses if self.settings.distributional else predicted - target

    def _by_action(self, output: Tensor) -> Tensor:
        return output.reshape(len(output), self._quantiles, -1)  # (batch, quantiles, actions)

    def _one_hot(self, action: Tensor) -> Tensor:
        is_taken = action == arange(self.schema.actions.outputs, dtype=action.dtype)
        return is_taken.astype(action.dtype)[:, None, :]  # (batch, 1, actions)

    # The default network

    def _default_critic(self, inputs: int, outputs: int) -> Layer:
        hidden = self.settings.hidden
        if not self.settings.dueling:
            return self._head([inputs, *hidden, outputs])
        trunk_sizes = [inputs, *hidden[:-1]]
        trunk = self._layers([*trunk_sizes, 1]).layers[:-1]  # the hidden layers alone
        value = self._head([trunk_sizes[-1], *hidden[-1:], self._quantiles])
        advantage = self._head([trunk_sizes[-1], *hidden[-1:], outputs])
        return Sequential(*trunk, Dueling(value, advantage))

    def _layers(self, sizes: list[int]) -> MLP:
        return MLP(sizes, self.settings.activation, layer_norm=self.settings.layer_norm)

    def _head(self, sizes: list[int]) -> Layer:
        network = self._layers(sizes)
        if not self.settings.noisy:
            return network
        return Sequential(*network.layers[:-1], NoisyLinear(sizes[-2], sizes[-1], self.settings.weight_noise))


@dataclass(frozen=True)
@defaults(dueling=True, noisy=True, distributional=True, random_actions=0.0, exploration_steps=0)
class RainbowSettings(DQNSettings):
    pass


class Rainbow(DQN):
    """DQN that is double, dueling, noisy and distributional, with 3-step returns and priorities."""

    settings_type = RainbowSettings
    preset_tables = ("off_policy", "rainbow")
    replay_defaults: ClassVar[Mapping[str, Any]] = {"n_step": 3, "prioritized": True}
