"""What a run is to do: the defaults, then the preset or a resumed run's settings, a file, the arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from minitensor import state
from minitensor.backends import selection
from minitensor.checks import unknown
from minitensor.config.hints import equivalent_of, unknown_setting
from minitensor.config.parsing import whole_setting
from minitensor.config.presets import algo_of_preset, load_preset
from minitensor.config.settings import Settings
from minitensor.datasets.demonstrations import folder_of
from minitensor.envs import make
from minitensor.rl.agents.agent import Agent
from minitensor.rl.agents.ddpg import DDPG
from minitensor.rl.algorithms import ALGORITHMS, agent_for, agent_named, groups_of, names_of, preset_tables_of
from minitensor.rl.schedule import LoopSettings, TunerSettings
from minitensor.runs import migrations
from minitensor.runs.settings_file import CUSTOM_NETWORKS, can_be_saved, check_environment, read_versioned

# How a run is carried out. Each is None unless given.
EXECUTION = {
    "backend": "where tensors live; default: MINITENSOR_BACKEND, or cpu",
    "threads": "the most threads that the cpu backend may use; default: the cores that workers leave",
    "workers": "processes that step the environments; default: as suits the cores, envs and policy_lag",
    "executor": "graph, persistent or eager, on the CUDA backends",
    "threads_per_block": "64, 128, 256 or 512, on the CUDA backends",
}
# What may differ between a run and its resumption, since it does not change what is learnt at any step.
FREE = (
    *EXECUTION,
    "preset",
    "steps",
    "log_every",
    "eval_every",
    "eval_episodes",
    "checkpoint_every",
    "tensorboard",
    "worker_timeout",
    "env.timeout",
    "env.reconnect_seconds",
    "demos",  # the folder, that is; its steps must be the same
    "queue_size",
    *TunerSettings.names(),
)
_GENERAL = ("env_id", "algo", "preset", "demos", *EXECUTION)


class Plan(NamedTuple):
    """A configuration, settled for one environment."""

    agent_class: type[Agent]
    reason: str  # why that agent, if nobody named one
    env_name: str
    values: dict[str, Any]  # those that someone chose
    named: frozenset[str]  # and of those, the ones that were not the preset's

    @property
    def algo(self) -> str:
        return self.agent_class.__name__.lower()

    def groups(self) -> list[Settings]:
        return [group.among(self.values) for group in groups_of(self.agent_class)]


def defaults_of(agent: type[Agent]) -> dict[str, Any]:
    return {field.name: field.default for group in groups_of(agent) for field in dataclasses.fields(group)}


def _flattened(config: dict[str, Any], env: make.EnvSource | None) -> dict[str, Any]:
    """A file's [env] table as `env.key` settings. They are dropped if they were for another environment."""
    arguments = config.pop("env", {})
    if not isinstance(arguments, dict):
        raise TypeError("env must be a table of the environment's arguments; its name goes in env_id")
    for name in ("env_id", "algo", "preset", "demos", "backend", "executor"):
        if not isinstance(config.get(name, ""), str):
            raise TypeError(f"{name} must be text in quotes, got {config[name]!r}")
    if env is not None and config.get("env_id", "") not in ("", make.name_of(env)):
        return config
    return config | {f"env.{key}": value for key, value in arguments.items()}


