"""REINFORCE with a learnt baseline (Williams, 1992)."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import defaults, setting
from minitensor.rl.algorithms.policy_gradient import MinibatchSettings, PolicyGradient
from minitensor.rl.batch import Batch, Losses


@dataclass(frozen=True)
@defaults(gae_lambda=1.0, rollout=1024, epochs=2)
class REINFORCESettings(MinibatchSettings):
    actor_lr: float = setting(3e-3, "Adam's learning rate for the actor", "[0, inf)", tunable=True)


class REINFORCE(PolicyGradient):
    """One step along the mean of (return − baseline) ∇ log π(a | s). Then the baseline fits the returns.

    With λ = 1 the critic is only that baseline, except that it stands in for the rest of an episode which a
    time limit or the rollout's end has cut short.
    """

    settings_type = REINFORCESettings
    preset_tables = ("on_policy", "reinforce")

    def learn_rollout(self) -> None:
        self.on_rollout(self.learn)
        self.in_minibatches(self.learn_critic, self.settings.epochs, self.settings.batch_size)

    def learn(self, batch: Batch) -> Losses:
        losses = self.actor_gradient(batch)
        self.apply_gradients(self.actor_optimizer, max_norm=self.settings.max_grad_norm)
        return losses
