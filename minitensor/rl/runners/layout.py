"""Which runner a run gets, and how many processes and copies of the environment it has."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping
from typing import Any

from minitensor.backends import selection
from minitensor.config.run import RunSettings
from minitensor.envs.factory import EnvFactory
from minitensor.processes.ranks import Ranks
from minitensor.processes.workers import CAN_FORK
from minitensor.rl.agent import Agent
from minitensor.rl.runners.apex import ApexRunner
from minitensor.rl.runners.asynchronous import AsyncRunner
from minitensor.rl.runners.batched import BatchedRunner
from minitensor.rl.runners.hogwild import HogwildRunner
from minitensor.rl.runners.queue import QueueRunner
from minitensor.rl.runners.runner import Layout, Runner
from minitensor.rl.runners.sync import SyncRunner

ASYNCHRONOUS: dict[str, type[AsyncRunner]] = {
    "hogwild": HogwildRunner,
    "queue": QueueRunner,
    "batched": BatchedRunner,
    "apex": ApexRunner,
}
RUNNERS: dict[str, type[Runner]] = {"sync": SyncRunner, **ASYNCHRONOUS}


def cores_at_hand(neighbours: int = 1) -> int:
    """MINITENSOR_THREADS, or this process's share of the cores that it and its neighbours may use."""
    cores: int = selection.named("cpu").options()["threads"]
    return cores if os.environ.get("MINITENSOR_THREADS", "").strip() else max(cores // neighbours, 1)


def check_suits(name: str, agent: type[Agent]) -> None:
    runner = ASYNCHRONOUS.get(name)
    if runner and not agent.needs_steps:
        raise ValueError(f"{agent.__name__} collects no steps, so runner={name} does not apply to it")
    if runner and runner.needs_replay and not agent.has_replay:
        raise ValueError(f"runner={name} fills a replay buffer, and {agent.__name__} has none")
    if runner and agent.has_replay and not runner.suits_replay:
        raise ValueError(
            f"runner={name} has many learners, and {agent.__name__} has one replay buffer: use sync or queue"
        )


def choose_layout(
    name: str,
    values: Mapping[str, Any],
    named: Collection[str],
    factory: EnvFactory,
    ranks: Ranks,
    workers: int | None,
) -> tuple[type[Runner], Layout]:
    """`named` are the settings that the user gave. Without workers, every run is synchronous."""
    cores = cores_at_hand(ranks.neighbours)
    values = dict(values)
    runner = ASYNCHRONOUS.get(name) if workers != 0 else None
    if runner and ranks.size == 1:
        if workers is None and not (factory.can_copy and CAN_FORK):
            workers = 0
        else:
            workers = runner.count_workers(workers, cores, factory, values)
            factory.check_can_fork(workers)
        runner = runner if workers else None
    elif runner and not runner.runs_over_mpi:
        raise ValueError(
            f"runner={name}, as ga3c has, runs on one machine and starts its own processes: leave out mpiexec"
        )
    elif runner and workers:
        raise ValueError(f"under mpiexec the ranks are the workers: leave out workers={workers}")
    if ranks.size > 1:  # not every network's MPI survives a fork, so a rank has workers only if told to
        workers = workers or 0

    collectors = ranks.size
    if runner:
        collectors = workers or ranks.size - (0 if runner.leader_collects(ranks) else 1)
    envs = RunSettings.among(values).envs
    values["envs"] = max(envs, collectors) if factory.can_copy else envs * collectors  # each made its own
    if runner:
        _forgo_slices(values, named)
    else:
        _round_up_for_ranks(values, ranks, factory)
    return runner or SyncRunner, Layout(ranks, workers, cores, values, RUNNERS[name].metric_names)


def _forgo_slices(values: dict[str, Any], named: Collection[str]) -> None:
    """Slices need copies that step together. A preset's are dropped, and the user's are refused."""
    if "slices" not in named:
        values.pop("slices", None)
    elif values["slices"] > 1:
        raise ValueError(
            f"slices={values['slices']} needs copies that step together: set slices=1, or workers=0"
        )


def _round_up_for_ranks(values: dict[str, Any], ranks: Ranks, factory: EnvFactory) -> None:
    """Every rank gets whole slices, and a rollout is whole turns of all the copies."""
    slices = values.get("slices", 1)
    if ranks.size > 1 and factory.can_copy and slices > 1:
        values["envs"] += -values["envs"] % (slices * ranks.size)
    if "rollout" in values:
        values["rollout"] = math.ceil(values["rollout"] / values["envs"]) * values["envs"]
