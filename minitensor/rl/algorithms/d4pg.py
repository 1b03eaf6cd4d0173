"""Distributional DDPG, with n-step returns and prioritised replay (Barth-Maron et al., 2018)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from minitensor.config.settings import setting
from minitensor.nn.layer import Layer
from minitensor.rl.algorithms.ddpg import DDPG, DDPGSettings
from minitensor.rl.batch import Batch
from minitensor.rl.losses import quantile_loss
from minitensor.rl.networks import Network, join
from minitensor.tensor import Tensor


@dataclass(frozen=True)
class D4PGSettings(DDPGSettings):
    quantiles: int = setting(16, "how many quantiles stand for the return's distribution", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_embedding:
            raise ValueError("critic_embedding makes a critic with one value, and D4PG's needs quantiles")


class D4PG(DDPG):
    """DDPG whose critic gives quantiles of the return. The actor climbs their mean.

    The paper's many actors are the run's `envs`, `policy_lag` and `workers`.
    """

    settings_type = D4PGSettings
    preset_tables = ("off_policy", "d4pg")
    replay_defaults: ClassVar[Mapping[str, Any]] = {"n_step": 3, "prioritized": True}

    def make_critic(self, critic: Network | None) -> Layer:
        return self.network("critic", critic, self.input_size + self.action_size, self.settings.quantiles)

    def critic_gradient(self, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor]:
        predicted = self.critic(join(batch.observation, batch.action))  # (batch, quantiles)
        loss, d_predicted, row_losses = quantile_loss(predicted, target, batch.weight)
        self.critic.compute_gradient(d_predicted)
        return loss, row_losses
