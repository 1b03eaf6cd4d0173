"""Steps as rows of one float32 table: the form in which they are collected, stored and sampled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.outcome import success_in
from minitensor.spaces.actions import Actions
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

NOT_SAID = -1.0  # in the column `success`
_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Columns:
    """A row is a state (an encoded observation), the next one, the encoded action, and six scalars.

    `begins` is 1 for an episode's first step, and `copy` says which copy of the environment took the step.
    """

    def __init__(self, observations: Observations, actions: Actions) -> None:
        self.observations, self.actions = observations, actions
        self.state = slice(0, observations.width)
        self.next_state = slice(self.state.stop, 2 * observations.width)
        self.action = slice(self.next_state.stop, self.next_state.stop + actions.width)
        self.width = self.action.stop + 6
        self.scalars = slice(self.action.stop, self.width)
        scalars = range(self.action.stop, self.width)
        self.reward, self.terminated, self.truncated, self.success, self.begins, self.copy = scalars


def outcome_of(
    reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]
) -> tuple[float, bool, bool, float]:
    """A step's first four scalars."""
    if not abs(reward) <= _LARGEST_REWARD:
        raise ValueError(f"the reward is {reward}, and must be a finite number")
    success = success_in(info) if terminated or truncated else None
    return reward, terminated, truncated, NOT_SAID if success is None else success


class Steps(NamedTuple):
    rows: Array | Tensor  # (count, width), in the order that they were taken
    infos: Sequence[Mapping[str, Any]] | None = None  # only where something needs them

    def part(self, span: slice) -> Steps:
        return Steps(self.rows[span], None if self.infos is None else self.infos[span])


class StepWriter:
    """Makes rows of steps that come one at a time. `copy` and `begins` are the next one's."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self.copy, self.begins = columns, 0, True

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
        columns, info = self._columns, info or {}
        row = np.empty(columns.width, np.float32)
        row[columns.state] = columns.observations.encode_one(observation)
        row[columns.next_state] = columns.observations.encode_one(next_observation)
        row[columns.action] = columns.actions.encode(action)
        outcome = outcome_of(np.asarray(reward).item(), bool(terminated), bool(truncated), info)
        row[columns.scalars] = *outcome, self.begins, self.copy
        self.begins = bool(terminated or truncated)
        return Steps(row[None], [info])
