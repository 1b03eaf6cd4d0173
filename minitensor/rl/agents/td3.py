"""Twin delayed DDPG (Fujimoto, van Hoof and Meger, 2018)."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import defaults, setting
from minitensor.functions import concat
from minitensor.nn.layer import Layer
from minitensor.random import randn
from minitensor.rl.agents.agent import Network
from minitensor.rl.agents.ddpg import DDPG, DDPGSettings
from minitensor.rl.agents.off_policy import Transitions
from minitensor.rl.agents.twin_critic import TwinCritic
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(actor_every=2)
class TD3Settings(DDPGSettings):
    target_noise: float = setting(0.2, "deviation of the noise on the target's action", "[0, inf)")
    target_noise_clip: float = setting(0.5, "the most that this noise may be", "[0, inf)")


class TD3(DDPG):
    """DDPG with three guards against values that are too high.

    Targets take the smaller of two critics, at a slightly noisy action, and the actor learns less often than
    the critics. A `critic` must be a function, which is called twice.
    """

    settings_type = TD3Settings
    settings: TD3Settings
    critic: TwinCritic

    def _make_critic(self, critic: Network | None, inputs: int) -> Layer:
        return TwinCritic(critic, lambda given: self._network("critic", given, inputs, 1))

    def _next_value(self, next_inputs: Tensor) -> Tensor:
        """min Q'(s', μ'(s') + clipped noise)"""
        action, most = self._target_policy.predict(next_inputs), self.settings.target_noise_clip
        noise = (self.settings.target_noise * randn(action.shape, dtype=action.dtype)).clip(-most, most)
        return self.target_critic.predict(concat([next_inputs, (action + noise).clip(-1, 1)], axis=1))

    def _critic_gradient(self, batch: Transitions, target: Tensor) -> tuple[Tensor, Tensor]:
        return self.critic.regress(concat([batch.inputs, batch.action], axis=1), target, batch.weight)

    def _judge(self) -> Layer:
        return self.critic.first
