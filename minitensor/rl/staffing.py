"""Which loop a run gets, and how many processes and copies of the environment it has."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from minitensor.backends import selection
from minitensor.envs import make
from minitensor.envs.origin import Origin
from minitensor.processes.ranks import Ranks, Shard, seed_of
from minitensor.processes.workers import CAN_FORK
from minitensor.rl import collection
from minitensor.rl.agents.a3c import A3C, GA3C
from minitensor.rl.agents.agent import Agent
from minitensor.rl.agents.bc import BC
from minitensor.rl.agents.impala import IMPALA
from minitensor.rl.configuration import Plan
from minitensor.rl.lockstep import LockstepLoop
from minitensor.rl.loop import Loop
from minitensor.rl.no_feed import NoFeed
from minitensor.rl.parallel.a3c import A3CLoop
from minitensor.rl.parallel.asynchronous import AsyncLoop
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.parallel.ga3c import GA3CLoop
from minitensor.rl.parallel.impala import ImpalaLoop
from minitensor.rl.schedule import LoopSettings, QueueSettings, Schedule, TunerSettings

_SIMULATORS_A_CORE = 4  # GA3C's spend much of their time waiting for an action
_MOST_SIMULATORS = 32  # unless more are asked for; the predictors share one interpreter


class Staff(NamedTuple):
    crew: int  # the members of an asynchronous loop, or 0 for the lockstep one
    workers: int | None  # None leaves their number to the lockstep loop
    plan: Plan  # with at least a copy of the environment for each process that collects
    cores: int


def _asynchronous_workers(plan: Plan, origin: Origin, asked: int | None, cores: int) -> int:
    kind, on_host = plan.agent_class, selection.current().is_host
    if asked is None:
        if not (origin.can_copy and CAN_FORK):
            return 0
        if issubclass(kind, GA3C):
            return min(_SIMULATORS_A_CORE * cores, _MOST_SIMULATORS)
        if issubclass(kind, IMPALA):
            in_step = make.tensor_env(origin.env) or plan.values.get("slices", 1) > 1
            return 0 if in_step else max(cores - 1, 1)
        return cores if on_host else 1
    collection.check_can_fork(asked, origin.can_copy)
    if asked > 1 and not on_host and not issubclass(kind, GA3C | IMPALA):
        raise ValueError(
            f"each of a3c's {asked} workers learns, and a forked process cannot use a GPU: use the cpu "
            "backend, mpiexec, or ga3c"
        )
    return asked


def staff(plan: Plan, origin: Origin, ranks: Ranks, workers: int | None) -> Staff:
    kind, crew, collectors = plan.agent_class, 0, ranks.size
    cores = collection.cores_at_hand(ranks.neighbours)
    if issubclass(kind, A3C | IMPALA) and workers != 0:
        onlookers = issubclass(kind, GA3C | IMPALA)  # their leader has no environment
        if ranks.size == 1:
            workers = _asynchronous_workers(plan, origin, workers, cores)
            crew, collectors = workers and workers + onlookers, max(workers, 1)
        elif issubclass(kind, GA3C):
            raise ValueError("ga3c runs on one machine, and starts its own processes: leave out mpiexec")
        elif workers:
            raise ValueError(
                f"under mpiexec the ranks are {plan.algo}'s workers: leave out workers={workers}"
            )
        else:
            crew, collectors = ranks.size, ranks.size - onlookers
    envs = LoopSettings.among(plan.values).envs
    envs = max(envs, collectors) if origin.can_copy else envs * collectors  # then each has made its own
    values = dict(plan.values)
    if crew and "slices" not in plan.named:  # a preset's are for copies that step together
        values.pop("slices", None)
    if not crew and ranks.size > 1 and origin.can_copy and (slices := values.get("slices", 1)) > 1:
        envs += -envs % (slices * ranks.size)
    values["envs"] = envs
    if not crew and "rollout" in values:
        values["rollout"] = math.ceil(values["rollout"] / envs) * envs
    # Not every network's MPI survives a fork, so a rank has workers only if it is told to.
    return Staff(crew, workers or 0 if ranks.size > 1 else workers, plan._replace(values=values), cores)


def own_settings(plan: Plan, shard: Shard) -> LoopSettings:
    """With this rank's copies and seed."""
    settings = LoopSettings.among(plan.values)
    if shard.is_whole:
        return settings
    return dataclasses.replace(
        settings, envs=len(shard.copies), seed=seed_of(settings.seed, shard.ranks.rank)
    )


def _lockstep_workers(agent: Agent, schedule: Schedule, origin: Origin, chosen: Staff) -> int:
    if collection.is_recorded(origin.env, agent):
        return chosen.workers or 0
    copies = len(agent._shard.copies)
    return collection.count_workers(chosen.workers, copies, schedule.lagged, origin.can_copy, chosen.cores)


def _asynchronous_loop(agent: Any, origin: Origin, chosen: Staff, ranks: Any) -> AsyncLoop:
    values = chosen.plan.values
    settings = LoopSettings.among(values)
    crew = Crew(chosen.crew, settings.worker_timeout)
    if ranks.size > 1:
        from minitensor.rl.parallel.mpi_crew import MpiCrew

        crew = MpiCrew(ranks)
    agent._backend.load_kernels()  # once, and not in each worker
    if isinstance(agent, GA3C):
        return GA3CLoop(
            origin, agent, settings, crew, QueueSettings.among(values), TunerSettings.among(values)
        )
    if isinstance(agent, IMPALA):
        return ImpalaLoop(origin, agent, settings, crew, QueueSettings.among(values))
    return A3CLoop(origin, agent, settings, crew)


@contextlib.contextmanager
def looping(
    agent: Agent,
    schedule: Schedule,
    origin: Origin,
    chosen: Staff,
    ranks: Ranks,
    sets_threads: bool,
) -> Iterator[tuple[Loop, int]]:
    """The loop, and how many workers it has. A rank in a crew does all its work before this yields."""
    settings = LoopSettings.among(chosen.plan.values)
    workers = chosen.workers or 0 if chosen.crew else _lockstep_workers(agent, schedule, origin, chosen)
    if sets_threads:  # the learner leaves their cores to workers that are busy while it is
        agent._backend.configure(
            threads=max(chosen.cores - workers * bool(chosen.crew or schedule.lagged), 1)
        )
    if chosen.crew:
        loop = _asynchronous_loop(agent, origin, chosen, ranks)
        with loop.started():
            yield loop, workers
        return
    if isinstance(agent, BC):
        yield LockstepLoop(origin.env, agent, settings, schedule, NoFeed()), 0
        return
    shard = agent._shard
    own, steps = own_settings(chosen.plan, shard), shard.steps_by(schedule.every)
    options: dict[str, Any] = {"lagged": schedule.lagged, "alone": shard.is_whole, "workers": workers}
    with collection.feeding(agent, origin, own, steps, **options) as feed:
        yield LockstepLoop(origin.env, agent, settings, schedule, feed), workers
