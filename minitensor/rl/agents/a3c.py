"""The asynchronous advantage actor-critics: A3C (Mnih et al., 2016) and GA3C (Babaeizadeh et al., 2017).

Their update is A2C's. What sets them apart is their loops, in `rl/parallel`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from minitensor.config.settings import defaults, setting
from minitensor.functions import exp, log
from minitensor.rl.agents.a2c import A2C, A2CSettings
from minitensor.rl.agents.on_policy import Rollout
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(entropy_bonus=0.01, normalize_advantages=False)
class A3CSettings(A2CSettings):
    pass


class A3C(A2C):
    """Each worker adds its steps to weights and RMSProp statistics that all of them share."""

    settings_type = A3CSettings
    settings: A3CSettings
    loop_metric_names: ClassVar[tuple[str, ...]] = ("lag",)


@dataclass(frozen=True)
@defaults(rollout=128)
class GA3CSettings(A3CSettings):
    log_epsilon: float = setting(1e-6, "added to an action's probability, which lag may take to 0", "(0, 1)")


class GA3C(A3C):
    """Its steps wait in a queue, so the policy may since have given up an action that it then took."""

    settings_type = GA3CSettings
    settings: GA3CSettings
    loop_metric_names = ("lag", "simulators", "predictors", "trainers")

    def _objective(self, log_prob: Tensor, batch: Rollout) -> tuple[Tensor, Tensor]:
        """A log(π + ε). Its slope in log π is A π / (π + ε), which fades where log π would run away."""
        if self._actions.space != "Discrete":  # a density, or a product of many chances, is often below ε
            return super()._objective(log_prob, batch)
        chance = exp(log_prob)
        padded = chance + self.settings.log_epsilon
        return batch.advantage * log(padded), batch.advantage * chance / padded
