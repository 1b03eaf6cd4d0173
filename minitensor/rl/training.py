"""`train`: from an environment and settings to a run folder with a policy in it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.backends import selection
from minitensor.config.memory import check_memory
from minitensor.datasets.demonstrations import recorded_on
from minitensor.envs import make
from minitensor.envs.episodes import construction_seed
from minitensor.envs.goal_functions import goal_function
from minitensor.envs.origin import Origin
from minitensor.envs.wrappers import statistics_warning
from minitensor.policy.policy import Policy
from minitensor.processes import launcher
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.ranks import Ranks, Shard, building_for, current_shard
from minitensor.rl import staffing, supervisor
from minitensor.rl.agents.agent import Agent
from minitensor.rl.agents.bc import BC
from minitensor.rl.agents.off_policy import OffPolicyAgent
from minitensor.rl.algorithms import ReplaySettings
from minitensor.rl.configuration import Configuration, Plan, defaults_of
from minitensor.rl.loop import Loop
from minitensor.rl.replay.hindsight import HindsightReplay
from minitensor.rl.replay.ring import Replay
from minitensor.rl.schedule import (
    CloningSchedule,
    LoopSettings,
    PaceSettings,
    ReplaySchedule,
    RolloutSchedule,
    Schedule,
)
from minitensor.rl.supervisor import Callback
from minitensor.runs import folder as run_folder
from minitensor.runs import resuming
from minitensor.runs.checkpoint import Identity
from minitensor.runs.metrics import Metrics
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations


@dataclass(frozen=True)
class Run:
    policy: Policy
    metrics: list[Metrics]  # the rows of metrics.csv
    folder: Path


def make_replay(
    env: make.AnyEnv, spaces: tuple[Any, Any], settings: ReplaySettings, loop: LoopSettings
) -> Replay:
    shard = current_shard()
    most = shard.steps_by(
        loop.steps + shard.envs * (not shard.is_whole)
    )  # a resumed rank may be a turn ahead
    capacity = min(shard.part("buffer_size", settings.buffer_size), most)
    options: dict[str, Any] = {"capacity": capacity, "seed": loop.seed, "envs": loop.envs}
    options |= {
        name: getattr(settings, name) for name in ("n_step", "prioritized", "priority_alpha", "priority_beta")
    }
    if settings.her == "off" or not Observations.of(spaces[0]).goal_width:
        return Replay(*spaces, **options)
    reward, terminated = (goal_function(env, name) for name in ("compute_reward", "compute_terminated"))
    if reward is None:
        raise ValueError(
            "the environment has goals but no compute_reward(achieved_goal, desired_goal, info), which "
            "hindsight needs: add that method, or set her=off"
        )
    return HindsightReplay(
        *spaces, reward, terminated, strategy=settings.her, fraction=settings.her_fraction, **options
    )


def make_agent(
    plan: Plan, env: make.AnyEnv, spaces: tuple[Any, Any], **networks: Any
) -> tuple[Agent, Schedule]:
    """`env` is one copy, which is asked only for its goal functions."""
    loop, values = staffing.own_settings(plan, current_shard()), plan.values
    own = {name: values[name] for name in plan.agent_class.settings_type.names() if name in values}
    build: Any = plan.agent_class
    if not issubclass(plan.agent_class, OffPolicyAgent):
        agent = build(*spaces, seed=loop.seed, **networks, **own)
        return agent, CloningSchedule(agent) if isinstance(agent, BC) else RolloutSchedule(agent)
    replay = make_replay(env, spaces, ReplaySettings.among(values), loop)
    agent = build(*spaces, replay, seed=loop.seed, **networks, **own)
    return agent, ReplaySchedule(agent, PaceSettings.among(values))


def _check_memory(staff: staffing.Staff, origin: Origin, ranks: Ranks, has_own_networks: bool) -> None:
    settings: dict[str, Any] = {"workers": staff.workers}
    for group in staff.plan.groups():
        settings |= asdict(group)
    if has_own_networks:
        del settings["hidden"]
    observation_space, action_space = make.spaces(origin.env)
    check_memory(
        settings,
        Observations.of(observation_space).width,
        actions_of(action_space).width,
        ranks=ranks.size,
        on_host=selection.current().is_host,
        python_envs=origin.can_copy and not make.tensor_env(origin.env),
    )


def _show_demonstrations(agent: Agent, dataset: str, env_name: str) -> None:
    if not dataset:
        if isinstance(agent, BC):
            raise ValueError("bc clones a dataset: name one with --demos. `minitensor record` makes them")
        return
    agent.learn_from(dataset)
    if (other := recorded_on(dataset)) not in ("", env_name):
        warnings.warn(
            f"{dataset} was recorded on {other}, and its rewards are used as they are", stacklevel=3
        )


@contextlib.contextmanager
def _named_folder(out: state.PathLike | None, plan: Plan, ranks: Ranks) -> Iterator[Path]:
    """As rank 0 has it. One that is made here, and is still empty at the end, is removed."""
    is_ours, name = out is None and not ranks.rank, f"{plan.env_name}-{plan.algo}"
    out = run_folder.new_folder(f"{name}-seed{LoopSettings.among(plan.values).seed}") if is_ours else out
    message = {"folder": to_bytes(out and os.fspath(out))}
    folder = Path(from_bytes(ranks.scatter([message] * ranks.size)["folder"]))
    try:
        yield folder
    finally:
        if is_ours:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _heading(loop: Loop, plan: Plan, ranks: int, workers: int, folder: Path) -> str:
    agent, envs = loop.agent, loop.settings.envs
    is_raised = envs != LoopSettings.among(plan.values).envs and not isinstance(agent, BC)
    counts = {"rank": ranks * (ranks > 1), "worker": workers, "environment": envs * is_raised}
    method = type(agent).__name__ + "+HER" * isinstance(getattr(agent, "replay", None), HindsightReplay)
    parts = [f"{loop.settings.steps:,} steps", *[f"from step {agent.steps:,}"] * bool(agent.steps)]
    parts += [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
    heading = f"{method} on {plan.env_name}: {', '.join(parts)}, backend {agent._backend.name}, in {folder}"
    return heading + f"\n{plan.algo} was chosen for {plan.reason}; --algo names another" * bool(plan.reason)


def train(
    env: make.EnvSource | None = None,
    algo: str | type[Agent] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: state.PathLike | None = None,
    *,
    config: state.PathLike | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    mpi: bool = True,
    **settings: Any,
) -> Run:
    """Train an agent in the folder `out`, or go on with the run that is there.

    `env` is a Gymnasium id, "module:Id", "module:function", a function that makes an environment, or an
    environment, which may be a vector one. Settings come from the defaults, then `preset`, then the TOML file
    `config`, then the arguments; one named "env.key" is passed to the environment. Without `algo`, the
    spaces choose the agent. One with a replay buffer uses hindsight wherever there are goals. `callback` gets
    each row of metrics, and stops the run by returning True. `demos` names a Minari dataset to learn from.
    A run that is resumed keeps its own algorithm and settings, where none is named.

    In a process that mpiexec or srun started, all the ranks train one agent, unless `mpi` is false.
    """
    with launcher.joined(mpi) as ranks, contextlib.ExitStack() as stack:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of a row of metrics, got {callback!r}")
        networks = {name: settings.pop(name) for name in ("actor", "critic") if name in settings}
        named = {"algo": algo, "steps": steps, "seed": seed, **settings}
        custom = [name for name, network in networks.items() if network is not None]
        given = Configuration(env, config, named, custom, resuming.saved_settings(out, ranks))
        options, source = dict(given.execution), given.required_env()
        backend = selection.current() if (name := options.pop("backend")) is None else selection.named(name)
        workers = options.pop("workers")
        stack.enter_context(selection.configured(backend, **options))

        opened = stack.enter_context(make.opened(source, given.arguments, construction_seed(given.seed, 0)))
        origin, single = Origin(source, given.arguments, opened), stack.enter_context(make.one_copy(opened))
        statistics = make.statistics_wrappers(opened, single)
        for wrapper, scaled in statistics.items():
            warnings.warn(statistics_warning(wrapper, scaled), stacklevel=2)
        plan = given.plan(opened, single)
        staff = staffing.staff(plan, origin, ranks, workers)
        _check_memory(staff, origin, ranks, has_own_networks=bool(networks))
        with building_for(Shard(Ranks() if staff.crew else ranks, staff.plan.values["envs"])):
            agent, schedule = make_agent(staff.plan, single, make.spaces(opened), **networks)
        _show_demonstrations(agent, given.demos, plan.env_name)
        folder = stack.enter_context(_named_folder(out, plan, ranks))
        # Workers are forked here, so that they hold neither the folder's lock nor a restored buffer.
        sets_threads = backend.name == "cpu" and options["threads"] is None
        loop, workers = stack.enter_context(
            staffing.looping(agent, schedule, origin, staff, ranks, sets_threads)
        )
        if ranks.rank:
            supervisor.assist(loop)
            return Run(agent.policy(), [], folder)

        saved = given.saved(backend.name, plan, agent.settings)
        identity = {name: value for name, value in saved.items() if name != "env"}
        identity |= {"environment": plan.env_name}
        identity |= {"demonstrations": agent._demonstrated} if given.demos else {}
        identity |= {f"env.{key}": value for key, value in given.arguments.items()}
        stack.enter_context(run_folder.claimed(folder))
        spaces = resuming.describe_spaces(*make.spaces(opened))
        run = Identity(identity, spaces, resuming.describe_spec(opened, single))
        supervising = supervisor.Supervisor(
            folder, loop, saved, run, defaults_of(plan.agent_class), statistics
        )
        if progress:
            print(_heading(loop, plan, ranks.size, workers, folder), flush=True)
        metrics = supervising.run(callback, progress)
    if not agent.updates and agent.steps == loop.settings.steps:
        warnings.warn(
            f"nothing was learnt: the run ended at step {agent.steps:,}, and updates begin at "
            f"{max(schedule.random_steps, loop.first_step + schedule.every):,} ({schedule.when})",
            stacklevel=2,
        )
    return Run(supervising.policy(), metrics, folder)
