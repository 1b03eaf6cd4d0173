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
from minitensor.config.population import PopulationSettings
from minitensor.config.presets import algo_of_preset, load_preset
from minitensor.config.run import RunSettings
from minitensor.config.schedule import Schedule, as_written
from minitensor.config.settings import Settings
from minitensor.datasets.demonstrations import folder_of
from minitensor.envs import make
from minitensor.envs.game import Game, game_in
from minitensor.rl import fine_tuning, named_policy, registry
from minitensor.rl.agent import Agent
from minitensor.rl.registry import ALGORITHMS, defaults_of, groups_of
from minitensor.rl.runners.apex import ApexSettings
from minitensor.rl.runners.batched import TunerSettings
from minitensor.rl.runners.layout import RUNNERS, check_suits
from minitensor.rl.teams.assembly import check_suits_game, settled_self_play
from minitensor.rl.teams.settings import TeamSettings
from minitensor.runs import migrations, settings_file
from minitensor.runs.networks import read_networks
from minitensor.runs.settings_file import CUSTOM_NETWORKS
from minitensor.spaces.observations import Observations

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
    "teacher",
    "init",
    "eval_env",
    "eval_env_kwargs",
    "stop_at_return",
    "stop_at_success",
    "max_minutes",
    "log_info",
    "queue_size",
    "opponents",
    *TunerSettings.names(),
)
_LOW_FLOOR = 0.02  # of the learning rates: at this share, little is learnt
_SOURCES = ("demos", "teacher", "init", "eval_env", "eval_env_kwargs")
_GENERAL = ("env_id", "algo", "runner", "preset", *_SOURCES, *EXECUTION)
_NONE_MEANS_UNSET = ("algo", "runner", "preset", "steps", "seed", "env_kwargs", *_SOURCES, *EXECUTION)


class Plan(NamedTuple):
    """A configuration, settled for one environment."""

    agent_class: type[Agent]
    reason: str  # why that agent, if nobody named one
    runner: str
    env_name: str
    values: dict[str, Any]  # the settings that are not left to their defaults
    named: frozenset[str]  # and of those, the ones that the user gave
    is_game: bool = False  # whether the environment is PettingZoo's

    @property
    def algo(self) -> str:
        return self.agent_class.__name__.lower()

    def groups(self) -> list[Settings]:
        return [group.among(self.values) for group in groups_of(self.agent_class, self.runner, self.is_game)]

    def all_values(self) -> dict[str, Any]:
        return {name: value for group in self.groups() for name, value in dataclasses.asdict(group).items()}


def _keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(
            f"{name} must map the names of arguments to values, as in {{g = 9.81}}; got {value!r}"
        )
    return dict(value)


def _flattened(config: dict[str, Any], env: make.EnvSource | None) -> dict[str, Any]:
    """A file's [env] table as `env.key` settings. They are dropped if they were for another environment."""
    arguments = config.pop("env", {})
    if not isinstance(arguments, dict):
        raise TypeError("env must be a table of the environment's arguments; its name goes in env_id")
    arguments = arguments | _keywords("env_kwargs", config.pop("env_kwargs", {}))
    for name in ("env_id", "algo", "runner", "preset", "demos", "init", "eval_env", "backend", "executor"):
        if not isinstance(config.get(name, ""), str):
            raise TypeError(f"{name} must be text in quotes, got {config[name]!r}")
    if env is not None and config.get("env_id", "") not in ("", make.name_of(env)):
        return config
    return config | {f"env.{key}": value for key, value in arguments.items()}


def _check_general(values: dict[str, Any]) -> None:
    """Check and convert, in place, the settings that belong to no group."""
    if str(values.get("algo")).lower() == "apex":  # it is a runner, and the action space chooses its agent
        del values["algo"]
        if values.setdefault("runner", "apex") != "apex":
            raise ValueError(f"apex has a runner of its own: leave out runner={values['runner']}")
    if isinstance(values.get("her"), bool):
        values["her"] = "future" if values["her"] else "off"
    for name in values.keys() & {"threads", "threads_per_block", "workers"}:
        values[name] = whole_setting(name, values[name], 0 if name == "workers" else 1)
    for name in values.keys() & {"backend", "executor", "preset", "runner"}:
        if isinstance(values[name], str):
            values[name] = values[name].lower()
    if values.get("backend", "cpu") not in selection.NAMES:
        raise unknown("backend", values["backend"], selection.NAMES)
    if values.get("runner", "sync") not in tuple(RUNNERS):
        raise unknown("runner", values["runner"], RUNNERS)


