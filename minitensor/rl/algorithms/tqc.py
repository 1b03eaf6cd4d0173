"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from minitensor.config.settings import setting
from minitensor.functions import arange, concat, where, zeros
from minitensor.nn.layer import Layer
from minitensor.rl.algorithms.sac import SAC, SACSettings, sample
from minitensor.rl.batch import Batch
from minitensor.rl.losses import quantile_loss
from minitensor.rl.networks import Network, join, share_parameters
from minitensor.tensor import Tensor


@dataclass(frozen=True)
class TQCSettings(SACSettings):
    critics: int = setting(2, "how many critics there are", 1)
    quantiles: int = setting(16, "how many quantiles stand for the return's distribution", 1)
    dropped_quantiles: int = setting(
        1, "for each critic, how many of the highest are left out of a target", 0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(
                f"dropped_quantiles must be below quantiles={self.quantiles}, got {self.dropped_quantiles}"
            )


class Ensemble(Layer):
    """Several networks' outputs for the same input, side by side."""

    def __init__(self, members: Sequence[Layer]) -> None:
        if len(members) > 1 and share_parameters(members[0], members[1]):
            raise ValueError(
                "this agent has several critics, so critic must be a function of (inputs, outputs) that "
                "makes a new network each time"
            )
        self.members = list(members)

    def forward(self, x: Tensor) -> Tensor:
        return concat([member(x) for member in self.members], axis=1)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        by_member = dy.reshape(len(dy), len(self.members), -1)
        first, *others = (
            member.compute_gradient(by_member[:, at], parameters) for at, member in enumerate(self.members)
        )
        return sum(others, first)


def is_among_highest(values: Tensor, count: int) -> Tensor:
    """Marks the `count` highest values in each row. So few are wanted that this is quicker than sorting."""
    marks = zeros(values.shape, "bool")
    for _ in range(count):
        highest = where(marks, -math.inf, values).argmax(axis=1)
        marks = marks | (highest[:, None] == arange(values.shape[1]))
    return marks


class TQC(SAC):
    """SAC whose critics give quantiles of the return. The actor climbs the mean of them all.

    Where SAC takes the smaller of two values, it pools every critic's quantiles and drops the highest few.
    That sets how pessimistic the targets are in finer steps. A `critic` must be a function.
    """

    settings_type = TQCSettings
    preset_tables = ("off_policy", "tqc")

    def make_critic(self, critic: Network | None) -> Layer:
        inputs = self.input_size + self.action_size
        count = self.settings.critics
        return Ensemble(
            [self.network("critic", critic, inputs, self.settings.quantiles) for _ in range(count)]
        )

    def critic_gradient(self, batch: Batch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Each critic's quantiles fit the targets r + γ (z − α log π(a' | s')), for every z that is kept."""
        critics = self.settings.critics
        drawn = sample(self.actor.predict(self.online(batch.next_observation)))
        atoms = self.target_critic.predict(
            join(batch.next_observation, drawn.action)
        )  # (batch, all quantiles)
        dropped = critics * self.settings.dropped_quantiles
        shares = (~is_among_highest(atoms, dropped)).astype(atoms.dtype) / (atoms.shape[1] - dropped)
        target = batch.reward + batch.discount * (atoms - temperature * drawn.log_prob)

        predicted = self.critic(join(batch.observation, batch.action)).reshape(len(atoms), critics, -1)
        losses, gradients, errors = zip(
            *(quantile_loss(predicted[:, at], target, batch.weight, shares=shares) for at in range(critics)),
            strict=True,
        )
        self.critic.compute_gradient(concat(gradients, axis=1))
        return sum(losses[1:], losses[0]), sum(errors[1:], errors[0])
