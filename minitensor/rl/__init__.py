"""Reinforcement learning: `train` for a whole run, agents for your own loop, and bases for your own agent."""

import importlib
from typing import TYPE_CHECKING, Any

from minitensor.config.settings import setting
from minitensor.nn.distributions import Categorical, Gaussian
from minitensor.policy.policy import Policy
from minitensor.rl.actor import Actor
from minitensor.rl.agent import Agent
from minitensor.rl.algorithms.a2c import A2C
from minitensor.rl.algorithms.a3c import A3C, GA3C
from minitensor.rl.algorithms.bc import BC
from minitensor.rl.algorithms.d4pg import D4PG
from minitensor.rl.algorithms.dagger import DAgger
from minitensor.rl.algorithms.ddpg import DDPG
from minitensor.rl.algorithms.dqn import DQN, Rainbow
from minitensor.rl.algorithms.impala import IMPALA
from minitensor.rl.algorithms.mappo import MAPPO
from minitensor.rl.algorithms.ppo import PPO
from minitensor.rl.algorithms.reinforce import REINFORCE
from minitensor.rl.algorithms.sac import SAC
from minitensor.rl.algorithms.td3 import TD3
from minitensor.rl.algorithms.tqc import TQC
from minitensor.rl.algorithms.trpo import TRPO
from minitensor.rl.batch import Batch
from minitensor.rl.callbacks import Callback
from minitensor.rl.losses import gae
from minitensor.rl.off_policy import OffPolicyAgent
from minitensor.rl.on_policy import OnPolicyAgent
from minitensor.rl.replay.hindsight import HindsightReplay
from minitensor.rl.replay.ring import Replay
from minitensor.rl.sb3_models import from_sb3

if TYPE_CHECKING:
    from minitensor.datasets.recorder import record
    from minitensor.rl.trainer import Trainer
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
    "MAPPO",
    "PPO",
    "REINFORCE",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "Actor",
    "Agent",
    "Batch",
    "Callback",
    "Categorical",
    "DAgger",
    "Gaussian",
    "HindsightReplay",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "Policy",
    "Rainbow",
    "Replay",
    "Run",
    "Trainer",
    "from_sb3",
    "gae",
    "record",
    "setting",
    "train",
]

# These are loaded when used, so that an agent in the user's own loop does not need Gymnasium.
_LAZY = {
    "Run": "minitensor.rl.training",
    "train": "minitensor.rl.training",
    "Trainer": "minitensor.rl.trainer",
    "record": "minitensor.datasets.recorder",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY:
            return getattr(importlib.import_module(_LAZY[name]), name)
        raise AttributeError(f"module 'minitensor.rl' has no attribute {name!r}")
