"""Choosing a run's collector: in the recording, in workers, or in this process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from minitensor.config.run import RunSettings
from minitensor.envs import make
from minitensor.envs.factory import EnvFactory, construction_seeds
from minitensor.envs.shaping import Shaping
from minitensor.envs.vector import as_copies
from minitensor.rl.actor import Actor
from minitensor.rl.collect.collector import Collector
from minitensor.rl.collect.host import LocalCollector
from minitensor.rl.collect.infos import InfoTally
from minitensor.rl.collect.recorded import RecordedCollector
from minitensor.rl.collect.stepper import Choose, Stepper
from minitensor.rl.collect.workers import WorkerCollector
from minitensor.rl.overrides import AnyActor
from minitensor.spaces.schema import Schema

_MOST_STEPS = 2**15  # in a round that may be cut anywhere


def is_recorded(actor: Choose, schema: Schema, env: make.AnyEnv) -> bool:
    """Whether the environment steps inside the actor's recording."""
    return isinstance(actor, Actor) and not schema.info_keys and make.tensor_env(env) is not None


def _most_turns(settings: RunSettings, round_steps: int, collects_ahead: bool) -> int:
    return math.ceil((round_steps if collects_ahead else min(round_steps, _MOST_STEPS)) / settings.envs)


@contextlib.contextmanager
def collecting(
    actor: Choose,
    schema: Schema,
    factory: EnvFactory,
    settings: RunSettings,
    round_steps: int,
    *,
    collects_ahead: bool = False,
    keeps_infos: bool = False,
    is_alone: bool = False,
    heartbeat: Callable[[], object] | None = None,
) -> Iterator[Collector]:
    """In this process, in rounds of about `round_steps`.

    If no other process collects, it `is_alone`, and a single copy is then the evaluation's own environment.
    """
    envs = settings.envs
    most_turns = _most_turns(settings, round_steps, collects_ahead)
    shaping = Shaping(settings.clip_rewards, settings.end_at_life_loss)
    if isinstance(actor, Actor) and is_recorded(actor, schema, factory.env):
        if settings.log_info:
            raise ValueError(
                f"{make.id_of(factory.env)} steps inside the recorded program, and has no infos to log"
            )
        yield RecordedCollector(actor, schema, factory.env, settings, most_turns)
        return

    seeds = construction_seeds(settings.seed, envs)
    shares_env = not factory.can_copy or (envs == 1 and is_alone)
    with contextlib.ExitStack() as stack:
        if shares_env:
            copies = as_copies(factory.env)
        else:
            copies = stack.enter_context(factory.copies(envs, seeds, schema.observations.additions.mask > 0))
        if not (copies.seeds_each_episode or make.is_made(factory.source)):
            # Evaluation would end its episodes for good, so training gets a second one.
            second = stack.enter_context(make.opened(factory.source, factory.arguments, seeds[0]))
            copies = as_copies(second)
            shares_env = second is factory.env
        stepper = Stepper(
            copies,
            actor,
            schema,
            envs=envs,
            share=range(envs),
            seed=settings.seed,
            keeps_infos=keeps_infos or shaping.needs_infos or bool(settings.log_info),
            heartbeat=heartbeat,
        )
        collector = LocalCollector(stepper, schema, envs, most_turns, collects_ahead)
        collector.shaping = shaping
        collector.infos = InfoTally(settings.log_info)
        collector.shares_env = shares_env
        # A lone environment may be a real robot, so evaluation cuts none of its episodes short.
        collector.waits_for_episode_end = envs == 1 and is_alone and not collects_ahead
        yield collector


def collecting_in_workers(
    actor: AnyActor,
    schema: Schema,
    factory: EnvFactory,
    settings: RunSettings,
    round_steps: int,
    *,
    workers: int,
    collects_ahead: bool,
    keeps_infos: bool,
) -> contextlib.AbstractContextManager[Collector]:
    shaping = Shaping(settings.clip_rewards, settings.end_at_life_loss)
    collector = WorkerCollector(
        actor,
        schema,
        factory,
        settings,
        workers=workers,
        most_turns=_most_turns(settings, round_steps, collects_ahead),
        collects_ahead=collects_ahead,
        keeps_infos=keeps_infos or shaping.needs_infos or bool(settings.log_info),
    )
    collector.shaping = shaping
    collector.infos = InfoTally(settings.log_info)
    return contextlib.closing(collector)
