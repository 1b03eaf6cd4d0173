"""Stepping one environment through a seeded episode."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minitensor.envs.make import Env
from minitensor.processes.plain_data import kept

# Evaluation seeds count up from 0, and training's lie above them all. Both fit a C int.
FIRST_TRAINING_SEED = 2**30
LONGEST_UNLIMITED_EPISODE = 10_000
MOST_LOSSES = 3  # times in a row that the episodes in progress may be lost, before it counts as a fault


class EpisodesLostError(ConnectionError):
    """The episodes in progress cannot go on, but the environment can start new ones."""


class Transition(NamedTuple):
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def training_seed(run_seed: int, episode: int) -> int:
    """Hashed, so that runs with neighbouring seeds share no episodes."""
    (bits,) = np.random.SeedSequence(run_seed, spawn_key=(episode,)).generate_state(1)
    return FIRST_TRAINING_SEED + int(bits) % FIRST_TRAINING_SEED


def construction_seed(run_seed: int, copy: int) -> int:
    """For what an environment draws from `np.random` or `random` while it is being made."""
    (bits,) = np.random.SeedSequence(run_seed, spawn_key=(copy, 0)).generate_state(1)
    return int(bits)


def owned(value: Any) -> Any:
    """A copy, since an environment may overwrite the arrays that it returned."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: owned(part) for key, part in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(owned, value))
    return value if isinstance(value, int | float | np.generic) else copy.deepcopy(value)


def _check_types(reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
    for name, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "fiub":
            kind = "number" if name == "reward" else "bool"
            raise TypeError(f"the environment's step() must return one {kind} as {name}, got {value!r}")
    if not isinstance(info, Mapping):
        raise TypeError(f"the environment's step() must return a dict as info, if only {{}}; got {info!r}")


def begin_episode(env: Env, seed: int) -> tuple[Any, Mapping[str, Any]]:
    """The first observation, and its info."""
    start = env.reset(seed=seed)
    if not isinstance(start, tuple) or len(start) != 2:
        raise TypeError("the environment's reset() must return (observation, info), as Gymnasium specifies")
    observation, info = start
    return owned(observation), info if isinstance(info, Mapping) else {}


def take_step(env: Env, observation: Any, action: Any) -> Transition:
    # The environment gets a copy, which it may change.
    result = env.step(action.copy() if type(action) is np.ndarray else copy.copy(action))
    if len(result) != 5:
        raise TypeError(
            "the environment's step() must return (observation, reward, terminated, truncated, info), "
            f"as Gymnasium specifies; got {len(result)} values"
        )
    next_observation, reward, terminated, truncated, info = result
    # The usual types need no closer look.
    if type(info) is not dict or type(terminated) is not bool or not isinstance(reward, float):
        _check_types(reward, terminated, truncated, info)
        reward = np.asarray(reward).item()
    next_observation = owned(next_observation)
    info = owned(kept(info)) if info else {}
    return Transition(
        observation, action, float(reward), next_observation, bool(terminated), bool(truncated), info
    )
