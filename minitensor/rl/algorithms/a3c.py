"""The asynchronous advantage actor-critics: A3C (Mnih et al., 2016) and GA3C (Babaeizadeh et al., 2017).

Their update is A2C's. What sets them apart is their runners.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from minitensor.config.settings import defaults, setting
from minitensor.functions import exp, log
from minitensor.rl.algorithms.a2c import A2C, A2CSettings
from minitensor.rl.batch import Batch
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(entropy_bonus=0.01, normalize_advantages=False)
class A3CSettings(A2CSettings):
    pass


class A3C(A2C):
    """A2C in workers that each add their updates to shared weights and RMSProp statistics."""

    settings_type: ClassVar[type[A3CSettings]] = A3CSettings
    preset_tables = ("on_policy", "a3c")
    runner = "hogwild"


@dataclass(frozen=True)
@defaults(rollout=128)
class GA3CSettings(A3CSettings):
    log_epsilon: float = setting(1e-6, "added to an action's probability, which lag may take to 0", "(0, 1)")


class GA3C(A3C):
    """A3C whose simulators ask one process for their actions, which it chooses in batches."""

    settings_type = GA3CSettings
    preset_tables = ("on_policy", "ga3c")
    runner = "batched"

    def objective(self, log_prob: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A log(π + ε), since the policy may have given up an action while its step was in the queue."""
        if (
            self.schema.actions.space != "Discrete"
        ):  # a density, or a product of many chances, is often below ε
            return super().objective(log_prob, batch)
        probability = exp(log_prob)
        padded = probability + self.settings.log_epsilon
        return batch.advantage * log(padded), batch.advantage * probability / padded
