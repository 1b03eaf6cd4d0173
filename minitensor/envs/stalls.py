"""Keeping an Atari game going under a deterministic policy, which can wait or loop for ever.

A game has stalled while it shows only frames that it has shown before, as Breakout does until FIRE is
pressed. Training is not watched, since it explores.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.envs import make
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition

STEPS_BEFORE_FIRE = 100
STEPS_BEFORE_GIVING_UP = 1000


def can_stall(env: make.AnyEnv) -> bool:
    """Whether it is a single Atari game that is seen through its screen."""
    is_atari = not make.is_vector(env) and make.is_atari(env)
    return is_atari and len(env.observation_space.shape or ()) > 1


class Watchdog:
    """Watches one game, and presses FIRE now and then while it is stalled."""

    def __init__(self, env: make.AnyEnv) -> None:
        meanings = make.method(env, "get_action_meanings")
        actions = meanings() if meanings else []
        self._fire = actions.index("FIRE") if "FIRE" in actions else None
        self.reset()

    def reset(self) -> None:
        self._seen: set[int] = set()  # checksums of observations
        self.stalled_steps = 0

    def action(self, observation: Any, chosen: Any) -> Any:
        checksum = zlib.crc32(np.ascontiguousarray(observation).data)
        self.stalled_steps = self.stalled_steps + 1 if checksum in self._seen else 0
        self._seen.add(checksum)
        is_time_to_fire = self.stalled_steps > 0 and self.stalled_steps % STEPS_BEFORE_FIRE == 0
        return self._fire if is_time_to_fire and self._fire is not None else chosen


class WatchedPolicy:
    """For one game at a time: `reset` begins another."""

    has_memory = True

    def __init__(self, policy: Callable[[Any], Any], env: make.AnyEnv) -> None:
        self._policy = policy
        self._watchdog = Watchdog(env)

    def reset(self) -> None:
        self._watchdog.reset()
        if hasattr(self._policy, "reset"):
            self._policy.reset()

    def __call__(self, observation: Any) -> Any:
        return self._watchdog.action(observation, self._policy(observation))


def unstalled(policy: Callable[[Any], Any], env: make.AnyEnv) -> Callable[[Any], Any]:
    return WatchedPolicy(policy, env) if can_stall(env) else policy


class WatchedCopies(Copies):
    """A game that FIRE does not help is cut off, and keeps the score that it has."""

    def __init__(self, copies: Copies, env: make.AnyEnv) -> None:
        self._copies = copies
        self._watchdogs = [Watchdog(env) for _ in copies.observations]
        self.envs = copies.envs
        self.observations = copies.observations
        self.seeds_each_episode = copies.seeds_each_episode

    def reset(self, seeds: Mapping[int, int]) -> None:
        self._copies.reset(seeds)
        self.observations = self._copies.observations
        for index in seeds:
            self._watchdogs[index].reset()

    def step(self, actions: Sequence[Any]) -> list[Transition | None]:
        watched = zip(self._watchdogs, self.observations, actions, strict=True)
        actions = [watchdog.action(observation, action) for watchdog, observation, action in watched]
        steps = list(self._copies.step(actions))
        self.observations = self._copies.observations
        for index, step in enumerate(steps):
            if step and self._watchdogs[index].stalled_steps >= STEPS_BEFORE_GIVING_UP:
                steps[index] = step._replace(truncated=True)
        return steps
