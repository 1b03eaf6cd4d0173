"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from minitensor.config.settings import defaults, setting
from minitensor.rl.algorithms.policy_gradient import PolicyGradient, PolicyGradientSettings


@dataclass(frozen=True)
@defaults(rollout=64)
class A2CSettings(PolicyGradientSettings):
    actor_lr: float = setting(7e-4, "Adam's learning rate for the actor", "[0, inf)", tunable=True)


class A2C(PolicyGradient):
    """After every few steps, one gradient step for the actor and one for the critic."""

    settings_type: ClassVar[type[A2CSettings]] = A2CSettings
    preset_tables = ("on_policy", "a2c")
    # Adam without momentum stands in for the paper's RMSProp.
    adam_options: ClassVar[dict[str, Any]] = {"betas": (0.0, 0.99), "eps": 1e-5}
