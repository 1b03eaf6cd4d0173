"""Deep deterministic policy gradient (Lillicrap et al., 2016), in the form used with hindsight replay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from minitensor.config.settings import defaults, setting
from minitensor.functions import where
from minitensor.nn.activations import Tanh
from minitensor.nn.layer import Layer
from minitensor.nn.sequential import MLP, Sequential
from minitensor.rl.actor import Actor
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.losses import regress
from minitensor.rl.networks import (
    DistanceCritic,
    Network,
    action_gradient,
    ends_in_tanh,
    evaluation_mode,
    join,
)
from minitensor.rl.off_policy import ActorCriticSettings, OffPolicyAgent
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(gamma=0.98)
class DDPGSettings(ActorCriticSettings):
    noise: float = setting(
        0.2, "deviation of the exploration noise, where actions span [-1, 1]", "[0, inf)", tunable=True
    )
    action_penalty: float = setting(
        0.02, "weight of the mean squared action in the actor's loss", "[0, inf)", tunable=True
    )
    acting_polyak: float = setting(
        0.0, "if not 0, act with an average of past actors, which keeps this share at each move", "[0, 1)"
    )
    critic_embedding: int = setting(
        0, "if not 0, the critic is a distance between two embeddings this wide", 0
    )
    clip_targets: bool = setting(True, "keep the critic's targets within the returns that the rewards allow")
    scale_rewards: bool = setting(True, "rescale rewards whose largest size is below 1 or above 10")
    demo_fraction: float = setting(
        0.25, "share of each batch that comes from demonstrations, if any", "(0, 1)"
    )
    cloning_weight: float = setting(
        1.0, "weight of the actor's squared distance from their actions", "[0, inf)", tunable=True
    )
    q_filter: bool = setting(True, "clone an action only where the critic values it above the actor's")


class NoisyActor(Actor):
    """μ(s), plus Gaussian noise while it explores."""

    def choose(self, observation: Tensor, explore: bool) -> Tensor:
        action = self.network.predict(observation)
        if explore:
            action = (action + self.settings.noise * self.noise(len(action))).clip(-1, 1)
        return action


class DDPG(OffPolicyAgent):
    """A critic learns Q(s, a), and an actor learns the action that the critic values most.

    `actor` and `critic` are networks, or functions of (inputs, outputs) that make them; by default, MLPs.
    The actor's output goes through a tanh unless it ends in one. The critic's input is the actor's, then
    the action. Without a `replay`, the agent makes a plain `Replay`, which does no relabelling.
    """

    settings_type: ClassVar[type[DDPGSettings]] = DDPGSettings
    metric_names: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss")
    action_spaces = ("Box",)
    preset_tables = ("off_policy", "ddpg")
    squashes_actions = True

    def build(self, actor: Network | None = None, critic: Network | None = None) -> None:
        self._critic_is_distance = critic is None and self.settings.critic_embedding > 0
        self.actor = self.network("actor", actor, self.input_size, self.action_size)
        self.critic = self.make_critic(self._distance_critic if self._critic_is_distance else critic)
        self.target_actor = self.make_target(self.actor)
        self.target_critic = self.make_target(self.critic)
        self.acting_actor = self.actor
        if self.settings.acting_polyak > 0:  # an average smooths out the noise of the latest updates
            self.acting_actor = self.make_target(self.actor, "acting_polyak")
        self.actor_optimizer = self.adam(self.actor.parameters(), "actor_lr")
        self.critic_optimizer = self.adam(self.critic.parameters(), "critic_lr")

        self._needs_tanh = not ends_in_tanh(self.actor, self.input_size)
        self._mu = self._squashed(self.actor)
        self._target_mu = self._squashed(self.target_actor)

    def make_critic(self, critic: Network | None) -> Layer:
        return self.network("critic", critic, self.input_size + self.action_size, 1)

    def make_actor(self) -> Actor:
        return NoisyActor(self, self._squashed(self.acting_actor))

    def learn(self, batch: Batch) -> Losses:
        critic_loss, errors = self.critic_gradient(batch, self.critic_target(batch))
        self.prioritize(errors)
        if not batch.actor_is_due:
            self.apply_gradients(self.critic_optimizer)
            return {"critic_loss": critic_loss}
        actor_loss = self.actor_gradient(batch)
        self.apply_gradients(self.critic_optimizer, self.actor_optimizer)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    # The critic regresses on y = r + γ Q'(s', μ'(s')).

    def next_value(self, next_observation: Tensor) -> Tensor:
        next_action = self._target_mu.predict(next_observation)
        return self.target_critic.predict(join(next_observation, next_action))

    def critic_target(self, batch: Batch) -> Tensor:
        next_value = self.next_value(batch.next_observation)
        reward, reward_range = self._scaled_rewards(batch.reward)
        lowest, highest = reward_range / (1 - self.settings.gamma)  # the worst and the best reward for ever
        if self._critic_is_distance:  # it is never above 0, so it learns Q − highest
            next_value = next_value + highest
        target: Tensor = reward + batch.discount * next_value
        if self.settings.clip_targets:
            target = target.clip(lowest, highest)
        return target - highest if self._critic_is_distance else target

    def critic_gradient(self, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor]:
        """Backpropagate the mean of (Q(s, a) − y)². Returns that loss, and each row's error."""
        return regress(self.critic, join(batch.observation, batch.action), target, batch.weight)

    # The actor climbs Q(s, μ(s)). The gradient passes through the critic and leaves it unchanged.

    def actors_critic(self) -> Layer:
        """The network whose mean output the actor climbs."""
        return self.critic

    def actor_gradient(self, batch: Batch) -> Tensor:
        """Backpropagate −mean Q(s, μ(s)) + penalty · mean μ(s)². Returns that loss."""
        critic = self.actors_critic()
        penalty = self.settings.action_penalty
        action = self._mu(batch.observation)
        with evaluation_mode():  # a BatchNorm's batch mean would cancel a change that all the actions share
            value = critic(join(batch.observation, action))
            d_action = action_gradient(critic, value, self.action_size)
        loss: Tensor = penalty * (action * action).mean() - value.mean()
        d_action = d_action + action * (2 * penalty / action.size)
        if self.has_demonstrations:
            cloning_loss, d_cloning = self._cloning(batch, action, value)
            loss = loss + cloning_loss
            d_action[self.own_rows :] += d_cloning
        self._mu.compute_gradient(d_action)
        return loss

    # Options

    def _squashed(self, actor: Layer) -> Layer:
        return Sequential(actor, Tanh()) if self._needs_tanh else actor

    def _scaled_rewards(self, reward: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards and their range, scaled so that the learning rate and the penalty suit any units."""
        if not self.settings.scale_rewards:
            return reward, self.reward_range
        largest = abs(self.reward_range).max()
        scale = where(largest > 0, largest.clip(1, 10) / largest, 1)
        return reward * scale, self.reward_range * scale

    def _distance_critic(self, inputs: int, outputs: int) -> Layer:
        def make_encoder(width: int) -> Layer:
            # The embedding takes the last hidden layer's place.
            hidden = self.settings.critic_hidden or self.settings.hidden
            sizes = [width, *hidden[:-1], self.settings.critic_embedding]
            return MLP(sizes, self.settings.activation, layer_norm=self.settings.layer_norm)

        # An observation that is only goals is the state too.
        states = self.input_size - self.input_normalizer.goal_width or self.input_size
        return DistanceCritic(states, self.input_size - states, self.action_size, make_encoder)

    def _keep_demonstrations(self, steps: Steps) -> None:
        self._mix_in(steps, self.settings.demo_fraction)

    def _cloning(self, batch: Batch, action: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """weight · the mean of [Q(s, a) > Q(s, μ(s))] ‖μ(s) − a‖² over demonstrations, and its gradient.

        The Q-filter lets the actor leave a demonstration once it knows better (Nair et al., 2018).
        """
        shown = slice(self.own_rows, None)
        gap = action[shown] - batch.action[shown]
        if self.settings.q_filter:
            shown_value = self.actors_critic().predict(join(batch.observation[shown], batch.action[shown]))
            gap = gap * ((shown_value - value[shown]).mean(axis=1, keepdims=True) > 0)
        weight = self.settings.cloning_weight / len(gap)
        return weight * (gap * gap).sum(), 2 * weight * gap
