"""Choosing how a run's steps are collected: how many copies, of what kind, and in which processes."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from minitensor.backends import selection
from minitensor.envs import make
from minitensor.envs.copies import Copies, SeparateCopies
from minitensor.envs.vector import as_copies
from minitensor.envs.workers import CAN_FORK
from minitensor.rl.agents.agent import Agent
from minitensor.rl.feed import Feed
from minitensor.rl.recorded_feed import RecordedFeed
from minitensor.rl.rounds import LocalRounds, Rounds, WorkerRounds
from minitensor.rl.schedule import LoopSettings, Schedule
from minitensor.tasks import TensorCopies

_MOST_ROWS = 2**15  # in a round that may be cut anywhere


def cores_at_hand() -> int:
    """Those that the process may use, or MINITENSOR_THREADS."""
    cores: int = selection.named("cpu").options()["threads"]
    return cores


def count_workers(asked: int | None, envs: int, lagged: bool, can_copy: bool, cores: int) -> int:
    if asked is None:
        if not (can_copy and CAN_FORK) or cores == 1:
            return 0
        if lagged:  # the learner works meanwhile, and needs cores too unless it has a GPU
            return min(envs, cores // 2 if selection.current().is_host else cores - 1)
        return min(envs, cores) if envs > 1 else 0
    if asked and not can_copy:
        raise ValueError(
            f"workers={asked} needs an id or a function that makes one environment. A vector environment, or "
            "one that is already made, steps in this process"
        )
    if asked and not CAN_FORK:
        raise ValueError(
            f"workers={asked} needs fork(), which this system lacks. workers=0 gives the same run"
        )
    if asked > envs:
        warnings.warn(
            f"workers={asked}, but envs={envs}, and each worker needs a copy of the environment: "
            "raise envs to use them all",
            stacklevel=2,
        )
    return min(asked, envs)


def is_recorded(env: make.AnyEnv, agent: Agent, schedule: Schedule, workers: int | None) -> bool:
    """Whether the environment steps inside the agent's recording. It refuses what cannot then apply."""
    if not make.tensor_env(env) or agent._overrides("act"):
        return False
    on_host = {
        "workers": workers,
        "policy_lag": schedule.lagged,
        "act_on_cpu": getattr(agent, "_cpu_copy", None),
    }
    for name in filter(on_host.get, on_host):
        raise ValueError(
            f"{make.id_of(env)} steps inside the recorded program, so {name} does not apply to it"
        )
    return True


@contextlib.contextmanager
def _open_copies(
    source: make.EnvSource, arguments: Mapping[str, Any], env: make.AnyEnv, count: int
) -> Iterator[Copies]:
    # Only an id is sure to give the stock task. Other environments should not wait for MuJoCo to load.
    if (
        isinstance(source, str)
        and ":" not in source
        and "gymnasium_robotics" in type(env.unwrapped).__module__
    ):
        from minitensor.envs import fetch

        if fetch.can_batch(env):
            yield fetch.FetchCopies(env, count)
            return
    with contextlib.ExitStack() as stack:
        envs: list[Any] = [stack.enter_context(make.opened(source, arguments)) for _ in range(count)]
        if len({id(one.unwrapped) for one in [env, *envs]}) <= count:
            raise ValueError("with several copies or a worker, each call must make a new environment")
        yield SeparateCopies(envs)


def _most_ticks(settings: LoopSettings, schedule: Schedule) -> int:
    return math.ceil((schedule.every if schedule.lagged else min(schedule.every, _MOST_ROWS)) / settings.envs)


def recorded_feed(agent: Agent, env: make.AnyEnv, settings: LoopSettings, schedule: Schedule) -> RecordedFeed:
    found = make.tensor_env(env)
    assert found is not None
    copies = TensorCopies(found[0], settings.envs, settings.seed, limit=found[1])
    return RecordedFeed(agent, copies, _most_ticks(settings, schedule))


@contextlib.contextmanager
def feeding(
    agent: Agent,
    source: make.EnvSource,
    arguments: Mapping[str, Any],
    env: make.AnyEnv,
    settings: LoopSettings,
    schedule: Schedule,
    workers: int,
) -> Iterator[Feed]:
    """`env` is the one that evaluation uses."""
    open_copies = functools.partial(_open_copies, source, arguments, env)
    envs, seed, ticks = settings.envs, settings.seed, _most_ticks(settings, schedule)
    shares_env = not workers and (envs == 1 or make.is_vector(env))
    with contextlib.ExitStack() as stack:
        rounds: Rounds
        if workers:
            timeout = settings.worker_timeout
            rounds = WorkerRounds(
                agent, open_copies, envs=envs, workers=workers, most_ticks=ticks, seed=seed, timeout=timeout
            )
            stack.callback(rounds.close)
        else:
            copies = as_copies(env) if shares_env else stack.enter_context(open_copies(envs))
            if not (copies.seeds_each_episode or make.is_made(source)):  # evaluation would end its episodes
                second = stack.enter_context(make.opened(source, arguments))
                copies, shares_env = as_copies(second), second is env
            rounds = LocalRounds(agent, copies, range(envs), ticks, seed, may_end_early=not schedule.lagged)
        yield Feed(rounds, envs, agent._columns, schedule.lagged, shares_env)