def _check(values: dict[str, Any], agent: type[Agent] | None, reason: str = "") -> None:
    """Until the agent is known, a setting of any agent will do."""
    if isinstance(values.get("her"), bool):
        values["her"] = "future" if values["her"] else "off"
    for name in values.keys() & {"threads", "threads_per_block", "workers"}:
        values[name] = whole_setting(name, values[name], 0 if name == "workers" else 1)
    for name in values.keys() & {"backend", "executor", "preset"}:
        if isinstance(values[name], str):
            values[name] = values[name].lower()
    if values.get("backend", "cpu") not in selection.NAMES:
        raise unknown("backend", values["backend"], selection.NAMES)
    agents = [agent] if agent else list(ALGORITHMS.values())
    known = [*(name for one in agents for name in names_of(one)), *_GENERAL]
    for name in values:
        if name in known or name.startswith("env."):
            continue
        owners = [algo for algo, other in ALGORITHMS.items() if name in names_of(other)]
        if not (agent and owners):
            raise unknown_setting(name, known)
        which = agent.__name__.lower() + f", which was chosen for {reason}," * bool(reason)
        hint = equivalent_of(name, known)
        raise ValueError(f"{which} has no setting {name!r}.{hint} It is for algo={', '.join(owners)}")
    for group in dict.fromkeys(group for one in agents for group in groups_of(one)):
        values.update(group.check_each(values))


