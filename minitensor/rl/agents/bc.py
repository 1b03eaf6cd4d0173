"""Behaviour cloning (Pomerleau, 1988): do what the demonstrations did."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.checks import whole_number
from minitensor.config.settings import defaults, setting
from minitensor.envs.steps import Steps
from minitensor.functions import full
from minitensor.nn.distributions import Categorical
from minitensor.nn.layer import Layer
from minitensor.nn.losses import MSELoss
from minitensor.policy.policy import Policy
from minitensor.random import drawing_from, randint
from minitensor.rl.agents.agent import Agent, AgentSettings, Network
from minitensor.spaces.actions import ChoiceActions
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(min_std=0.01)
class BCSettings(AgentSettings):
    batch_size: int = setting(128, "steps in one update", 1)
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", "[0, inf)")


class BC(Agent):
    """Supervised learning, from `learn_from`'s dataset alone. The actor gives Box actions, or scores."""

    settings_type = BCSettings
    settings: BCSettings
    metric_names = ("actor_loss",)
    action_spaces = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        actor: Network | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, seed, settings)
        self.actor = self._network("actor", actor, self._inputs.width, self._actions.outputs)
        self.actor_optimizer = self._adam(self.actor.parameters(), self.settings.actor_lr)
        self._batch_size = self._shard.part("batch_size", self.settings.batch_size)
        self._recorded_learn: Captured[[], None] | None = None
        self._act_with(self.actor)

    def _keep_demonstrations(self, rows: Array) -> None:
        self._demonstrations = Tensor(rows)
        self._recorded_learn = Captured(self._learn, self._backend)

    def _choose(self, network: Layer, inputs: Tensor, explore: bool) -> Tensor:
        return self._actions.best(network.predict(inputs))

    def _store(self, steps: Steps) -> None:
        """It does not learn from what it does."""

    def update(self, count: int = 1) -> dict[str, float]:
        """Learn from `count` batches, and return the last one's loss."""
        if self._recorded_learn is None:
            raise RuntimeError("BC has nothing to clone: call learn_from(dataset) first")
        self._decay_learning_rates()
        self._recorded_learn.repeat(count := whole_number("count", count))
        self.updates += count
        return self._checked(self._metrics.tolist())

    def _progress(self) -> int:
        return self.updates

    def _learn(self) -> None:
        with drawing_from(self._stream):
            rows = self._demonstrations[randint(len(self._demonstrations), size=self._batch_size)]
        self._metrics[0] = self._actor_gradient(
            self._inputs(rows[:, self._columns.state]), rows[:, self._columns.action]
        )
        self._descend(self.actor_optimizer)

    def _actor_gradient(self, inputs: Tensor, action: Tensor) -> Tensor:
        """Loss: the mean of (μ(s) − a)² for Box actions, and else of −log π(a | s)."""
        output = self.actor(inputs)
        if isinstance(self._actions, ChoiceActions):
            policy, slope = (
                Categorical(self._actions.scores(output)),
                full((len(output), 1), -1 / len(output), output.dtype),
            )
            self.actor.compute_gradient(policy.gradient(action, slope, 0))
            return -policy.log_prob(action).mean()
        loss = MSELoss()
        value: Tensor = loss(output, action)
        self.actor.compute_gradient(loss.compute_gradient())
        return value

    def policy(self) -> Policy:
        return self._policy_of(self.actor)

    def _checkpoint(self) -> state.StateDict:
        return state.prefixed("agent", self.state_dict())

    def _restore(self, arrays: state.StateDict) -> None:
        self.load_state_dict(state.under("agent", arrays))
