"""Reinforcement learning: `train` for a whole run, or an agent and a replay buffer for your own loop."""

import importlib
from typing import TYPE_CHECKING, Any

from minitensor.policy.policy import Policy
from minitensor.rl.agents.a2c import A2C
from minitensor.rl.agents.a3c import A3C, GA3C
from minitensor.rl.agents.bc import BC
from minitensor.rl.agents.d4pg import D4PG
from minitensor.rl.agents.ddpg import DDPG
from minitensor.rl.agents.dqn import DQN, Rainbow
from minitensor.rl.agents.impala import IMPALA
from minitensor.rl.agents.ppo import PPO
from minitensor.rl.agents.reinforce import REINFORCE
from minitensor.rl.agents.sac import SAC
from minitensor.rl.agents.td3 import TD3
from minitensor.rl.agents.trpo import TRPO
from minitensor.rl.replay.hindsight import HindsightReplay
from minitensor.rl.replay.ring import Replay

if TYPE_CHECKING:
    from minitensor.datasets.recorder import record
    from minitensor.rl.training import Run, train

__all__ = [
    "A2C",
    "A3C",
    "BC",
    "D4PG",
    "DDPG",
    "DQN",
    "GA3C",
    "IMPALA",
    "PPO",
    "REINFORCE",
    "SAC",
    "TD3",
    "TRPO",
    "HindsightReplay",
    "Policy",
    "Rainbow",
    "Replay",
    "Run",
    "record",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Loaded when used, so that an agent in the user's own loop does not need Gymnasium.
        if name in ("Run", "train"):
            return getattr(importlib.import_module("minitensor.rl.training"), name)
        if name == "record":
            return importlib.import_module("minitensor.datasets.recorder").record
        raise AttributeError(f"module 'minitensor.rl' has no attribute {name!r}")
