"""The agents by name, the one that suits a pair of spaces, and the settings that go with each."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from typing import Any

from minitensor.checks import unknown
from minitensor.config.run import RunSettings
from minitensor.config.settings import Settings
from minitensor.envs import make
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
from minitensor.rl.runners.layout import RUNNERS
from minitensor.rl.teams.settings import TeamSettings
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations

ALGORITHMS: dict[str, type[Agent]] = {
    agent.__name__.lower(): agent
    for agent in (
        DDPG,
        TD3,
        SAC,
        TQC,
        D4PG,
        DQN,
        Rainbow,
        REINFORCE,
        A2C,
        PPO,
        MAPPO,
        TRPO,
        A3C,
        IMPALA,
        GA3C,
        BC,
        DAgger,
    )
}


def agent_named(algo: Any) -> type[Agent]:
    """From a built-in agent's name, "module:Class", or a class."""
    if isinstance(algo, str) and ":" not in algo:
        if algo.lower() not in ALGORITHMS:
            raise ValueError(
                f"{unknown('algorithm', algo, [*ALGORITHMS, 'apex'])} Name your own as module:Class."
            )
        return ALGORITHMS[algo.lower()]
    agent = _imported(algo) if isinstance(algo, str) else algo
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise TypeError(f"algo must be a name, or a subclass of one of rl's agents, got {agent!r}")
    if inspect.isabstract(agent):
        raise TypeError(f"{agent.__name__} must define {', '.join(sorted(agent.__abstractmethods__))}")
    return agent


def _imported(name: str) -> Any:
    module_name, _, class_name = name.rpartition(":")
    make.check_is_module(module_name, class_name)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"cannot import the agent {name!r}: {error}") from None
    if not hasattr(module, class_name):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise unknown(f"class in {module_name}:", class_name, classes)
    return getattr(module, class_name)


def name_of(agent: type[Agent]) -> str:
    """What `agent_named` takes to find it again, if there is such a name."""
    short = agent.__name__.lower()
    return short if ALGORITHMS.get(short) is agent else make.name_of(agent) or short  # type: ignore[arg-type]


def agent_for(
    observation_space: Any, action_space: Any, has_demos: bool = False, has_critic: bool = False
) -> tuple[type[Agent], str]:
    """A sensible agent, and what about the spaces chose it. Goals need hindsight, and so a replay buffer."""
    space = actions_of(action_space).space
    if has_demos:
        return DDPG if space == "Box" else BC, f"demonstrations of {space} actions"
    with_goals: dict[str, type[Agent]] = {"Box": DDPG, "Discrete": DQN}
    if Observations.of(observation_space).goal_width and space in with_goals:
        return with_goals[space], f"goals and {space} actions"
    if space == "Box" and has_critic:  # it may give one value, and not TQC's quantiles
        return SAC, "Box actions and a critic of your own"
    return TQC if space == "Box" else PPO, f"{space} actions"


def agent_for_apex(action_space: Any) -> tuple[type[Agent], str]:
    space = actions_of(action_space).space
    if space not in ("Box", "Discrete"):
        raise TypeError(f"apex needs Box or Discrete actions, and the action space is {action_space!r}")
    return D4PG if space == "Box" else DQN, f"Ape-X with {space} actions"


def groups_of(
    agent: type[Agent], runner: str | None = None, is_game: bool = False
) -> tuple[type[Settings], ...]:
    """All the settings of a run with that agent, and with `runner` or else the agent's own."""
    of_runner = RUNNERS[runner or agent.runner].setting_groups
    of_game = [TeamSettings] if is_game else []
    return RunSettings, *agent.run_settings, *of_runner, *of_game, agent.settings_type


def own_defaults_of(agent: type[Agent]) -> dict[str, Any]:
    """The defaults that a user's settings class declares. They win over a preset, and over a run's own."""
    fields = agent.settings_type.__dataclass_fields__
    users = [base for base in agent.settings_type.__mro__ if not base.__module__.startswith("minitensor.")]
    declared = {name for base in users for name in inspect.get_annotations(base)}
    return {name: fields[name].default for name in declared & fields.keys()}


def defaults_of(agent: type[Agent], runner: str | None = None, is_game: bool = False) -> dict[str, Any]:
    groups = groups_of(agent, runner, is_game)
    return {field.name: field.default for group in groups for field in dataclasses.fields(group)}
