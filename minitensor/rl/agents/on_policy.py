"""What agents that learn from their latest steps share: a stochastic actor, a critic, and advantages."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.config.settings import defaults, setting
from minitensor.envs.steps import Steps
from minitensor.functions import concat, empty, full, sqrt, zeros
from minitensor.nn.distributions import Categorical, Gaussian
from minitensor.nn.layer import Layer
from minitensor.nn.linear import Linear
from minitensor.nn.losses import MSELoss
from minitensor.nn.sequential import MLP, Sequential
from minitensor.optim.optimizer import Optimizer
from minitensor.parameter import Parameter
from minitensor.policy.policy import Policy
from minitensor.random import drawing_from
from minitensor.rl.agents.advantages import advantages
from minitensor.rl.agents.agent import Agent, AgentSettings, Network
from minitensor.spaces.actions import ChoiceActions
from minitensor.spaces.normalizer import Normalizer
from minitensor.tensor import Tensor

_LEAST_RETURN_STD = 1e-6


@dataclass(frozen=True)
@defaults(hidden=(64, 64), min_std=0.01)
class OnPolicySettings(AgentSettings):
    rollout: int = setting(2048, "steps for each update, over all the copies of the environment", 1)
    gae_lambda: float = setting(
        0.95, "0 trusts the critic after one step, and 1 only where it must", "[0, 1]"
    )
    normalize_advantages: bool = setting(
        True, "scale advantages by their rollout's statistics, not the returns'"
    )
    entropy_bonus: float = setting(0.0, "weight of the policy's entropy in the actor's objective", "[0, inf)")
    initial_std: float = setting(
        0.6, "deviation of Box actions at first, where they span [-1, 1]", "(0, inf)"
    )
    critic_lr: float = setting(1e-3, "Adam's learning rate for the critic", "[0, inf)")
    max_grad_norm: float = setting(0.5, "a network's gradient is shortened to this if longer", "(0, inf)")


@dataclass(frozen=True)
class MinibatchSettings(OnPolicySettings):
    epochs: int = setting(10, "passes over each rollout, in shuffled batches", 1)
    batch_size: int = setting(128, "steps in one gradient step", 1)


class Rollout(NamedTuple):
    """Steps that are ready to learn from, each part (steps, width)."""

    inputs: Tensor
    action: Tensor
    log_prob: Tensor  # of the action, before this update
    advantage: Tensor
    target: Tensor  # for the critic, in units of the returns' running deviation


class LogStd(Layer):
    """Appends a learnt log deviation for each mean, the same in every state."""

    def __init__(self, width: int, std: float) -> None:
        self.log_std = Parameter(np.full(width, math.log(std)))

    def forward(self, x: Tensor) -> Tensor:
        return concat([x, full(x.shape, self.log_std, x.dtype)], axis=1)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        self.log_std.grad += dy[:, self.log_std.size :].sum(axis=0)
        return dy[:, : self.log_std.size]

    def tangent(self, dx: Tensor, moves: Mapping[int, Tensor]) -> Tensor:
        return concat([dx, full(dx.shape, moves[id(self.log_std)], dx.dtype)], axis=1)


class OnPolicyAgent(Agent):
    """`actor` and `critic` are networks, or functions of (inputs, outputs) that make them; by default, MLPs.

    The actor gives a Gaussian's means for Box actions, which are then clipped, and else a score for each
    choice. The critic gives a state's value.
    """

    settings_type: ClassVar[type[OnPolicySettings]]
    settings: OnPolicySettings
    metric_names: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss", "entropy")
    action_spaces = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        actor: Network | None = None,
        critic: Network | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, seed, settings)
        given, inputs, actions = self.settings, self._inputs.width, self._actions
        self._greedy = self._network(
            "actor", self._undecided if actor is None else actor, inputs, actions.outputs
        )
        is_box = not isinstance(actions, ChoiceActions)
        self.actor = (
            Sequential(self._greedy, LogStd(actions.width, given.initial_std)) if is_box else self._greedy
        )
        self.critic = self._network("critic", critic, inputs, 1)
        if set(map(id, self.actor.parameters())) & set(map(id, self.critic.parameters())):
            raise ValueError(
                "the actor and the critic must not share layers: each has an optimiser of its own"
            )
        self._returns = Normalizer(1, _LEAST_RETURN_STD)  # so that the critic suits rewards in any units
        steps = self._shard.part("rollout", given.rollout)
        self._rows, self._filled = empty((steps, self._columns.width)), 0
        self._chosen = np.zeros((0, actions.width), np.float32)
        self._rollout = Rollout(*(empty((steps, width)) for width in (inputs, actions.width, 1, 1, 1)))
        self._next_batch = zeros((), "int64")
        self._recorded_prepare = Captured(self._prepare, self._backend)
        self._recorded_step = Captured(self._step, self._backend)
        self._make_optimizers()
        self._act_with(self.actor)

    def _mlp(self, inputs: int, outputs: int) -> MLP:
        """With weights of variance 1 / inputs, so that the signal fades less from layer to layer."""
        network = super()._mlp(inputs, outputs)
        for layer in network:
            if isinstance(layer, Linear):
                layer.weight[...], layer.bias[...] = layer.weight * 3**0.5, 0
        return network

    def _undecided(self, inputs: int, outputs: int) -> Layer:
        """An actor that at first does the same in every state."""
        network = self._mlp(inputs, outputs)
        network[-1].parameters()[0][...] *= 0.01
        return network

    # What an algorithm defines, and the parts that it has for that

    @abstractmethod
    def _make_optimizers(self) -> None: ...

    @abstractmethod
    def _learn(self) -> None:
        """Learn from the rollout, by `_on_rollout` and `_in_batches`, and fill in `_metrics`."""

    def _distribution(self, output: Tensor) -> Any:
        actions = self._actions
        return Categorical(actions.scores(output)) if isinstance(actions, ChoiceActions) else Gaussian(output)

    def _critic_gradient(self, batch: Rollout) -> None:
        """Loss: the mean of (V(s) − target)²."""
        loss = MSELoss()
        self._metrics[0] = loss(self.critic(batch.inputs), batch.target)
        self.critic.compute_gradient(loss.compute_gradient())

    def _actor_gradient(self, batch: Rollout) -> None:
        """Loss: −mean objective − bonus · mean entropy."""
        policy, count = self._distribution(self.actor(batch.inputs)), len(batch.inputs)
        objective, slope = self._objective(policy.log_prob(batch.action), batch)
        bonus, entropy = self.settings.entropy_bonus, policy.entropy().mean()
        self.actor.compute_gradient(policy.gradient(batch.action, slope * (-1 / count), -bonus / count))
        self._metrics[1], self._metrics[2] = -objective.mean() - bonus * entropy, entropy

    def _estimate(
        self, errors: Tensor, goes_on: Tensor, longest: int, log_prob: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What each value lacks, and each action's advantage, for these `rows` of the rollout. Here, GAE."""
        advantage = advantages(errors, goes_on, self.settings.gamma * self.settings.gae_lambda, longest)
        return advantage, advantage

    def _objective(self, log_prob: Tensor, batch: Rollout) -> tuple[Tensor, Tensor]:
        """What the actor maximises at each step, and its slope in log π(a | s). Here, A log π."""
        return batch.advantage * log_prob, batch.advantage

    def _critic_step(self, batch: Rollout) -> None:
        self._critic_gradient(batch)
        self._descend(self.critic_optimizer, max_norm=self.settings.max_grad_norm)

    def _actor_step(self, batch: Rollout) -> None:
        self._actor_gradient(batch)
        self._descend(self.actor_optimizer, max_norm=self.settings.max_grad_norm)

    def _both_steps(self, batch: Rollout) -> None:
        self._actor_gradient(batch)
        self._critic_gradient(batch)
        self._descend(self.actor_optimizer, self.critic_optimizer, max_norm=self.settings.max_grad_norm)

    def _on_rollout(self, learn: Callable[[Rollout], None]) -> None:
        self._recorded_step(learn, None)

    def _in_batches(self, learn: Callable[[Rollout], None], epochs: int, most: int) -> None:
        """Batches are of one size, so a few steps may come twice in a pass; none is left out."""
        steps, batches = len(self._rows), math.ceil(self.settings.rollout / most)
        size = math.ceil(steps / batches)
        random = np.random.default_rng([int(self._stream.numpy()[0]) % 2**64, self.updates])
        order = np.array([np.resize(random.permutation(steps), batches * size) for _ in range(epochs)])
        self._next_batch[...] = 0
        self._recorded_step.repeat(epochs * batches, learn, order.reshape(-1, size))  # type: ignore[arg-type]

    def _step(self, learn: Callable[[Rollout], None], order: Tensor | None) -> None:
        batch = self._rollout
        if order is not None:
            rows = order[self._next_batch]
            batch = Rollout(*(part[rows] for part in batch))
            self._next_batch += 1
        with drawing_from(self._stream):
            learn(batch)

    # The protocol

    def _choose(self, network: Layer, inputs: Tensor, explore: bool) -> Tensor:
        output = network.predict(inputs)
        if not explore:
            return self._actions.best(output[:, : self._actions.outputs])
        action: Tensor = self._distribution(output).sample()
        return action

    def _recall_draws(self, actions: Array) -> None:
        """A Gaussian's draw is clipped on its way out, but its probability is that of the draw itself."""
        codec = self._actions
        for action, draw in (
            zip(actions, self._chosen, strict=True) if len(actions) == len(self._chosen) else ()
        ):
            if np.array_equal(action, codec.encode(codec.decode(draw)).astype(np.float32)):
                action[...] = draw

    def _store(self, steps: Steps) -> None:
        filled = self._filled + len(steps.rows)
        if filled > len(self._rows):
            raise RuntimeError(
                f"the rollout of {len(self._rows):,} steps is full: call update() after each step. It learns "
                "only when a rollout is complete"
            )
        self._rows[self._filled : filled], self._filled = steps.rows, filled

    def update(self) -> dict[str, float]:
        """If a rollout is complete, learn from it and return the losses. Until then it does nothing."""
        if self._filled < len(self._rows):
            return {}
        self._decay_learning_rates()
        copies = self._rows[:, self._columns.copy].numpy().astype(np.int64)
        longest = int(np.bincount(copies).max())
        by_copy = np.argsort(
            copies.astype(np.min_scalar_type(copies.max())), kind="stable"
        )  # small sorts fast
        self._recorded_prepare(by_copy, min(1 << (longest - 1).bit_length(), len(copies)))  # type: ignore[arg-type]
        self._learn()
        self._filled, self.updates = 0, self.updates + 1
        return self._checked(self._metrics.tolist())

    def _prepare(self, by_copy: Tensor, longest: int) -> None:
        """The weights have not changed since the steps were taken, so values and log π can wait until now.

        The normaliser moves first, so that the update starts from the policy that it is to improve.
        """
        given, columns, returns, rows = self.settings, self._columns, self._returns, self._rows[by_copy]
        if given.normalize_inputs:
            self._inputs.update(rows[:, columns.state], self._shard.moments)
        inputs, next_inputs = (self._inputs(rows[:, part]) for part in (columns.state, columns.next_state))
        reward, terminated, truncated, _, begins, copy = (
            part[:, None] for part in rows[:, columns.scalars].T
        )
        unit = (returns.count > 0) / returns.scale  # until it has seen a return, the critic says 0
        value, next_value = (self.critic.predict(x) * unit + returns.shift for x in (inputs, next_inputs))

        errors = reward + given.gamma * (1 - terminated) * next_value - value
        goes_on = (copy[1:] == copy[:-1]) * (begins[1:] + terminated[:-1] + truncated[:-1] == 0)
        action = rows[:, columns.action]
        log_prob = self._distribution(self.actor.predict(inputs)).log_prob(action)
        correction, advantage = self._estimate(errors, goes_on, longest, log_prob, by_copy)
        target = value + correction
        returns.update(target, self._shard.moments)
        if given.normalize_advantages and given.rollout > 1:
            _, mean, variance = self._shard.moments(len(rows), advantage.mean(), advantage.var())
            advantage = (advantage - mean) / (sqrt(variance) + 1e-8)
        else:
            advantage = advantage * returns.scale
        for kept, part in zip(
            self._rollout, (inputs, action, log_prob, advantage, returns(target)), strict=True
        ):
            kept[...] = part

    def policy(self) -> Policy:
        return self._policy_of(self._greedy)

    def _tensors(self) -> dict[str, Tensor]:
        return super()._tensors() | state.prefixed("returns", self._returns.tensors())

    def _checkpoint(self) -> state.StateDict:
        return state.prefixed("agent", self.state_dict()) | {"rollout": self._rows[: self._filled].numpy()}

    def _restore(self, arrays: state.StateDict) -> None:
        self.load_state_dict(state.under("agent", arrays))
        self._filled = len(arrays["rollout"])
        state.restore({"rollout": self._rows[: self._filled]}, {"rollout": arrays["rollout"]})
