"""From what an environment's `step` returns to the fields of a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.envs.outcome import success_in
from minitensor.spaces.schema import UNKNOWN, Schema, Steps

_LARGEST = float(np.finfo(np.float32).max)


def env_values(
    schema: Schema,
    reward: float,
    terminated: bool,
    truncated: bool,
    info: Mapping[str, Any],
    begins: bool,
    copy: int,
) -> tuple[float, ...]:
    """One step's values for `schema.env_fields`."""
    if not abs(reward) <= _LARGEST:
        raise ValueError(f"the reward is {reward}, and must be a finite number")
    success = success_in(info) if terminated or truncated else None
    outcome = (reward, terminated, truncated, UNKNOWN if success is None else success, begins, copy)
    if not schema.info_keys:
        return outcome
    return (*outcome, *(_number_in(info, key) for key in schema.info_keys))


def _number_in(info: Mapping[str, Any], key: str) -> float:
    if key not in info:
        raise ValueError(f"the agent needs info[{key!r}] at every step, and info has only {list(info)}")
    value = np.asarray(info[key])
    if value.size != 1 or value.dtype.kind not in "fiub" or not abs(value.item()) <= _LARGEST:
        raise ValueError(f"info[{key!r}] must be one finite number, got {info[key]!r}")
    return float(value.item())


class StepWriter:
    """Encodes steps that come one at a time. `copy` and `begins` describe the next one."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.copy = 0
        self.begins = True

    def __call__(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any] | None,
    ) -> Steps:
        schema = self._schema
        info = info or {}
        step = schema.allocate(1)
        step.infos = [info]
        step["observation"] = schema.observations.encode_one(observation)
        step["next_observation"] = schema.observations.encode_one(next_observation)
        if (layout := schema.observations).has_own_mask:
            step["observation"][:, layout.mask] = layout.own_mask(observation)
            step["next_observation"][:, layout.mask] = layout.own_mask(next_observation)
        if images := schema.observations.images:
            images.encode_into([observation], step["pixels"])
            images.encode_into([next_observation], step["next_pixels"])
        step["action"] = schema.actions.encode(action)
        for name in schema.extras:  # only the actor knows them
            step[name] = np.nan
        if "exact_goals" in schema.fields:
            step["exact_goals"] = schema.observations.exact_goals([next_observation])
        reward = np.asarray(reward).item()
        values = env_values(schema, reward, bool(terminated), bool(truncated), info, self.begins, self.copy)
        step.together(schema.env_fields)[0] = values
        self.begins = bool(terminated or truncated)
        return step
