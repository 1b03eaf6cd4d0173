"""Behaviour cloning (Pomerleau, 1988): do what the demonstrations did."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minitensor.capture import Captured
from minitensor.checks import whole_number
from minitensor.config.settings import defaults, setting
from minitensor.functions import full
from minitensor.nn.distributions import Categorical
from minitensor.nn.layer import Layer
from minitensor.nn.losses import MSELoss
from minitensor.random import randint
from minitensor.rl.actor import Actor
from minitensor.rl.agent import Agent
from minitensor.rl.agent_settings import AgentSettings
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.encoder_training import training_encoders
from minitensor.rl.networks import Network
from minitensor.spaces.actions import Actions, ChoiceActions
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(min_std=0.01)
class BCSettings(AgentSettings):
    batch_size: int = setting(128, "steps in one update", 1)
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", "[0, inf)", tunable=True)


class ClonedActor(Actor):
    """The network's action, or its highest-scoring choice. It never explores."""

    def choose(self, observation: Tensor, explore: bool) -> Tensor:
        return self.actions.best(self.network.predict(observation))


def cloning_gradient(actor: Layer, actions: Actions, batch: Batch) -> Tensor:
    """Backpropagate the mean of −log π(a | s), or for Box actions of (μ(s) − a)². Returns that loss."""
    output = actor(batch.observation)
    if isinstance(actions, ChoiceActions):
        policy = Categorical(actions.scores(output))
        d_log_prob = full((len(output), 1), -1 / len(output), output.dtype)
        actor.compute_gradient(policy.gradient(batch.action, d_log_prob))
        return -policy.log_prob(batch.action).mean()
    mse = MSELoss()
    loss = mse(output, batch.action)
    actor.compute_gradient(mse.compute_gradient())
    return loss


class BC(Agent):
    """Supervised learning, from `learn_from`'s dataset alone. The actor gives Box actions, or scores."""

    settings_type = BCSettings
    metric_names = ("actor_loss",)
    preset_tables = ("bc",)
    needs_steps = False

    def build(self, actor: Network | None = None) -> None:
        self.actor = self.network("actor", actor, self.input_size, self.schema.actions.outputs)
        self.actor_optimizer = self.adam(self.actor.parameters(), "actor_lr")
        self._batch_size = self.shard.part("batch_size", self.settings.batch_size)
        self._recorded_learn: Captured[Any, None] | None = None

    def make_actor(self) -> Actor:
        return ClonedActor(self, self.actor)

    def learn(self, batch: Batch) -> Losses:
        loss = self.actor_gradient(batch)
        self.apply_gradients(self.actor_optimizer)
        return {"actor_loss": loss}

    def actor_gradient(self, batch: Batch) -> Tensor:
        """Backpropagate the cloning loss, and return it."""
        return cloning_gradient(self.actor, self.schema.actions, batch)

    def _keep_demonstrations(self, steps: Steps) -> None:
        self._demonstrations = Steps(steps.schema, {name: Tensor(t) for name, t in steps.tables.items()})
        self._recorded_learn = Captured(self._learn_from_random_batch, self.own_backend)

    def _learn_from_random_batch(self) -> None:
        with self.own_context():
            steps = self._demonstrations.select(randint(len(self._demonstrations), size=self._batch_size))
            vectors = self.input_normalizer(steps["observation"])
            with training_encoders(self, vectors, steps.get("pixels")) as observation:
                batch = Batch(observation=observation, action=steps["action"])
                self._record_losses(self._hook("learn", "batch")(batch))

    def store_steps(self, steps: Steps) -> None:
        """It does not learn from what it does."""

    def catch_up(self, step: int, updates: int) -> dict[str, float]:
        """No environment takes a step, so a run's steps count updates."""
        return self.update(step - updates)

    def update(self, count: int = 1) -> dict[str, float]:
        """Learn from `count` batches, and return the last one's loss."""
        if self._recorded_learn is None:
            raise RuntimeError("BC has nothing to clone: call learn_from(dataset) first")
        count = whole_number("count", count)
        self._follow_schedules(self.updates)
        self._recorded_learn.repeat(count)
        self.updates += count
        return self._named_losses(self._metrics.tolist())
