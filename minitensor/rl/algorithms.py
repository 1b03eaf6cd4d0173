"""The agents by name, the one that suits a pair of spaces, and the settings that go with each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minitensor.checks import unknown
from minitensor.config.settings import Settings, setting
from minitensor.rl.agents.a2c import A2C
from minitensor.rl.agents.a3c import A3C, GA3C
from minitensor.rl.agents.agent import Agent
from minitensor.rl.agents.bc import BC
from minitensor.rl.agents.d4pg import D4PG
from minitensor.rl.agents.ddpg import DDPG
from minitensor.rl.agents.dqn import DQN, Rainbow
from minitensor.rl.agents.impala import IMPALA
from minitensor.rl.agents.off_policy import OffPolicyAgent
from minitensor.rl.agents.ppo import PPO
from minitensor.rl.agents.reinforce import REINFORCE
from minitensor.rl.agents.sac import SAC
from minitensor.rl.agents.td3 import TD3
from minitensor.rl.agents.trpo import TRPO
from minitensor.rl.replay.hindsight import STRATEGIES
from minitensor.rl.schedule import LoopSettings, PaceSettings, QueueSettings, TunerSettings
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations

_AGENTS: tuple[type[Agent], ...] = (DDPG, TD3, SAC, D4PG, DQN, Rainbow, REINFORCE, A2C, PPO, TRPO)
_AGENTS += (A3C, IMPALA, GA3C, BC)
ALGORITHMS = {agent.__name__.lower(): agent for agent in _AGENTS}


@dataclass(frozen=True)
class ReplaySettings(Settings):
    buffer_size: int = setting(1_000_000, "transitions that the replay buffer keeps", 1)
    n_step: int = setting(1, "steps of real rewards in a target, before the critic takes over", 1)
    prioritized: bool = setting(False, "draw transitions more often the larger their last error was")
    priority_alpha: float = setting(0.6, "the error's power in a transition's chance", "[0, 1]")
    priority_beta: float = setting(0.5, "share of that bias which the losses' weights undo", "[0, 1]")
    her: str = setting("future", "where relabelled goals come from, if there are goals", (*STRATEGIES, "off"))
    her_fraction: float = setting(0.8, "share of each batch that is relabelled", "[0, 1]")


def agent_named(algo: Any) -> type[Agent]:
    if isinstance(algo, type) and issubclass(algo, _AGENTS):
        return algo
    if not isinstance(algo, str):
        raise TypeError(f"algo must be a name, or one of rl's agents or a subclass of it, got {algo!r}")
    if algo.lower() not in ALGORITHMS:
        raise unknown("algorithm", algo, ALGORITHMS)
    return ALGORITHMS[algo.lower()]


def agent_for(observation_space: Any, action_space: Any, has_demos: bool = False) -> tuple[type[Agent], str]:
    """A sensible agent, and what about the spaces chose it. Goals need hindsight, and so a replay buffer."""
    space, has_goals = actions_of(action_space).space, Observations.of(observation_space).goal_width > 0
    if has_demos:
        return DDPG if space == "Box" else BC, f"demonstrations of {space} actions"
    with_goals: dict[str, type[Agent]] = {"Box": DDPG, "Discrete": DQN}
    if has_goals and space in with_goals:
        return with_goals[space], f"goals and {space} actions"
    return SAC if space == "Box" else PPO, f"{space} actions"


def groups_of(agent: type[Agent]) -> tuple[type[Settings], ...]:
    families: dict[type, tuple[type[Settings], ...]] = {
        OffPolicyAgent: (PaceSettings, ReplaySettings),
        IMPALA: (QueueSettings,),
        GA3C: (QueueSettings, TunerSettings),
    }
    own = [group for family, groups in families.items() if issubclass(agent, family) for group in groups]
    return LoopSettings, *own, agent.settings_type


def names_of(agent: type[Agent]) -> list[str]:
    return [name for group in groups_of(agent) for name in group.names()]


def preset_tables_of(agent: type[Agent]) -> tuple[str, str]:
    """Its family, and its own name or that of the agent which it extends."""
    name = next(base.__name__.lower() for base in agent.__mro__ if base in _AGENTS)
    if issubclass(agent, BC):
        return "cloning", name
    return "off_policy" if issubclass(agent, OffPolicyAgent) else "on_policy", name
