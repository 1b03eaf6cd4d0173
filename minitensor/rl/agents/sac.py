"""Soft actor-critic, with a tuned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from minitensor.config.settings import defaults, setting
from minitensor.functions import concat, exp, full, tanh
from minitensor.nn.distributions import SquashedSample
from minitensor.nn.layer import Layer
from minitensor.parameter import Parameter
from minitensor.policy.policy import Policy
from minitensor.random import randn
from minitensor.rl.agents.agent import Network
from minitensor.rl.agents.off_policy import ActorCriticSettings, OffPolicyAgent, Transitions
from minitensor.rl.agents.twin_critic import TwinCritic
from minitensor.rl.replay.ring import Replay
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(random_actions=0.0, gamma=0.98)
class SACSettings(ActorCriticSettings):
    temperature: float = setting(0.2, "the entropy's weight α at the start", "(0, inf)")
    temperature_lr: float = setting(1e-3, "Adam's learning rate for log α; 0 keeps it fixed", "[0, inf)")
    target_entropy: float = setting(-1.0, "what α is tuned for, per dimension of the action", "(-inf, inf)")


class SAC(OffPolicyAgent):
    """A stochastic actor maximises the return plus α times its entropy, as two critics judge it.

    The actor gives the means of a Gaussian, then their log deviations; a tanh follows. A `critic` must be a
    function, which is called twice.
    """

    settings_type = SACSettings
    settings: SACSettings
    metric_names = ("critic_loss", "actor_loss", "entropy", "temperature")
    action_spaces = ("Box",)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        replay: Replay | None = None,
        *,
        actor: Network | None = None,
        critic: Network | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, replay, seed, settings)
        given, inputs, actions = self.settings, self._inputs.width, self._actions.width
        self.actor = self._network("actor", actor, inputs, 2 * actions)
        self.critic = TwinCritic(
            critic, lambda network: self._network("critic", network, inputs + actions, 1)
        )
        self.target_critic = self._follower_of(self.critic, given.polyak)
        self.log_temperature = Parameter(math.log(given.temperature))
        self.actor_optimizer = self._adam(self.actor.parameters(), given.actor_lr)
        self.critic_optimizer = self._adam(self.critic.parameters(), given.critic_lr)
        self.temperature_optimizer = self._adam([self.log_temperature], given.temperature_lr)
        self._act_with(self.actor)

    def _sample(self, output: Tensor) -> SquashedSample:
        return SquashedSample(output, randn(len(output), self._actions.width, dtype=output.dtype))

    def _choose(self, network: Layer, inputs: Tensor, explore: bool) -> Tensor:
        output = network.predict(inputs)
        return self._sample(output).action if explore else tanh(output[:, : self._actions.width])

    def _learn(self, batch: Transitions, actor_too: bool = True) -> tuple[Tensor, ...]:
        temperature = exp(self.log_temperature)
        critic_loss, errors = self._critic_gradient(batch, temperature)
        if not actor_too:
            self._descend(self.critic_optimizer)
            return errors, critic_loss
        actor_loss, entropy = self._actor_gradient(batch.inputs, temperature)
        # Loss: log α · (entropy − target), so α rises while the entropy is too low.
        self.log_temperature.grad += entropy - self.settings.target_entropy * self._actions.width
        self._descend(self.critic_optimizer, self.actor_optimizer, self.temperature_optimizer)
        return errors, critic_loss, actor_loss, entropy, temperature

    def _critic_gradient(self, batch: Transitions, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Both critics learn r + γ (min Q'(s', a') − α log π(a' | s')), where a' is drawn from π."""
        drawn = self._sample(self.actor.predict(batch.next_inputs))
        next_value = self.target_critic.predict(concat([batch.next_inputs, drawn.action], axis=1))
        target = batch.reward + batch.discount * (next_value - temperature * drawn.log_prob)
        return self.critic.regress(concat([batch.inputs, batch.action], axis=1), target, batch.weight)

    def _actor_gradient(self, inputs: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Loss: the mean of α log π(a | s) − min Q(s, a), where a is drawn from π. Also gives the entropy."""
        drawn, count = self._sample(self.actor(inputs)), len(inputs)
        q = self.critic(concat([inputs, drawn.action], axis=1))
        d_critic_input = self.critic.compute_gradient(full(q.shape, -1 / count, q.dtype), parameters=False)
        self.actor.compute_gradient(drawn.gradient(d_critic_input[:, inputs.shape[1] :], temperature / count))
        entropy = -drawn.log_prob.mean()
        return -temperature * entropy - q.mean(), entropy

    def policy(self) -> Policy:
        return self._policy_of(self.actor, readout=(1, 0), adds_tanh=True)
