"""Deep deterministic policy gradient (Lillicrap et al., 2016), in the form used with hindsight replay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minitensor.backends import recording, selection
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.config.settings import defaults, setting
from minitensor.envs.steps import Steps
from minitensor.functions import concat, full, where, zeros
from minitensor.nn.activations import Tanh
from minitensor.nn.layer import Layer
from minitensor.nn.sequential import MLP, Sequential
from minitensor.policy.policy import Policy
from minitensor.random import randn
from minitensor.rl.agents.agent import Network
from minitensor.rl.agents.metric_critic import MetricCritic
from minitensor.rl.agents.off_policy import ActorCriticSettings, OffPolicyAgent, Transitions, regress
from minitensor.rl.replay.ring import Replay
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(gamma=0.98)
class DDPGSettings(ActorCriticSettings):
    noise: float = setting(0.2, "deviation of the exploration noise, where actions span [-1, 1]", "[0, inf)")
    action_penalty: float = setting(0.02, "weight of the mean squared action in the actor's loss", "[0, inf)")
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
        1.0, "weight of the actor's squared distance from their actions", "[0, inf)"
    )
    q_filter: bool = setting(True, "clone an action only where the critic values it above the actor's")


def ends_in_tanh(layer: Layer, inputs: int) -> bool:
    """Read off a recording of it, so that a custom layer's tanh counts too."""
    with recording.record(selection.current()) as recorded:
        output = layer.predict(zeros((1, inputs)))._view.buffer
    writers = [op.function for op in recorded.ops if op.outputs[0].buffer is output]
    return writers[-1:] == ["tanh"]


