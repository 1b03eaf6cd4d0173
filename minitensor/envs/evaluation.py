"""Scoring a policy on whole episodes that training never saw."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.envs import make
from minitensor.envs.episodes import (
    FIRST_TRAINING_SEED,
    LONGEST_UNLIMITED_EPISODE,
    MOST_LOSSES,
    EpisodesLostError,
)
from minitensor.envs.outcome import Episode, success_in
from minitensor.envs.vector import as_copies
from minitensor.spaces.observations import Observations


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


def _evaluate(
    env: make.AnyEnv, policy: Callable[[Any], Any], episodes: int, first_seed: int
) -> list[Episode]:
    if first_seed + episodes > FIRST_TRAINING_SEED:
        raise ValueError(f"evaluation seeds must stay below {FIRST_TRAINING_SEED}, where training's begin")
    # Only a backstop, since a vector environment's spec may not have the limit that its copies use.
    limit = max(make.time_limit(env), LONGEST_UNLIMITED_EPISODE)
    copies, layout = as_copies(env), Observations.of(make.spaces(env)[0])
    count = len(copies.observations)

    def actions() -> Sequence[Any]:
        if count == 1:
            return [policy(copies.observations[0])]
        return list(policy(layout.decode(layout.encode_each(copies.observations))))

    outcomes: dict[int, Episode] = {}
    numbers, so_far, starting = list(range(count)), [(0.0, 0)] * count, set(range(count))
    while len(outcomes) < episodes:
        if starting:
            copies.reset({at: first_seed + numbers[at] for at in sorted(starting)})
        for at in starting:
            so_far[at] = 0.0, 0
        starting = set()
        for at, step in enumerate(copies.step(actions())):
            if step is None:
                continue
            if not math.isfinite(step.reward):
                raise ValueError(f"in evaluation, the reward is {step.reward}, and must be a finite number")
            total, length = so_far[at] = so_far[at][0] + step.reward, so_far[at][1] + 1
            if step.terminated or step.truncated:
                starting.add(at)
            elif length < limit:
                continue
            else:
                warnings.warn(
                    f"evaluation cut off an episode at {limit} steps: give the environment a time limit",
                    stacklevel=2,
                )
                starting |= {at} if copies.seeds_each_episode else set(range(count))
            if numbers[at] < episodes:
                outcomes[numbers[at]] = Episode(total, length, success_in(step.info))
            numbers[at] += count
    return [outcomes[number] for number in range(episodes)]
