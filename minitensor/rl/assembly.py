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
from minitensor.envs.goal_functions import goal_functions
from minitensor.envs.preprocessing import Preprocessing
from minitensor.envs.symmetries import Symmetry
from minitensor.envs.wrappers import statistics_warning
from minitensor.processes.ranks import Ranks
from minitensor.rl.agent import Agent, Task
from minitensor.rl.configuration import Configuration, Plan
from minitensor.rl.runners.layout import choose_layout
from minitensor.rl.runners.runner import Layout, Runner
from minitensor.rl.runners.sync import own_settings
from minitensor.rl.shard import Shard, building_for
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


@contextlib.contextmanager
def assembled(given: Configuration, ranks: Ranks, networks: Mapping[str, Any]) -> Iterator[Assembly]:
    """In the block, the environment for evaluation is open."""
    source = given.required_env()
    seed = construction_seed(given.seed, 0)
    with make.opened(source, given.arguments, seed) as raw, make.one_copy(raw) as single:
        plan = given.plan(raw, single)
        env = Preprocessing.among(plan.values).wrap(raw)
        factory = EnvFactory(source, given.arguments, env)
        statistics = make.statistics_wrappers(raw, single)
        for wrapper, scaled in statistics.items():
            warnings.warn(statistics_warning(wrapper, scaled), stacklevel=2)

        workers = given.execution["workers"]
        runner_class, layout = choose_layout(plan.runner, plan.values, plan.named, factory, ranks, workers)
        _check_memory(plan._replace(values=layout.values), layout, factory, bool(networks))
        agent = _make_agent(plan, layout, runner_class.shard_of(layout), factory, single, networks)
        _show_demonstrations(agent, given.demos, plan.env_name)

        saved = given.saved(agent.own_backend.name, plan, agent.settings)
        settings = {name: value for name, value in saved.items() if name != "env"}
        settings |= {f"env.{key}": value for key, value in given.arguments.items()}
        settings |= {"algo": plan.algo, "environment": plan.env_name}
        if given.demos:
            settings["demonstrations"] = agent.dataset_digest
        spaces = resuming.describe_spaces(*make.spaces(env))
        identity = Identity(settings, spaces, resuming.describe_spec(raw, single))
        yield Assembly(plan, runner_class(agent, factory, layout), saved, identity, statistics)


def _check_memory(plan: Plan, layout: Layout, factory: EnvFactory, has_own_networks: bool) -> None:
    settings = plan.all_values() | {"workers": layout.workers}
    if has_own_networks:
        del settings["hidden"]
    observation_space, action_space = make.spaces(factory.env)
    observations = Observations.of(observation_space, str(settings["images"]))
    check_memory(
        settings,
        observations.width,
        actions_of(action_space).width,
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
        return plan.agent_class.for_run(task, layout.values, **networks)


def _symmetries(plan: Plan, single: Any) -> Sequence[Symmetry]:
    if not plan.values.get("symmetries"):
        return ()
    symmetries = make.symmetries_of(single)
    if "symmetries" in plan.named and not symmetries:
        warnings.warn(f"symmetries is on, but {plan.env_name} declares none", stacklevel=2)
    return symmetries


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
