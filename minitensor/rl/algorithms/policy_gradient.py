"""What the built-in on-policy agents share: a stochastic actor, a critic, and advantages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from minitensor import state
from minitensor.config.settings import setting
from minitensor.functions import concat, sqrt
from minitensor.nn.distributions import Categorical, Gaussian, Mixed
from minitensor.nn.layer import Layer
from minitensor.nn.losses import MSELoss
from minitensor.nn.sequential import Sequential
from minitensor.optim.optimizer import Optimizer
from minitensor.rl.actor import Actor, Choice
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.losses import gae
from minitensor.rl.networks import LogStd, Network, share_parameters
from minitensor.rl.on_policy import OnPolicyAgent, OnPolicySettings
from minitensor.spaces.actions import Actions
from minitensor.spaces.normalizer import Normalizer
from minitensor.tensor import Tensor

_LEAST_RETURN_STD = 1e-6


@dataclass(frozen=True)
class PolicyGradientSettings(OnPolicySettings):
    gae_lambda: float = setting(
        0.95, "0 trusts the critic after one step, and 1 only where it must", "[0, 1]", tunable=True
    )
    normalize_advantages: bool = setting(
        True, "scale advantages by their rollout's statistics, not the returns'"
    )
    entropy_bonus: float = setting(
        0.0, "weight of the policy's entropy in the actor's objective", "[0, inf)", tunable=True
    )
    initial_std: float = setting(
        0.6, "deviation of Box actions at first, where they span [-1, 1]", "(0, inf)"
    )
    critic_lr: float = setting(1e-3, "Adam's learning rate for the critic", "[0, inf)", tunable=True)
    critic_weight: float = setting(0.5, "weight of the critic's loss in the encoders'", "[0, inf)")
    max_grad_norm: float = setting(
        0.5, "a network's gradient is shortened to this if longer", "(0, inf)", tunable=True
    )


@dataclass(frozen=True)
class MinibatchSettings(PolicyGradientSettings):
    epochs: int = setting(10, "passes over each rollout, in shuffled batches", 1)
    batch_size: int = setting(128, "steps in one gradient step", 1)


def distribution(actions: Actions, output: Tensor) -> Any:
    """π(· | s), from the actor's output: any means, any choices' scores, and the means' log stds."""
    if actions.choices is None:
        return Gaussian(output)
    means = actions.box_width
    categorical = Categorical(actions.choices.scores(output[:, means : actions.outputs]))
    if not means:
        return categorical
    return Mixed(Gaussian(concat([output[:, :means], output[:, -means:]], axis=1)), categorical)


class StochasticActor(Actor):
    """Draws from π while it explores, and else takes the likeliest action. It offers the extra `log_prob`."""

    def choose(self, observation: Tensor, explore: bool) -> Choice:
        output = self.network.predict(observation)
        if not explore:
            return self.actions.best(output[:, : self.actions.outputs])
        policy = distribution(self.actions, output)
        action = policy.sample()
        return action, {"log_prob": policy.log_prob(action)}