class DDPG(OffPolicyAgent):
    """A critic learns Q(s, a), and an actor learns the action that the critic values most.

    `actor` and `critic` are networks, or functions of (inputs, outputs) that make them; by default, MLPs.
    The actor's output goes through a tanh unless it ends in one. The critic's input is the actor's, then
    the action. Without a `replay`, the agent makes a plain `Replay`, which does no relabelling.
    """

    settings_type = DDPGSettings
    settings: DDPGSettings
    metric_names = ("critic_loss", "actor_loss")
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
        self._spaces = observation_space, action_space
        self._has_metric_critic = critic is None and given.critic_embedding > 0
        self.actor = self._network("actor", actor, inputs, actions)
        self.critic = self._make_critic(
            self._metric_critic if self._has_metric_critic else critic, inputs + actions
        )
        self.target_actor = self._follower_of(self.actor, given.polyak)
        self.target_critic = self._follower_of(self.critic, given.polyak)
        averaged = given.acting_polyak > 0  # it smooths out the noise of the latest updates
        self.acting_actor = self._follower_of(self.actor, given.acting_polyak) if averaged else self.actor
        with self._own_context():
            self._adds_tanh = not ends_in_tanh(self.actor, inputs)
        self._policy, self._target_policy = self._squashed(self.actor), self._squashed(self.target_actor)
        self.actor_optimizer = self._adam(self.actor.parameters(), given.actor_lr)
        self.critic_optimizer = self._adam(self.critic.parameters(), given.critic_lr)
        self._act_with(self._squashed(self.acting_actor))

    def _make_critic(self, critic: Network | None, inputs: int) -> Layer:
        return self._network("critic", critic, inputs, 1)

    def _metric_critic(self, *_: int) -> Layer:
        given, inputs = self.settings, self._inputs.width
        states = self._observations.proper.stop or inputs  # with goals alone, they are the state too

        def tower(inputs: int) -> Layer:  # the embedding takes the last hidden layer's place
            sizes = [inputs, *given.hidden[:-1], given.critic_embedding]
            return MLP(sizes, given.activation, layer_norm=given.layer_norm)

        return MetricCritic(states, inputs - states, self._actions.width, tower)

    def _squashed(self, actor: Layer) -> Layer:
        return Sequential(actor, Tanh()) if self._adds_tanh else actor

    def _choose(self, network: Layer, inputs: Tensor, explore: bool) -> Tensor:
        action = network.predict(inputs)
        return (action + self.settings.noise * randn(action.shape)).clip(-1, 1) if explore else action

    def _learn(self, batch: Transitions, actor_too: bool = True) -> tuple[Tensor, ...]:
        critic_loss, errors = self._critic_gradient(batch, self._critic_target(batch))
        if not actor_too:
            self._descend(self.critic_optimizer)
            return errors, critic_loss
        actor_loss = self._actor_gradient(batch.inputs, batch.action)
        self._descend(self.critic_optimizer, self.actor_optimizer)
        return errors, critic_loss, actor_loss

    def _next_value(self, next_inputs: Tensor) -> Tensor:
        """Q'(s', μ'(s'))"""
        next_action = self._target_policy.predict(next_inputs)
        return self.target_critic.predict(concat([next_inputs, next_action], axis=1))

    def _critic_target(self, batch: Transitions) -> Tensor:
        """r + γ · the next value, with no future after a terminal step."""
        reward, bounds, next_value = batch.reward, self._reward_range, self._next_value(batch.next_inputs)
        if self.settings.scale_rewards:  # so that the learning rate and the penalty suit any units
            largest = abs(bounds).max()
            scale = where(largest > 0, largest.clip(1, 10) / largest, 1)
            reward, bounds = reward * scale, bounds * scale
        lowest, highest = bounds / (1 - self.settings.gamma)  # the worst and the best reward for ever
        is_metric = self._has_metric_critic  # never above 0, so it learns Q − highest
        target = reward + batch.discount * (next_value + highest if is_metric else next_value)
        if self.settings.clip_targets:
            target = target.clip(lowest, highest)
        return target - highest if is_metric else target

    def _critic_gradient(self, batch: Transitions, target: Tensor) -> tuple[Tensor, Tensor]:
        """Loss: the mean of (Q(s, a) − target)². Returns it, and each row's error."""
        return regress(self.critic, concat([batch.inputs, batch.action], axis=1), target, batch.weight)

    def _judge(self) -> Layer:
        """The network whose mean output the actor climbs."""
        return self.critic

    def _actor_gradient(self, inputs: Tensor, taken: Tensor | None = None) -> Tensor:
        """Loss: −mean Q(s, μ(s)) + penalty · mean μ(s)². The gradient passes through the critic."""
        penalty, action, critic = self.settings.action_penalty, self._policy(inputs), self._judge()
        q = critic(concat([inputs, action], axis=1))
        d_critic_input = critic.compute_gradient(full(q.shape, -1 / q.size, q.dtype), parameters=False)
        d_action = d_critic_input[:, inputs.shape[1] :] + action * (2 * penalty / action.size)
        loss = penalty * (action * action).mean() - q.mean()
        if self._demonstrations and taken is not None:
            shown = slice(self._own_rows, None)
            cloning, slope = self._cloning(inputs[shown], taken[shown], action[shown], q[shown])
            d_action[shown] += slope
            loss = loss + cloning
        self._policy.compute_gradient(d_action)
        return loss

    def _cloning(self, inputs: Tensor, shown: Tensor, action: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """Loss: weight · the mean of [Q(s, a) > Q(s, μ(s))] |μ(s) − a|² over demonstrations, and its slope.

        The filter lets the actor leave a demonstration once it knows better (Nair et al., 2018).
        """
        gap = action - shown
        if self.settings.q_filter:
            gain = self._judge().predict(concat([inputs, shown], axis=1)) - q
            gap = gap * (gain.mean(axis=1, keepdims=True) > 0)
        weight = self.settings.cloning_weight / len(gap)
        return weight * (gap * gap).sum(), 2 * weight * gap

    def _keep_demonstrations(self, rows: Array) -> None:
        """They have a buffer of their own, so that they are never overwritten."""
        size = self._drawn_slots.shape[1]
        if size < 2:
            raise ValueError("with demonstrations, batch_size must be at least 2 for each rank")
        self._own_rows = min(max(round(size * (1 - self.settings.demo_fraction)), 1), size - 1)
        self._demonstrations = Replay(*self._spaces, capacity=len(rows), n_step=self.replay.n_step)
        self._demonstrations._extend(Steps(rows))
        self._recorded_learn, self._batches_left = Captured(self._learn_from_next_batch, self._backend), 0

    def policy(self) -> Policy:
        return self._policy_of(self.acting_actor, adds_tanh=self._adds_tanh)
