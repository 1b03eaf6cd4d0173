"""Proximal policy optimisation, with the clipped objective (Schulman et al., 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from minitensor.config.settings import setting
from minitensor.functions import exp, minimum, where, zeros
from minitensor.rl.algorithms.policy_gradient import MinibatchSettings, PolicyGradient
from minitensor.rl.batch import Batch
from minitensor.tensor import Tensor

_KL_MARGIN = 1.5  # as in Stable-Baselines3, so that the same target_kl suits both


@dataclass(frozen=True)
class PPOSettings(MinibatchSettings):
    actor_lr: float = setting(5e-4, "Adam's learning rate for the actor", "[0, inf)", tunable=True)
    clip_range: float = setting(
        0.2, "a change of probability beyond this share gains nothing", "(0, inf)", tunable=True
    )
    target_kl: float = setting(
        0.0,
        "if not 0, an update ends once a minibatch's KL divergence passes 1.5 times this",
        "[0, inf)",
        tunable=True,
    )


class PPO(PolicyGradient):
    """Many small steps on one rollout, with no reward for straying far from the policy that collected it."""

    settings_type = PPOSettings
    preset_tables: ClassVar[tuple[str, ...]] = ("on_policy", "ppo")
    adam_options: ClassVar[dict[str, Any]] = {"eps": 1e-5}

    def _make_storage(self) -> None:
        super()._make_storage()
        self._kl = zeros(())  # of the latest minibatch, before its step

    def learn_rollout(self) -> None:
        until = self._has_strayed if self.settings.target_kl else None
        self.in_minibatches(self.learn, self.settings.epochs, self.settings.batch_size, until)

    def _has_strayed(self) -> bool:
        with self.own_context():
            return bool(self.shard.mean(self._kl).item() > _KL_MARGIN * self.settings.target_kl)

    def objective(self, log_prob: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """min(ρ A, clip(ρ) A), where ρ = π(a | s) / π_old(a | s). Its derivative by log π is ρ A, or 0."""
        epsilon = self.settings.clip_range
        log_ratio = log_prob - batch.log_prob
        ratio = exp(log_ratio)
        self._kl[...] = (ratio - 1 - log_ratio).mean()  # an unbiased estimate of KL(π_old ‖ π), never below 0
        unclipped = ratio * batch.advantage
        clipped = ratio.clip(1 - epsilon, 1 + epsilon) * batch.advantage
        return minimum(unclipped, clipped), where(unclipped <= clipped, unclipped, 0)
