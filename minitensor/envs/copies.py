"""Copies of an environment that take their steps together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from minitensor.envs.episodes import Transition, begin_episode, take_step
from minitensor.envs.global_random import PrivateGenerators, usage_of
from minitensor.envs.make import Env

Info = Mapping[str, Any]


class Copies(Protocol):
    envs: Sequence[Any]  # the objects that a change to the environment must reach
    observations: list[Any]  # the latest one of each copy
    seeds_each_episode: bool  # if not, an episode cannot be played again

    @property
    def infos(self) -> Sequence[Info | None]:
        """What came with each copy's latest observation. It is None if the next step only resets the copy."""
        return [{}] * len(self.observations)

    def reset(self, seeds: Mapping[int, int]) -> None:
        """Begin an episode in the copies named. It is called for each one that has ended, before a step."""

    def step(self, actions: Sequence[Any]) -> Sequence[Transition | None]:
        """None for a copy that spent this step on beginning an episode."""


class SeparateCopies:
    """Ordinary environments, stepped one after another."""

    seeds_each_episode = True

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs: Sequence[Any] = envs
        self._generators = [PrivateGenerators(usage_of(envs[0])) for _ in envs]
        self.observations: list[Any] = [None] * len(envs)
        self.infos: list[Info] = [{} for _ in envs]

    def reset(self, seeds: Mapping[int, int]) -> None:
        for index, seed in seeds.items():
            generators = self._generators[index]
            generators.seed(seed)
            self.observations[index], self.infos[index] = generators.call(
                begin_episode, self.envs[index], seed
            )

    def step(self, actions: Sequence[Any]) -> list[Transition]:
        steps = []
        for index, env in enumerate(self.envs):
            step = self._generators[index].call(take_step, env, self.observations[index], actions[index])
            steps.append(step)
        self.observations = [step.next_observation for step in steps]
        self.infos = [step.info for step in steps]
        return steps