class PolicyGradient(OnPolicyAgent):
    """`actor` and `critic` are networks, or functions of (inputs, outputs) that make them; by default, MLPs.

    The actor gives a Gaussian's means for Box actions, which are then clipped, and else a score for each
    choice. The critic gives a state's value.
    """

    settings_type: ClassVar[type[PolicyGradientSettings]] = PolicyGradientSettings
    metric_names: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss", "entropy")
    action_spaces = (*OnPolicyAgent.action_spaces, "Dict", "Tuple")
    actor_optimizer: Optimizer

    def build(self, actor: Network | None = None, critic: Network | None = None) -> None:
        actor = self._near_uniform_actor if actor is None else actor
        self.actor = self.network("actor", actor, self.input_size, self.schema.actions.outputs)
        if means := self.schema.actions.box_width:
            self.actor = Sequential(self.actor, LogStd(means, self.settings.initial_std))
        self.critic = self.network("critic", critic, self.input_size, 1)
        if share_parameters(self.actor, self.critic):
            raise ValueError(
                "the actor and the critic must not share layers: each has an optimiser of its own"
            )
        # The critic learns normalised returns, so that it suits rewards in any units.
        self.return_normalizer = Normalizer(1, _LEAST_RETURN_STD)
        self.build_actor_optimizer()
        self.critic_optimizer = self.adam(self.critic.parameters(), "critic_lr", **self.adam_options)

    def build_actor_optimizer(self) -> None:
        self.actor_optimizer = self.adam(self.actor.parameters(), "actor_lr", **self.adam_options)

    def encoder_weight(self, network: Layer, inputs: Tensor) -> float:
        return self.settings.critic_weight if network is self.critic else 1.0

    def named_tensors(self) -> dict[str, Tensor]:
        return super().named_tensors() | state.prefixed("returns", self.return_normalizer.tensors())

    def _near_uniform_actor(self, inputs: int, outputs: int) -> Layer:
        """Its last layer starts small, so that at first it does the same in every state."""
        network = self.mlp(inputs, outputs)
        network[-1].parameters()[0][...] *= 0.01
        return network

    def make_actor(self) -> Actor:
        return StochasticActor(self, self.actor)

    def distribution(self, output: Tensor, batch: Batch) -> Any:
        """π(· | s) for a batch, from the actor's output. A masked action has probability 0."""
        return distribution(self.schema.actions.restricted_to(batch.mask), output)

    def prepare(self, steps: Batch) -> Batch:
        """The weights have not changed since the steps were taken, so V and log π can wait until now."""
        value = self.predict_value(steps.observation)
        next_value = self.predict_value(steps.next_observation)
        errors = steps.reward + self.settings.gamma * (1 - steps.terminated) * next_value - value
        log_prob = self.distribution(self.actor.predict(steps.observation), steps).log_prob(steps.action)
        correction, advantage = self.estimate_advantages(steps, errors, log_prob)

        target = value + correction
        self.return_normalizer.update(target, self.shard.moments)
        return Batch(
            observation=steps.observation,
            action=steps.action,
            log_prob=log_prob,
            advantage=self._normalized(advantage),
            target=self.return_normalizer(target),
        )

    def predict_value(self, observation: Tensor) -> Tensor:
        """V(s), in the rewards' units. It is 0 until a return has been seen."""
        deviation = (self.return_normalizer.count > 0) / self.return_normalizer.scale
        return self.critic.predict(observation) * deviation + self.return_normalizer.shift

    def estimate_advantages(self, steps: Batch, errors: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """From TD errors: the critic's targets minus its values, and the advantages. With GAE they agree."""
        advantage = gae(errors, steps.goes_on, self.settings.gamma * self.settings.gae_lambda, steps.longest)
        return advantage, advantage

    def _normalized(self, advantage: Tensor) -> Tensor:
        if not self.settings.normalize_advantages or self.settings.rollout == 1:
            return advantage * self.return_normalizer.scale
        _, mean, variance = self.shard.moments(len(advantage), advantage.mean(), advantage.var())
        return (advantage - mean) / (sqrt(variance) + 1e-8)

    def learn(self, batch: Batch) -> Losses:
        losses = self.actor_gradient(batch) | self.critic_gradient(batch)
        self.apply_gradients(
            self.actor_optimizer, self.critic_optimizer, max_norm=self.settings.max_grad_norm
        )
        return losses

    def learn_critic(self, batch: Batch) -> Losses:
        losses = self.critic_gradient(batch)
        self.apply_gradients(self.critic_optimizer, max_norm=self.settings.max_grad_norm)
        return losses

    def objective(self, log_prob: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the actor maximises at each step, and its derivative by log π(a | s). Here it is A log π."""
        return batch.advantage * log_prob, batch.advantage

    def actor_gradient(self, batch: Batch) -> Losses:
        """Backpropagate −mean objective − bonus · mean entropy."""
        bonus = self.settings.entropy_bonus
        policy = self.distribution(self.actor(batch.observation), batch)
        objective, d_log_prob = self.objective(policy.log_prob(batch.action), batch)
        entropy = policy.entropy().mean()
        count = len(objective)
        self.actor.compute_gradient(policy.gradient(batch.action, d_log_prob * (-1 / count), -bonus / count))
        return {"actor_loss": -objective.mean() - bonus * entropy, "entropy": entropy}

    def critic_gradient(self, batch: Batch) -> Losses:
        """Backpropagate the mean of (V(s) − target)²."""
        mse = MSELoss()
        loss = mse(self.critic(batch.observation), batch.target)
        self.critic.compute_gradient(mse.compute_gradient())
        return {"critic_loss": loss}
