"""Scoring a policy on whole episodes that training never saw."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

from minitensor.envs import make
from minitensor.envs.atari import AtariGame, SeparateGames
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import (
    FIRST_TRAINING_SEED,
    LONGEST_UNLIMITED_EPISODE,
    MOST_LOSSES,
    EpisodesLostError,
)
from minitensor.envs.outcome import Episode, success_in
from minitensor.envs.playing import Player
from minitensor.envs.stalls import WatchedCopies, can_stall
from minitensor.envs.vector import as_copies

_SHORT_TIME_LIMIT = 1000  # steps that an evaluation may wait for an episode to end, without a warning


def warn_if_overdue(env: make.AnyEnv, eval_every: int, episode_length: int) -> bool:
    """For an evaluation that waits for a training episode to end. Returns whether it warned."""
    if episode_length < eval_every or 0 < make.time_limit(env) <= _SHORT_TIME_LIMIT:
        return False
    warnings.warn(
        f"an evaluation is due (eval_every={eval_every:,}), but it shares the environment with training, and "
        f"waits for the end of an episode that has lasted {episode_length:,} steps. Give the environment a "
        "time limit with gymnasium.wrappers.TimeLimit, or set envs=2, so that evaluation has its own copy",
        stacklevel=2,
    )
    return True


def evaluate(
    env: make.AnyEnv, policy: Callable[[Any], Any], episodes: int, first_seed: int = 0
) -> list[Episode]:
    """One episode for each seed from `first_seed` on.

    Each copy in a vector environment plays a fixed share, so that short episodes are not favoured.
    """
    for _ in range(MOST_LOSSES):
        with contextlib.suppress(EpisodesLostError):
            return _evaluate(env, policy, episodes, first_seed)
    return _evaluate(env, policy, episodes, first_seed)


def _copies_for(env: make.AnyEnv, seeds: range) -> Copies:
    copies = SeparateGames(env, seeds) if isinstance(env, AtariGame) and seeds else as_copies(env)
    return WatchedCopies(copies, env) if can_stall(env) else copies


def _evaluate(
    env: make.AnyEnv, policy: Callable[[Any], Any], episodes: int, first_seed: int
) -> list[Episode]:
    if first_seed + episodes > FIRST_TRAINING_SEED:
        raise ValueError(f"evaluation seeds must stay below {FIRST_TRAINING_SEED}, where training's begin")
    # Only a backstop, since a vector environment's spec may not have the limit that its copies use.
    limit = max(make.time_limit(env), LONGEST_UNLIMITED_EPISODE)
    copies = _copies_for(env, range(first_seed, first_seed + episodes))
    player = Player(policy, env, copies)
    count = len(copies.observations)

    outcomes: dict[int, Episode] = {}
    numbers = list(range(count))  # copy c plays the episodes c, c + count, and so on
    returns = [0.0] * count
    lengths = [0] * count
    to_reset = set(range(count))
    while len(outcomes) < episodes:
        if to_reset:
            copies.reset({index: first_seed + numbers[index] for index in sorted(to_reset)})
        for index in to_reset:
            returns[index] = 0.0
            lengths[index] = 0
        to_reset = set()

        beginners = [index for index in range(count) if not lengths[index]]
        for index, step in enumerate(copies.step(player.choose_actions(beginners))):
            if step is None:
                continue
            if not math.isfinite(step.reward):
                raise ValueError(f"in evaluation, the reward is {step.reward}, and must be a finite number")
            returns[index] += step.reward
            lengths[index] += 1
            has_ended = step.terminated or step.truncated
            if not has_ended and lengths[index] < limit:
                continue
            to_reset.add(index)
            if not has_ended:
                warnings.warn(
                    f"evaluation cut off an episode at {limit} steps: give the environment a time limit",
                    stacklevel=2,
                )
                if not copies.seeds_each_episode:  # they can only be reset together
                    to_reset.update(range(count))
            if numbers[index] < episodes:
                outcomes[numbers[index]] = Episode(returns[index], lengths[index], success_in(step.info))
            numbers[index] += count
    return [outcomes[number] for number in range(episodes)]
