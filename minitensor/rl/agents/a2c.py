"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import defaults, setting
from minitensor.rl.agents.on_policy import OnPolicyAgent, OnPolicySettings

_AS_RMSPROP = {"betas": (0.0, 0.99), "eps": 1e-5}  # Adam without momentum


@dataclass(frozen=True)
@defaults(rollout=64)
class A2CSettings(OnPolicySettings):
    actor_lr: float = setting(7e-4, "Adam's learning rate for the actor", "[0, inf)")


class A2C(OnPolicyAgent):
    """After every few steps, one gradient step for the actor and one for the critic."""

    settings_type = A2CSettings
    settings: A2CSettings

    def _make_optimizers(self) -> None:
        self.actor_optimizer = self._adam(self.actor.parameters(), self.settings.actor_lr, **_AS_RMSPROP)
        self.critic_optimizer = self._adam(self.critic.parameters(), self.settings.critic_lr, **_AS_RMSPROP)

    def _learn(self) -> None:
        self._on_rollout(self._both_steps)