class Configuration:
    """Every name and value is checked here, before anything is made.

    `networks` names those that were given in Python. `resumed` has the settings of the run that goes on.
    """

    def __init__(
        self,
        env: make.EnvSource | None,
        config: state.PathLike | None,
        given: Mapping[str, Any],
        networks: Collection[str] = (),
        resumed: Mapping[str, Any] | None = None,
    ) -> None:
        optional = ("algo", "preset", "demos", "steps", "seed", *EXECUTION)
        self._given = {
            name: value for name, value in given.items() if value is not None or name not in optional
        }
        self._named = agent_named(self._given["algo"]) if "algo" in self._given else None
        self._config = config
        self._from_file, self._file_format = ({}, None) if config is None else read_versioned(config)
        self._networks = sorted(networks)
        self._resumed = dict(resumed or {})
        with self._blaming_the_file():
            self._check_networks(self._from_file.pop(CUSTOM_NETWORKS, []))
            self._from_file = _flattened(self._from_file, env)
            if self._named is None and "algo" in self._from_file:
                self._named = agent_named(self._from_file["algo"])
        self._check_both(self._named)
        self._values = values = self._from_file | self._given
        self.env = (values.get("env_id") or None) if env is None else env
        self.arguments = {name[4:]: value for name, value in values.items() if name.startswith("env.")}
        if config is not None:
            from_file = {
                key: value for key, value in self.arguments.items() if f"env.{key}" not in self._given
            }
            check_environment(config, make.name_of(self.env or ""), from_file, user_named_it=env is not None)
        self.preset = values.get("preset", self._resumed.get("preset", "default"))
        self.seed: int = LoopSettings.among(self._resumed | values).seed
        if not isinstance(demos := values.get("demos", ""), str | os.PathLike):
            raise TypeError(f"demos must be a dataset's folder or id, got {demos!r}")
        self.demos = str(folder_of(demos)) if demos else ""
        self.execution = {name: values.get(name) for name in EXECUTION}

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self._config}: {error}") from None

    def _check_networks(self, needed: Any) -> None:
        if not isinstance(needed, list):
            raise TypeError(f"{CUSTOM_NETWORKS} must be a list, got {needed!r}")
        for name in needed:
            if name not in self._networks:
                raise ValueError(
                    f"that run's {name} was given in Python, and a file cannot hold it: "
                    f"pass it again, as rl.train(config=..., {name}=...)"
                )

    def _unnamed_values(
        self, agent: type[Agent], env_name: str, resumed: Mapping[str, Any]
    ) -> dict[str, Any]:
        """For the settings that nobody names: a resumed run's own, or else the preset's."""
        values = dict(getattr(agent, "replay_defaults", {}))
        tables = [*preset_tables_of(agent), *["with_demos"] * bool(self.demos and issubclass(agent, DDPG))]
        values |= load_preset(self.preset, env_name, tables)
        defaults = defaults_of(agent)
        algo = agent.__name__.lower()
        kept: dict[str, Any] = {}
        if resumed.get("algo") == algo:
            kept = {name: resumed[name] for name in defaults if name in resumed}
            kept |= migrations.lacking_settings(resumed, defaults)
        elif self._file_format is not None and self._from_file.get("algo") == algo:
            lacking = migrations.lacking_settings(self._from_file, defaults)
            kept = {name: lacking[name] for name in lacking if not migrations.was_in_first_release(name)}
        if not agent.__init__.__module__.startswith("minitensor."):
            # A subclass's constructor may pass some settings itself, and cannot be given them twice.
            for name in set(agent.settings_type.names()) - values.keys():
                kept.pop(name, None)
        return values | kept

    def _check_both(self, agent: type[Agent] | None, reason: str = "") -> None:
        with self._blaming_the_file():
            _check(self._from_file, agent, reason)
        _check(self._given, agent, reason)

    def required_env(self) -> make.EnvSource:
        if self.env is None:
            raise ValueError("name an environment, or give a settings file that has an env_id")
        return self.env

    def plan(self, env: make.AnyEnv | None = None, single: Any = None) -> Plan:
        """For the opened environment and one copy of it. With none, the agent is DDPG unless one is named."""
        agent, reason, env_name, copies = self._named or ALGORITHMS["ddpg"], "", "", None
        if env is not None:
            env_name, copies = make.id_of(single), make.fixed_copies(self.required_env(), env)
        # With another environment or preset it is another run, which is refused once it has been compared.
        is_same_run = (
            self._resumed.get("environment") == env_name and self._resumed.get("preset") == self.preset
        )
        resumed = self._resumed if is_same_run else {}
        if self._named is None and resumed.get("algo") in ALGORITHMS:
            agent, reason = ALGORITHMS[resumed["algo"]], "the run in this folder"
        elif self._named is None and (algo := algo_of_preset(self.preset)):
            agent, reason = ALGORITHMS[algo], f"the preset {self.preset}"
        elif self._named is None and env is not None:
            agent, reason = agent_for(*make.spaces(env), bool(self.demos))
        self._check_both(agent, reason)
        if copies and self._values.get("envs", copies) != copies:
            raise ValueError(
                f"envs={self._values['envs']}, but the environment given has {copies}. For another number, "
                "give an id or a function that makes one environment"
            )
        values = self._unnamed_values(agent, env_name, resumed) | self._values
        values |= {"envs": copies} if copies else {}
        if rollout := getattr(agent.settings_type.among(values), "rollout", 0):
            envs = LoopSettings.among(values).envs  # every step of a rollout must come from the same policy
            values["rollout"] = math.ceil(rollout / envs) * envs
        steps, decay = LoopSettings.among(values).steps, values.get("decay_steps", 0)
        if 0 < decay < steps and "decay_steps" not in self._values:
            warnings.warn(
                f"the preset lets learning rates fall to 2% by step {decay:,} of {steps:,}. In a new run, "
                "set decay_steps to make use of the rest",
                stacklevel=3,
            )
        return Plan(agent, reason, env_name, values, frozenset(self._values))

    def saved(self, backend: str, plan: Plan, as_built: Settings) -> dict[str, Any]:
        """What goes into settings.toml. It names the environment only if that name makes it again.

        `as_built` are the agent's settings, which a subclass may have changed. So may the number of ranks,
        for `rollout`, and that is not kept.
        """
        repeatable = can_be_saved(self.arguments)
        saved = {
            "env_id": make.name_of(self.required_env()) if repeatable else "",
            "algo": plan.algo,
            "preset": self.preset,
            **({"demos": self.demos} if self.demos else {}),
            **({CUSTOM_NETWORKS: self._networks} if self._networks else {}),
        }
        values = {name: value for group in plan.groups() for name, value in dataclasses.asdict(group).items()}
        values |= {name: value for name, value in dataclasses.asdict(as_built).items() if name != "rollout"}
        return saved | {"backend": backend, "env": self.arguments if repeatable else {}} | values
