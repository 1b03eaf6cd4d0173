"""REINFORCE with a learnt baseline (Williams, 1992)."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import defaults, setting
from minitensor.rl.agents.on_policy import MinibatchSettings, OnPolicyAgent


@dataclass(frozen=True)
@defaults(gae_lambda=1.0, rollout=1024, epochs=2)
class REINFORCESettings(MinibatchSettings):
    actor_lr: float = setting(3e-3, "Adam's learning rate for the actor", "[0, inf)")


class REINFORCE(OnPolicyAgent):
    """One step along the mean of (return − baseline) ∇ log π(a | s). Then the baseline fits the returns.

    With λ = 1 the critic is only that baseline, except that it stands in for the rest of an episode which a
    time limit or the rollout's end has cut short.
    """

    settings_type = REINFORCESettings
    settings: REINFORCESettings

    def _make_optimizers(self) -> None:
        self.actor_optimizer = self._adam(self.actor.parameters(), self.settings.actor_lr)
        self.critic_optimizer = self._adam(self.critic.parameters(), self.settings.critic_lr)

    def _learn(self) -> None:
        self._on_rollout(self._actor_step)
        self._in_batches(self._critic_step, self.settings.epochs, self.settings.batch_size)
