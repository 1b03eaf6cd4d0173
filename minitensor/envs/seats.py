"""PettingZoo's two interfaces as one: some agents act, and then some agents see a result.

PettingZoo is never imported. Its environments are known by their base classes' names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple


class Arrival(NamedTuple):
    """What reaches one agent when it is to act, or when its episode ends."""

    observation: Any  # None if the environment gave none
    reward: float  # since the agent last acted
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


Arrivals = dict[Any, Arrival]  # by agent


def is_pettingzoo_class(kind: type) -> bool:
    return any(
        base.__name__ in ("AECEnv", "ParallelEnv") and base.__module__.startswith("pettingzoo.")
        for base in kind.__mro__
    )


def _arrival(
    agent: Any, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
) -> Arrival:
    if not math.isfinite(reward):
        raise ValueError(f"the reward of {agent!r} is {reward}, and must be a finite number")
    if observation is None and not (terminated or truncated):
        raise ValueError(f"{agent!r} is to act, and the environment gave it no observation")
    return Arrival(observation, float(reward), bool(terminated), bool(truncated), info or {})


class Simultaneous:
    """A `ParallelEnv`, in which every agent that is present acts at each step."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None) -> Arrivals:
        start = self._env.reset(seed=seed)
        if not isinstance(start, tuple) or len(start) != 2:
            raise TypeError("a parallel environment's reset() must return (observations, infos)")
        observations, infos = start
        return {
            agent: _arrival(agent, observations.get(agent), 0, False, False, infos.get(agent))
            for agent in self._env.agents
        }

    def step(self, actions: dict[Any, Any]) -> Arrivals:
        acted = list(actions)
        result = self._env.step(actions)
        if len(result) != 5 or not all(isinstance(part, Mapping) for part in result):
            raise TypeError(
                "a parallel environment's step() must return five dicts by agent: observations, rewards, "
                "terminations, truncations and infos"
            )
        observations, rewards, terminations, truncations, infos = result
        present = self._env.agents
        joined = [agent for agent in present if agent in observations and agent not in acted]
        arrivals = {}
        for agent in acted + joined:
            truncated = truncations.get(agent, False)
            has_left = agent not in present and not truncated
            terminated = terminations.get(agent, False) or has_left
            if agent in joined and (terminated or truncated):  # it ended earlier, and is still listed
                continue
            reward = rewards.get(agent, 0)
            observation = observations.get(agent)
            arrivals[agent] = _arrival(agent, observation, reward, terminated, truncated, infos.get(agent))
        return arrivals


class InTurns:
    """An `AECEnv`, in which one agent acts at each step."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None) -> Arrivals:
        self._env.reset(seed=seed)
        return self._go_to_next_turn()

    def step(self, actions: dict[Any, Any]) -> Arrivals:
        (action,) = actions.values()
        self._env.step(action)
        return self._go_to_next_turn()

    def _go_to_next_turn(self) -> Arrivals:
        """An agent whose episode has ended gets one more turn, to see its last reward and leave."""
        arrivals: Arrivals = {}
        while self._env.agents:
            agent = self._env.agent_selection
            if agent in arrivals:
                raise ValueError(
                    f"{agent!r} has ended, but step(None) did not remove it from env.agents: "
                    "call self._was_dead_step(action) for an agent that has ended"
                )
            arrival = arrivals[agent] = _arrival(agent, *self._env.last())
            if not (arrival.terminated or arrival.truncated):
                break
            self._env.step(None)
        return arrivals
