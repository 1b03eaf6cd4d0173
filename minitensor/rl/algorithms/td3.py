"""Twin delayed DDPG (Fujimoto, van Hoof and Meger, 2018)."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import defaults, setting
from minitensor.nn.layer import Layer
from minitensor.random import randn
from minitensor.rl.algorithms.ddpg import DDPG, DDPGSettings
from minitensor.rl.batch import Batch
from minitensor.rl.networks import Network, TwinCritic, join
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(actor_every=2)
class TD3Settings(DDPGSettings):
    target_noise: float = setting(
        0.2, "deviation of the noise on the target's action", "[0, inf)", tunable=True
    )
    target_noise_clip: float = setting(0.5, "the most that this noise may be", "[0, inf)", tunable=True)


class TD3(DDPG):
    """DDPG with three guards against values that are too high.

    Targets take the smaller of two critics, at a slightly noisy action, and the actor learns less often than
    the critics. A `critic` must be a function, which is called twice.
    """

    settings_type = TD3Settings
    preset_tables = ("off_policy", "td3")
    critic: TwinCritic

    def make_critic(self, critic: Network | None) -> Layer:
        return TwinCritic(super().make_critic(critic), super().make_critic(critic))

    def next_value(self, next_observation: Tensor) -> Tensor:
        """min Q'(s', μ'(s') + clipped noise)"""
        action = self._target_mu.predict(next_observation)
        noise = self.settings.target_noise * randn(action.shape, dtype=action.dtype)
        noise = noise.clip(-self.settings.target_noise_clip, self.settings.target_noise_clip)
        return self.target_critic.predict(join(next_observation, (action + noise).clip(-1, 1)))

    def critic_gradient(self, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor]:
        return self.critic.regress(join(batch.observation, batch.action), target, batch.weight)

    def actors_critic(self) -> Layer:
        return self.critic.first
