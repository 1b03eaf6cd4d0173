"""Runs work on batches of encoded steps. A subclass's own `act` or `observe` is called from here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.config.live import tunable_names
from minitensor.rl.actor import Actor
from minitensor.rl.agent import Agent
from minitensor.spaces.observations import row_of
from minitensor.spaces.schema import OUTCOME, UNKNOWN, Steps
from minitensor.tensor import Tensor


def _overrides(agent: Agent, method: str) -> bool:
    return getattr(type(agent), method) is not getattr(Agent, method)


def sees_only_observations(agent_class: type[Agent]) -> bool:
    """Whether steps pass through its own `act` or `observe`, which are given no mask and no memory."""
    return agent_class.act is not Agent.act or agent_class.observe is not Agent.observe


class ActingAgent:
    """Stands in for an `Actor`, and chooses actions by the agent's `act`."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.backend = agent.behavior.backend
        self.epsilon: float | None = None  # `act` finds its own, from the agent's counters

    def __call__(self, observations: Array, pixels: Array | None = None, first_row: int = 0) -> Array:
        agent = self._agent
        layout = agent.schema.observations
        if pixels is not None and len(pixels) < len(observations):  # the other workers' rows are blank
            pixels = np.pad(pixels, ((first_row, len(observations) - first_row - len(pixels)), (0, 0)))
        if len(observations) == 1:
            actions = [agent.act(layout.decode_each(observations, pixels)[0])]
        else:
            actions = agent.act(layout.decode(observations, pixels))
        rows = np.full((len(observations), agent.action_size + sum(agent.extras.values())), np.nan, "float32")
        for at in range(len(rows)):
            rows[at, : agent.action_size] = agent.schema.actions.encode(row_of(actions, at))
        agent.recall_choice(rows)
        return np.pad(rows, ((0, 0), (0, layout.memory_width)))  # `act` keeps its noise's state itself

    def weights(self) -> list[Tensor]:
        return self._agent.behavior.weights()

    def copy_to(self, backend: Backend) -> ActingAgent:
        return ActingAgent(self._agent.acting_copy(backend))

    def reseed(self, seed: int) -> None:
        self._agent.behavior.reseed(seed)

    @property
    def stream(self) -> Tensor:
        return self._agent.behavior.stream

    def get_state(self) -> dict[str, Any]:
        counters = {name: getattr(self._agent, name) for name in self._agent.counter_names}
        settings = self._agent.settings
        tunable = {name: getattr(settings, name) for name in tunable_names(settings)}
        return self._agent.behavior.get_state() | {"counters": counters, "settings": tunable}

    def set_state(self, values: Mapping[str, Any]) -> None:
        self._agent.behavior.set_state(values)
        vars(self._agent).update(values["counters"])
        self._agent.retune(**values["settings"])


AnyActor = Actor | ActingAgent


def actor_of(agent: Agent) -> AnyActor:
    """What collects the agent's steps."""
    return ActingAgent(agent) if _overrides(agent, "act") else agent.behavior


def needs_infos(agent: Agent) -> bool:
    return agent.needs_infos or _overrides(agent, "observe")


def hand_over(agent: Agent, steps: Steps) -> None:
    """Give collected steps to the agent."""
    if not _overrides(agent, "observe"):
        agent.store_steps(steps)
        agent.steps += len(steps)
        return

    steps = steps.numpy()
    schema = steps.schema
    following = steps["next_observation"].astype(np.float64)
    if "exact_goals" in schema.fields:
        following[:, schema.observations.desired.start :] = steps["exact_goals"]
    observations = schema.observations.decode_each(steps["observation"], steps.get("pixels"))
    next_observations = schema.observations.decode_each(following, steps.get("next_pixels"))
    for at, action in enumerate(schema.actions.decode_each(steps["action"])):
        reward, terminated, truncated, success, begins, copy_number = steps.together(OUTCOME)[at].tolist()
        if steps.infos:
            info = steps.infos[at]
        else:
            info = {key: steps[key][at] for key in schema.info_keys}
            info |= {} if success == UNKNOWN else {"is_success": bool(success)}
        agent.step_writer.begins = bool(begins)
        agent.step_writer.copy = int(copy_number)
        agent.last_choice = steps.together(schema.actor_fields)[at : at + 1]
        agent.observe(
            observations[at], action, reward, next_observations[at], bool(terminated), bool(truncated), info
        )
