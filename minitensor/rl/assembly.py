"""Putting a run together: from its configuration to an environment, an agent and a runner."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.backends import selection
from minitensor.config.memory import check_memory
from minitensor.config.run import RunSettings
from minitensor.datasets.demonstrations import recorded_on
from minitensor.envs import make
from minitensor.envs.episodes import construction_seed
from minitensor.envs.factory import EnvFactory
from minitensor.envs.game import game_in
from minitensor.envs.goal_functions import goal_functions
from minitensor.envs.masks import has_masks
from minitensor.envs.preprocessing import Preprocessing
from minitensor.envs.symmetries import Symmetry
from minitensor.envs.wrappers import statistics_warning
from minitensor.processes.ranks import Ranks
from minitensor.rl import fine_tuning
from minitensor.rl.agent import Agent, Task
from minitensor.rl.algorithms.dagger import DAgger
from minitensor.rl.configuration import Configuration, Plan
from minitensor.rl.input_layout import additions_for
from minitensor.rl.named_policy import policy_named
from minitensor.rl.overrides import sees_only_observations
from minitensor.rl.recurrent import state_width
from minitensor.rl.runners.layout import choose_layout
from minitensor.rl.runners.runner import Layout, Runner
from minitensor.rl.runners.sync import own_settings
from minitensor.rl.shard import Shard, building_for
from minitensor.rl.teams import assembly as teams
from minitensor.runs import resuming
from minitensor.runs.checkpoint import Identity
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations


class Assembly(NamedTuple):
    plan: Plan
    runner: Runner  # not yet running
    saved: dict[str, Any]  # for settings.toml
    identity: Identity  # which a checkpoint must match
    statistics_wrappers: dict[str, str]  # that the saved policy does not include
    eval_env: make.AnyEnv | None  # if it is apart from training's
    matches: dict[str, make.AnyEnv]  # in self-play, the evaluation's game against each fixed opponent


@contextlib.contextmanager
def assembled(given: Configuration, ranks: Ranks, networks: Mapping[str, Any]) -> Iterator[Assembly]:
    """In the block, the environment for evaluation is open."""
    source = given.required_env()
    seed = construction_seed(given.seed, 0)
    with contextlib.ExitStack() as stack:
        raw = stack.enter_context(make.opened(source, given.arguments, seed))
        single = stack.enter_context(make.one_copy(raw))
        plan = given.plan(raw, single)
        env = _wrapped(raw, plan)
        plan = _with_masks_settled(plan, env)
        eval_env = None
        raw_eval_env = raw
        if apart := given.evaluation_env():
            raw_eval_env = stack.enter_context(make.opened(*apart, seed))
            eval_env = _wrapped(raw_eval_env, plan)
            _check_same_spaces(env, eval_env)
        opponents = teams.opponents_by_name(plan.values)
        matches = {name: _wrapped(raw_eval_env, plan, path) for name, path in opponents.items()}
        factory = EnvFactory(source, given.arguments, env)
        statistics = make.statistics_wrappers(raw, single)
        for wrapper, scaled in statistics.items():
            warnings.warn(statistics_warning(wrapper, scaled), stacklevel=2)

        workers = given.execution["workers"]
        runner_class, layout = choose_layout(plan.runner, plan.values, plan.named, factory, ranks, workers)
        _check_memory(plan._replace(values=layout.values), layout, factory, bool(networks))
        agent = _make_agent(plan, layout, runner_class.shard_of(layout), factory, single, networks)
        if eval_env is not None:
            _check_same_masks(agent, eval_env)
        spaces = resuming.describe_spaces(*make.spaces(env))
        if given.init:
            fine_tuning.take_networks(agent, given.init, spaces)
        _show_demonstrations(agent, given.demos, plan.env_name)
        _give_teacher(agent, given.teacher)

        saved = given.saved(agent.own_backend.name, plan, agent.settings)
        settings = {name: value for name, value in saved.items() if name != "env"}
        settings |= {f"env.{key}": value for key, value in given.arguments.items()}
        settings |= {"algo": plan.algo, "environment": plan.env_name}
        if given.demos:
            settings["demonstrations"] = agent.dataset_digest
        identity = Identity(settings, spaces, resuming.describe_spec(raw, single))
        runner = runner_class(agent, factory, layout)
        yield Assembly(plan, runner, saved, identity, statistics, eval_env, matches)


def _wrapped(raw: make.AnyEnv, plan: Plan, opponent: str = "") -> make.AnyEnv:
    """The environment as the agent sees it."""
    if plan.is_game and game_in(raw):
        raw = teams.as_trained(raw, plan.agent_class, plan.values, opponent)
    env: make.AnyEnv = Preprocessing.among(plan.values).wrap(raw)
    return env


def _with_masks_settled(plan: Plan, env: make.AnyEnv) -> Plan:
    """An agent knows only the spaces, so it is told of masks that come from a method or an info."""
    settings = plan.agent_class.settings_type.among(plan.values)
    is_bypassed = sees_only_observations(plan.agent_class)
    name = plan.agent_class.__name__
    if is_bypassed and (settings.history > 1 or state_width(settings)):
        raise ValueError(
            f"{name} has an act() or an observe() of its own, so history and recurrent cannot work"
        )
    if settings.masks != "auto" or not has_masks(env):
        return plan
    observation_space, action_space = make.spaces(env)
    if Observations.of(observation_space).own_mask_width == actions_of(action_space).mask_width:
        return plan
    if is_bypassed:
        warnings.warn(
            f"{name} has an act() or an observe() of its own, which sees a mask only under the "
            "observation's key \"action_mask\". So the environment's masks are not used",
            stacklevel=2,
        )
        return plan
    return plan._replace(values=plan.values | {"masks": "on"})


def _check_same_spaces(env: make.AnyEnv, eval_env: make.AnyEnv) -> None:
    def summary(one: make.AnyEnv) -> str:
        observation_space, action_space = make.spaces(one)
        return f"{Observations.of(observation_space).summary()}; {actions_of(action_space).summary()}"

    if summary(env) != summary(eval_env):
        raise ValueError(f"eval_env has {summary(eval_env)}, but the training environment has {summary(env)}")


def _check_same_masks(agent: Agent, eval_env: make.AnyEnv) -> None:
    is_masked = agent.schema.observations.additions.mask > 0
    if agent.settings.masks != "off" and has_masks(eval_env) != is_masked:
        which = "the training environment" if is_masked else "eval_env"
        raise ValueError(f"only {which} gives action masks: give them in both, or set masks=off")


def _check_memory(plan: Plan, layout: Layout, factory: EnvFactory, has_own_networks: bool) -> None:
    settings = plan.all_values() | {"workers": layout.workers}
    if has_own_networks:
        del settings["hidden"]
    observation_space, action_space = make.spaces(factory.env)
    observations = Observations.of(observation_space, str(settings["images"]))
    actions = actions_of(action_space)
    additions = additions_for(observation_space, actions, plan.agent_class.settings_type.among(plan.values))
    check_memory(
        settings,
        observations.width * additions.history,
        actions.width,
        added_width=additions.mask + additions.state + additions.noise,
        images=observations.images,
        ranks=layout.ranks.size,
        on_host=selection.current().is_host,
        python_envs=factory.can_copy and not make.tensor_env(factory.env),
    )


def _make_agent(
    plan: Plan, layout: Layout, shard: Shard, factory: EnvFactory, single: Any, networks: Mapping[str, Any]
) -> Agent:
    settings = own_settings(RunSettings.among(layout.values), shard)
    spare_steps = 0 if shard.is_whole else shard.envs  # a resumed rank may be a turn ahead
    task = Task(
        spaces=make.spaces(factory.env),
        goal_functions=lambda: goal_functions(single),
        seed=settings.seed,
        steps=shard.steps_by(settings.steps + spare_steps),
        envs=len(shard.copies),
        symmetries=_symmetries(plan, single),
    )
    with building_for(shard):
        if game := game_in(single):
            if layout.ranks.size > 1:
                raise ValueError(
                    "a PettingZoo environment trains on one machine, with workers: leave out mpiexec"
                )
            return teams.make_team(game, plan.agent_class, task, layout.values, networks)
        return plan.agent_class.for_run(task, layout.values, **networks)


def _symmetries(plan: Plan, single: Any) -> Sequence[Symmetry]:
    if not plan.values.get("symmetries"):
        return ()
    symmetries = make.symmetries_of(single)
    if "symmetries" in plan.named and not symmetries:
        warnings.warn(f"symmetries is on, but {plan.env_name} declares none", stacklevel=2)
    return symmetries


def _give_teacher(agent: Agent, teacher: Any) -> None:
    if not isinstance(agent, DAgger):
        if teacher is not None:
            raise ValueError(f"a teacher is for algo=dagger, and the agent is {agent.method_name().lower()}")
    elif teacher is None:
        raise ValueError("dagger imitates a teacher: name a run's folder or module:function with --teacher")
    else:
        agent.learn_from_teacher(policy_named(teacher))


def _show_demonstrations(agent: Agent, dataset: str, env_name: str) -> None:
    if dataset:
        agent.learn_from(dataset)
        if (other := recorded_on(dataset)) not in ("", env_name):
            warnings.warn(
                f"{dataset} was recorded on {other}, and its rewards are used as they are", stacklevel=3
            )
    elif not agent.needs_steps:
        raise ValueError(
            f"{agent.method_name().lower()} clones a dataset: name one with --demos. "
            "`minitensor record` makes them"
        )
