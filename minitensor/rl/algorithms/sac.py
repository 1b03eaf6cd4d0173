"""Soft actor-critic, with a tuned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from minitensor.config.settings import defaults, setting
from minitensor.functions import exp, tanh
from minitensor.nn.distributions import SquashedSample
from minitensor.nn.layer import Layer
from minitensor.parameter import Parameter
from minitensor.random import randn
from minitensor.rl.actor import Actor
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.networks import Network, TwinCritic, action_gradient, evaluation_mode, join
from minitensor.rl.off_policy import ActorCriticSettings, OffPolicyAgent
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(random_actions=0.0, gamma=0.98)
class SACSettings(ActorCriticSettings):
    temperature: float = setting(0.2, "the entropy's weight α at the start", "(0, inf)")
    temperature_lr: float = setting(
        1e-3, "Adam's learning rate for log α; 0 keeps it fixed", "[0, inf)", tunable=True
    )
    target_entropy: float = setting(
        -1.0, "what α is tuned for, per dimension of the action", "(-inf, inf)", tunable=True
    )


def sample(output: Tensor) -> SquashedSample:
    """An action from π, given the actor's output: the means, and then the log deviations."""
    return SquashedSample(output, randn(len(output), output.shape[1] // 2, dtype=output.dtype))


class SquashedGaussianActor(Actor):
    """The tanh of a Gaussian's draw while it explores, and else of its mean."""

    def choose(self, observation: Tensor, explore: bool) -> Tensor:
        output = self.network.predict(observation)
        return (
            SquashedSample(output, self.noise(len(output))).action
            if explore
            else tanh(output[:, : self.actions.width])
        )


class SAC(OffPolicyAgent):
    """A stochastic actor maximises the return plus α times its entropy, as two critics judge it.

    The actor gives the means of a Gaussian, then their log deviations; a tanh follows. A `critic` must be a
    function, which is called twice.
    """

    settings_type: ClassVar[type[SACSettings]] = SACSettings
    metric_names: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss", "entropy", "temperature")
    action_spaces = ("Box",)
    preset_tables: ClassVar[tuple[str, ...]] = ("off_policy", "sac")
    squashes_actions = True
    critic: Any

    def build(self, actor: Network | None = None, critic: Network | None = None) -> None:
        self.actor = self.network("actor", actor, self.input_size, 2 * self.action_size)
        self.critic = self.make_critic(critic)
        self.target_critic = self.make_target(self.critic)
        self.log_temperature = Parameter(math.log(self.settings.temperature))
        self.actor_optimizer = self.adam(self.actor.parameters(), "actor_lr")
        self.critic_optimizer = self.adam(self.critic.parameters(), "critic_lr")
        self.temperature_optimizer = self.adam([self.log_temperature], "temperature_lr")

    def make_critic(self, critic: Network | None) -> Layer:
        inputs = self.input_size + self.action_size
        return TwinCritic(
            self.network("critic", critic, inputs, 1), self.network("critic", critic, inputs, 1)
        )

    def make_actor(self) -> Actor:
        return SquashedGaussianActor(self, self.actor)

    def learn(self, batch: Batch) -> Losses:
        temperature = exp(self.log_temperature)
        critic_loss, errors = self.critic_gradient(batch, temperature)
        self.prioritize(errors)
        if not batch.actor_is_due:
            self.apply_gradients(self.critic_optimizer)
            return {"critic_loss": critic_loss}
        actor_loss, entropy = self.actor_gradient(batch, temperature)

        # The temperature's loss is log α · (entropy − target), so α rises while the entropy is too low.
        self.log_temperature.grad += entropy - self.settings.target_entropy * self.action_size

        self.apply_gradients(self.critic_optimizer, self.actor_optimizer, self.temperature_optimizer)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "entropy": entropy,
            "temperature": temperature,
        }

    def critic_gradient(self, batch: Batch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Both critics regress on y = r + γ (min Q'(s', a') − α log π(a' | s')), with a' drawn from π."""
        drawn = sample(self.actor.predict(self.online(batch.next_observation)))
        next_value = self.target_critic.predict(join(batch.next_observation, drawn.action))
        target = batch.reward + batch.discount * (next_value - temperature * drawn.log_prob)
        loss, errors = self.critic.regress(join(batch.observation, batch.action), target, batch.weight)
        return loss, errors

    def actor_gradient(self, batch: Batch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Backpropagate the mean of α log π(a | s) − min Q(s, a). Returns that loss, and the entropy."""
        drawn = sample(self.actor(batch.observation))
        with evaluation_mode():  # a BatchNorm's batch mean would cancel a change that all the actions share
            value = self.critic(join(batch.observation, drawn.action))
            d_action = action_gradient(self.critic, value, self.action_size)
        self.actor.compute_gradient(drawn.gradient(d_action, temperature / len(value)))
        entropy = -drawn.log_prob.mean()
        return -temperature * entropy - value.mean(), entropy
