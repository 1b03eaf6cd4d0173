"""Choosing how a run's steps are collected: how many copies, of what kind, and in which processes."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator

from minitensor.backends import selection
from minitensor.envs import make
from minitensor.envs.origin import Origin, construction_seeds
from minitensor.envs.vector import as_copies
from minitensor.processes.workers import CAN_FORK
from minitensor.rl.agents.agent import Agent
from minitensor.rl.feed import Feed
from minitensor.rl.recorded_feed import RecordedFeed
from minitensor.rl.rounds import Chooser, LocalRounds, WorkerRounds
from minitensor.rl.schedule import LoopSettings
from minitensor.tasks import TensorCopies

_MOST_ROWS = 2**15  # in a round that may be cut anywhere


def cores_at_hand(neighbours: int = 1) -> int:
    """MINITENSOR_THREADS, or this process's share of those that it and its neighbours may use."""
    cores: int = selection.named("cpu").options()["threads"]
    return cores if os.environ.get("MINITENSOR_THREADS", "").strip() else max(cores // neighbours, 1)


def check_can_fork(workers: int, can_copy: bool) -> None:
    if workers and not can_copy:
        raise ValueError(
            f"workers={workers} needs an id or a function that makes one environment. A vector environment, "
            "or one that is already made, steps in this process"
        )
    if workers and not CAN_FORK:
        raise ValueError(f"workers={workers} needs fork(), which this system lacks: use workers=0")


def count_workers(asked: int | None, envs: int, lagged: bool, can_copy: bool, cores: int) -> int:
    if asked is None:
        if not (can_copy and CAN_FORK) or cores == 1:
            return 0
        if lagged:  # the learner works meanwhile, and needs cores too unless it has a GPU
            return min(envs, cores // 2 if selection.current().is_host else cores - 1)
        return min(envs, cores) if envs > 1 else 0
    check_can_fork(asked, can_copy)
    if asked > envs:
        warnings.warn(
            f"workers={asked}, but envs={envs}, and each worker needs a copy of the environment: "
            "raise envs to use them all",
            stacklevel=2,
        )
    return min(asked, envs)


def is_recorded(env: make.AnyEnv, agent: Agent) -> bool:
    """Whether the environment steps inside the agent's recording."""
    return bool(make.tensor_env(env)) and not agent._overrides("act")


def _most_ticks(settings: LoopSettings, steps: int, lagged: bool) -> int:
    return math.ceil((steps if lagged else min(steps, _MOST_ROWS)) / settings.envs)


@contextlib.contextmanager
def feeding_on_host(
    agent: Chooser,
    origin: Origin,
    settings: LoopSettings,
    steps: int,
    *,
    lagged: bool = False,
    alone: bool = False,
    on_tick: Callable[[], object] = int,
) -> Iterator[Feed]:
    """In this process, in rounds of about `steps`. If it is `alone`, one copy is the evaluation's own."""
    (source, arguments, env), envs = origin, settings.envs
    seeds = construction_seeds(settings.seed, envs)
    shares_env = not origin.can_copy or (envs == 1 and alone)
    with contextlib.ExitStack() as stack:
        copies = as_copies(env) if shares_env else stack.enter_context(origin.copies(envs, seeds))
        if not (copies.seeds_each_episode or make.is_made(source)):  # evaluation would end its episodes
            second = stack.enter_context(make.opened(source, arguments, seeds[0]))
            copies, shares_env = as_copies(second), second is env
        ticks = _most_ticks(settings, steps, lagged)
        rounds = LocalRounds(agent, copies, range(envs), ticks, settings.seed, not lagged, on_tick)
        yield Feed(rounds, envs, agent._columns, lagged, shares_env, alone)


@contextlib.contextmanager
def feeding(
    agent: Agent,
    origin: Origin,
    settings: LoopSettings,
    steps: int,
    *,
    lagged: bool = False,
    alone: bool = False,
    workers: int = 0,
    on_tick: Callable[[], object] = int,
) -> Iterator[Feed | RecordedFeed]:
    """In the recording, in workers, or else in this process."""
    envs, seed, ticks = settings.envs, settings.seed, _most_ticks(settings, steps, lagged)
    if not agent._overrides("act") and (found := make.tensor_env(origin.env)):
        on_host = {"workers": workers, "policy_lag": lagged, "act_on_cpu": getattr(agent, "_cpu_copy", None)}
        for name in filter(on_host.get, on_host):
            raise ValueError(
                f"{make.id_of(origin.env)} steps inside the recorded program, so {name} does not apply to it"
            )
        yield RecordedFeed(agent, TensorCopies(found[0], envs, seed, limit=found[1]), ticks)
    elif workers:
        timeout = settings.worker_timeout
        rounds = WorkerRounds(
            agent, origin.copies, envs=envs, workers=workers, most_ticks=ticks, seed=seed, timeout=timeout
        )
        with contextlib.closing(rounds):
            yield Feed(rounds, envs, agent._columns, lagged, False, alone)
    else:
        with feeding_on_host(
            agent, origin, settings, steps, lagged=lagged, alone=alone, on_tick=on_tick
        ) as feed:
            yield feed