def _check_groups(values: dict[str, Any], agent: type[Agent] | None, runner: str | None, reason: str) -> None:
    """Check and convert the rest. Until the agent is known, a setting of any built-in one will do."""
    agents = [agent] if agent else list(ALGORITHMS.values())
    groups = dict.fromkeys(group for one in agents for group in groups_of(one, runner, is_game=True))
    groups[PopulationSettings] = None
    known = [*(name for group in groups for name in group.names()), *_GENERAL]
    for name in values:
        if name in known or name.startswith("env."):
            continue
        owners = [algo for algo, other in ALGORITHMS.items() if name in defaults_of(other)]
        if name in ApexSettings.names():
            raise ValueError(f"{name} is a setting of algo=apex")
        if not (agent and owners):
            raise unknown_setting(name, known)
        which = agent.__name__.lower() + (f", which was chosen for {reason}," if reason else "")
        hint = equivalent_of(name, known)
        raise ValueError(f"{which} has no setting {name!r}.{hint} It is for algo={', '.join(owners)}")
    for group in groups:
        values.update(group.check_each(values))


def _spread(schedule: Schedule, steps: int, saved: Any) -> Schedule:
    """A run that is resumed with more steps keeps the schedule that it began with."""
    has_points = isinstance(saved, list) and all(isinstance(point, list) for point in saved)
    return schedule.spread_over(saved[-1][0] if has_points else steps)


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
        self._config = config
        self._networks = sorted(networks)
        self._resumed = dict(resumed or {})
        self._given = {
            name: value for name, value in given.items() if value is not None or name not in _NONE_MEANS_UNSET
        }
        arguments = _keywords("env_kwargs", self._given.pop("env_kwargs", {}))
        self._given = state.prefixed("env", arguments) | self._given
        _check_general(self._given)
        self._agent = registry.agent_named(self._given["algo"]) if "algo" in self._given else None
        self._from_file: dict[str, Any] = {}
        self._file_format: int | None = None
        if config is not None:
            self._read(config, env)
        self._runner = (self._resumed | self._from_file | self._given).get("runner")
        _check_general({"runner": self._runner or "sync"})
        self._check_for(self._agent)

        self._values = values = self._from_file | self._given
        self.env: make.EnvSource | None = (values.get("env_id") or None) if env is None else make.adapted(env)
        self.arguments = state.under("env", values)
        if config is not None:
            from_file = {key: v for key, v in self.arguments.items() if f"env.{key}" not in self._given}
            name = make.name_of(self.env or "")
            settings_file.check_environment(config, name, from_file, user_named_it=env is not None)
        self.preset = values.get("preset", self._resumed.get("preset", "default"))
        self.seed: int = RunSettings.among(self._resumed | values).seed
        self.population = PopulationSettings.among(self._resumed | values)
        self.execution = {name: values.get(name) for name in EXECUTION}
        demos = values.get("demos", "")
        if not isinstance(demos, str | os.PathLike):
            raise TypeError(f"demos must be a dataset's folder or id, got {demos!r}")
        self.demos = str(folder_of(demos)) if demos else ""
        self.teacher = values.get("teacher")
        if config is not None and self.teacher is not None and "teacher" not in self._given:
            settings_file.check_teacher(config, str(self.teacher))
        self._read_evaluation_env()
        self._read_init(values.get("init"))

    def _read_init(self, init: Any) -> None:
        """A resumed run has weights of its own, and its source may be gone."""
        self.init = read_networks(init) if init and not self._resumed else None
        self.init_name = os.fspath(init) if isinstance(init, str | os.PathLike) else ""
        if self._resumed:
            saved = self._resumed.get("init", "")
            if self.init_name not in ("", saved):
                warnings.warn(
                    f"init={self.init_name} is not used, since this folder holds a run to go on with. To "
                    "start from it, choose another folder",
                    stacklevel=4,
                )
            self.init_name = saved

    def _read_evaluation_env(self) -> None:
        """Given only arguments, it is the training environment with those changed."""
        values = self._values
        self.eval_env: make.EnvSource | None = make.adapted(values.get("eval_env") or None)
        self.eval_arguments = _keywords("eval_env_kwargs", values.get("eval_env_kwargs", {}))
        if self._config is not None and self._from_file.keys() & {"eval_env", "eval_env_kwargs"}:
            from_file = {} if "eval_env_kwargs" in self._given else self.eval_arguments
            is_from_file = bool(self.eval_env) and "eval_env" not in self._given
            name = make.name_of(self.eval_env or self.env or "")
            settings_file.check_environment(self._config, name, from_file, user_named_it=not is_from_file)

    def evaluation_env(self) -> tuple[make.EnvSource, dict[str, Any]] | None:
        """What to make for evaluation, and with which arguments, if it differs from training's."""
        if self.eval_env is self.env and make.is_made(self.env):  # evaluation must wait for its turn on it
            return None
        if self.eval_env is not None:
            return self.eval_env, self.eval_arguments
        return (self.required_env(), self.arguments | self.eval_arguments) if self.eval_arguments else None

    def _read(self, config: state.PathLike, env: make.EnvSource | None) -> None:
        content, self._file_format = settings_file.read_versioned(config)
        with self._blaming_the_file():
            self._check_networks(content.pop(CUSTOM_NETWORKS, []))
            self._from_file = _flattened(content, env)
            _check_general(self._from_file)
            if self._agent is None and "algo" in self._from_file:
                settings_file.check_agent(config, self._from_file["algo"])
                self._agent = registry.agent_named(self._from_file["algo"])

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

    def _check_for(self, agent: type[Agent] | None, reason: str = "") -> None:
        with self._blaming_the_file():
            _check_groups(self._from_file, agent, self._runner, reason)
        _check_groups(self._given, agent, self._runner, reason)

    def required_env(self) -> make.EnvSource:
        if self.env is None:
            raise ValueError("name an environment, or give a settings file that has an env_id")
        return self.env

    def plan(self, env: make.AnyEnv | None = None, single: Any = None) -> Plan:
        """For the opened environment and one copy of it. With none, the agent is DDPG unless one is named."""
        env_name = "" if env is None else make.id_of(single)
        # With another environment or preset it is another run, which is refused once it has been compared.
        is_same_run = (self._resumed.get("environment"), self._resumed.get("preset")) == (
            env_name,
            self.preset,
        )
        resumed = self._resumed if is_same_run else {}
        agent, reason = self._choose_agent(env, resumed)
        runner = self._runner or agent.runner
        check_suits(runner, agent)
        self._check_for(agent, reason)

        game = None if env is None else game_in(env)
        settled = self._settled_for_game(game, resumed) if game else {}
        circumstances = {
            f"under_{runner}": True,
            "in_games": game is not None,
            "in_self_play": settled.get("self_play") == "on",
            "with_images": env is not None and self._has_images(env, resumed),
            "with_demos": bool(self.demos),
        }
        suffixes = [suffix for suffix, holds in circumstances.items() if holds]
        values = self._unnamed_values(agent, env_name, resumed, suffixes) | self._values | settled
        if game:
            check_suits_game(agent, runner, values)
        elif env is not None:
            self._check_suits_one_agent(agent, env_name)
        values |= self._from_init(agent, values, resumed)
        if env is not None and (copies := make.fixed_copies(self.required_env(), env)):
            if self._values.get("envs", copies) != copies:
                raise ValueError(
                    f"envs={self._values['envs']}, but the environment given has {copies}. For another "
                    "number, give an id or a function that makes one environment"
                )
            values["envs"] = copies
        run = RunSettings.among(values)
        for name, value in values.items():
            if isinstance(value, Schedule) and not value.steps:
                values[name] = _spread(value, run.steps, resumed.get(name))
        if rollout := getattr(agent.settings_type.among(values), "rollout", 0):
            # Every step of a rollout must come from the same policy.
            values["rollout"] = math.ceil(rollout / run.envs) * run.envs
        stalls = 0 < values.get("decay_steps", 0) < run.steps and values.get("decay_floor", 0) <= _LOW_FLOOR
        if stalls and "decay_steps" not in self._values:
            warnings.warn(
                f"the preset lets learning rates fall to 2% by step {values['decay_steps']:,} of "
                f"{run.steps:,}. In a new run, set decay_steps to make use of the rest",
                stacklevel=3,
            )
        return Plan(agent, reason, runner, env_name, values, frozenset(self._values), game is not None)

    def _settled_for_game(self, game: Game, resumed: Mapping[str, Any]) -> dict[str, Any]:
        wanted = self._values.get("self_play", resumed.get("self_play", "auto"))
        return {"self_play": settled_self_play(game, wanted)}

    def _check_suits_one_agent(self, agent: type[Agent], env_name: str) -> None:
        names = [name for name in TeamSettings.names() if name in self._values.keys() - defaults_of(agent)]
        if agent.sees_global_state:
            names.append(agent.__name__.lower())
        for name in names:
            raise ValueError(f"{name} is for a PettingZoo environment, and {env_name} has a single agent")

    def _from_init(
        self, agent: type[Agent], values: Mapping[str, Any], resumed: Mapping[str, Any]
    ) -> dict[str, Any]:
        """If `init` is an argument, these win over a file, which may well be the source's settings.toml."""
        named = self._given if "init" in self._given else self._values
        inherited = {}
        if self.init:
            inherited = fine_tuning.inherited_settings(self.init, agent, named, values)
        elif "init" in self._given:
            inherited = {
                name: resumed[name] for name in fine_tuning.INHERITED if name in resumed and name in values
            }
        return {name: value for name, value in inherited.items() if name not in named}

    def _has_images(self, env: make.AnyEnv, resumed: Mapping[str, Any]) -> bool:
        kept = {**migrations.lacking_settings(resumed, {"images": "auto"}), **resumed} if resumed else {}
        if self.init:
            kept = self.init.settings
        rule = (kept | self._values).get("images", "auto")
        return bool(Observations.of(make.spaces(env)[0], rule).images)

    def _choose_agent(self, env: make.AnyEnv | None, resumed: Mapping[str, Any]) -> tuple[type[Agent], str]:
        if self._agent:
            return self._agent, ""
        if resumed.get("algo") in ALGORITHMS:
            return ALGORITHMS[resumed["algo"]], "the run in this folder"
        if self.teacher is not None:
            return ALGORITHMS["dagger"], "a teacher"
        if self._runner == "apex":
            if env is not None and game_in(env):
                raise ValueError("apex cannot train many agents: use ppo or mappo")
            return registry.agent_for_apex(make.action_space(env)) if env else (ALGORITHMS["dqn"], "")
        if self.init and fine_tuning.algo_of(self.init) in ALGORITHMS:
            source = ALGORITHMS[fine_tuning.algo_of(self.init)]
            imitates = not source.needs_steps or source is ALGORITHMS["dagger"]
            if not imitates or self.demos:  # a cloned policy goes on by RL
                return source, "the networks of init"
        if algo := algo_of_preset(self.preset):
            return ALGORITHMS[algo], f"the preset {self.preset}"
        if env is None:
            return ALGORITHMS["ddpg"], ""
        if game_in(env):
            return ALGORITHMS["ppo"], "many agents"
        return registry.agent_for(*make.spaces(env), bool(self.demos), "critic" in self._networks)

    def _unnamed_values(
        self, agent: type[Agent], env_name: str, resumed: Mapping[str, Any], suffixes: list[str]
    ) -> dict[str, Any]:
        """For the settings that nobody names: a resumed run's own, or else the preset's."""
        tables = list(agent.preset_tables)
        tables += [f"{table}_{suffix}" for suffix in suffixes for table in agent.preset_tables]
        values = {**agent.replay_defaults, **load_preset(self.preset, env_name, tables)}
        values |= registry.own_defaults_of(agent)

        defaults = defaults_of(agent, self._runner, is_game="in_games" in suffixes)
        kept: dict[str, Any] = {}
        if resumed.get("algo") == agent.__name__.lower():
            kept = {name: resumed[name] for name in defaults if name in resumed}
            kept |= migrations.lacking_settings(resumed, defaults)
        elif self._file_format is not None and self._from_file.get("algo") == registry.name_of(agent):
            lacking = migrations.lacking_settings(self._from_file, defaults)
            kept = {name: lacking[name] for name in lacking if not migrations.was_in_first_release(name)}
        if not agent.__init__.__module__.startswith("minitensor."):
            # A subclass's constructor may pass some settings itself, and cannot be given them twice.
            for name in set(agent.settings_type.names()) - values.keys():
                kept.pop(name, None)
        return values | kept

    def saved(self, backend: str, plan: Plan, as_built: Settings) -> dict[str, Any]:
        """What goes into settings.toml. It names the environment only if that name makes it again.

        `as_built` are the agent's settings, which a subclass may have changed. So may the number of ranks,
        for `rollout`, and that is not kept.
        """
        is_repeatable = settings_file.can_be_saved(self.arguments)
        saved: dict[str, Any] = {
            "env_id": make.name_of(self.required_env()) if is_repeatable else "",
            "algo": registry.name_of(plan.agent_class),
            "preset": self.preset,
        }
        if plan.runner != plan.agent_class.runner:
            saved["runner"] = plan.runner
        if self.demos:
            saved["demos"] = self.demos
        if self.teacher is not None and (teacher_name := named_policy.name_of(self.teacher)):
            saved["teacher"] = teacher_name
        if self.init_name:
            saved["init"] = self.init_name
        eval_name = "" if self.eval_env is None else make.name_of(self.eval_env)
        if (eval_name or self.eval_env is None) and settings_file.can_be_saved(
            {"kwargs": self.eval_arguments}
        ):
            named = {"eval_env": eval_name, "eval_env_kwargs": self.eval_arguments}
            saved |= {name: value for name, value in named.items() if value}
        if self._networks:
            saved[CUSTOM_NETWORKS] = self._networks
        saved["backend"] = backend
        saved["env"] = self.arguments if is_repeatable else {}
        saved |= plan.all_values()
        saved |= {name: value for name, value in dataclasses.asdict(as_built).items() if name != "rollout"}
        return {name: as_written(value) for name, value in saved.items()}
