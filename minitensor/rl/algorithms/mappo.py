"""Multi-agent PPO (Yu et al., 2022)."""

from __future__ import annotations

from minitensor.rl.algorithms.ppo import PPO


class MAPPO(PPO):
    """PPO for a PettingZoo environment, with centralised critics.

    Each critic sees the global state beside its agent's observation. Each actor sees only the observation.
    """

    preset_tables = ("on_policy", "ppo", "mappo")
    sees_global_state = True
