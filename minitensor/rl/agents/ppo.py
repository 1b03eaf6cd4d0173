"""Proximal policy optimisation, with the clipped objective (Schulman et al., 2017)."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import setting
from minitensor.functions import exp, minimum, where
from minitensor.rl.agents.on_policy import MinibatchSettings, OnPolicyAgent, Rollout
from minitensor.tensor import Tensor


@dataclass(frozen=True)
class PPOSettings(MinibatchSettings):
    actor_lr: float = setting(5e-4, "Adam's learning rate for the actor", "[0, inf)")
    clip_range: float = setting(0.2, "a change of probability beyond this share gains nothing", "(0, inf)")


class PPO(OnPolicyAgent):
    """Many small steps on one rollout, with no reward for straying far from the policy that collected it."""

    settings_type = PPOSettings
    settings: PPOSettings

    def _make_optimizers(self) -> None:
        self.actor_optimizer = self._adam(self.actor.parameters(), self.settings.actor_lr, eps=1e-5)
        self.critic_optimizer = self._adam(self.critic.parameters(), self.settings.critic_lr, eps=1e-5)

    def _learn(self) -> None:
        self._in_batches(self._both_steps, self.settings.epochs, self.settings.batch_size)

    def _objective(self, log_prob: Tensor, batch: Rollout) -> tuple[Tensor, Tensor]:
        """min(ρ A, clip(ρ) A), where ρ = π(a | s) / π_old(a | s). Its slope in log π is ρ A, or 0."""
        ratio, reach = exp(log_prob - batch.log_prob), self.settings.clip_range
        plain, clipped = ratio * batch.advantage, ratio.clip(1 - reach, 1 + reach) * batch.advantage
        return minimum(plain, clipped), where(plain <= clipped, plain, 0)
