"""The reward and the terminal flag of a transition whose goal has been replaced."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.envs.tripwire import GoalFunction, reads_arguments
from minitensor.rl.replay.goal_functions import RowFunction
from minitensor.rl.replay.infos import InfoLog
from minitensor.spaces.schema import UNKNOWN, Schema, Steps

_CHECKED_STEPS = 5
_MOST_ROUNDING = 1e-3  # of a goal in float32, as a share of the distance to it


class Goals(NamedTuple):
    achieved: Any
    desired: Any


def goals_after(steps: Steps) -> Goals:
    """Views of the goals after each step, (..., goal_width), at the best precision that is kept."""
    layout = steps.schema.observations
    if "exact_goals" in steps.schema.fields:
        goals = steps["exact_goals"]
    else:
        goals = steps["next_observation"][..., layout.desired.start :]
    return Goals(achieved=goals[..., layout.goal_width :], desired=goals[..., : layout.goal_width])


class Labeller:
    """A relabelled step is terminal if its new goal ends the episode, or if it ended for another reason.

    `compute_terminated` tells which goals end an episode. Without one, the steps seen so far do: the
    environment ends on success if it has ended with a success that paid more than any step that went on.
    """

    def __init__(
        self,
        schema: Schema,
        capacity: int,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None,
    ) -> None:
        self._infos = InfoLog(capacity)
        self._reward = RowFunction("compute_reward", compute_reward, schema.observations, self._infos)
        self._terminated = None
        if compute_terminated is not None and reads_arguments(compute_terminated):
            self._terminated = RowFunction(
                "compute_terminated", compute_terminated, schema.observations, self._infos
            )
        self.checks_left = _CHECKED_STEPS  # on which the step's own reward is compared with compute_reward's
        self._ended_anyway = np.zeros(capacity, bool)  # by slot: terminal, and not because of the goal
        self._best_continuing_reward = -math.inf
        self._best_final_success = -math.inf

    def note(self, slots: Array, steps: Steps) -> None:
        """Learn from steps as they are stored."""
        for slot, info in zip(slots.tolist(), steps.infos or (), strict=False):
            self._infos.set(slot, info)
        for at in range(len(steps)):
            if not self.checks_left:
                break
            self._check(slots[at : at + 1], steps.select(slice(at, at + 1)))

        went_on = steps["terminated"] == 0
        self._best_continuing_reward = float(
            steps["reward"][went_on].max(initial=self._best_continuing_reward)
        )
        self._ended_anyway[slots] = False
        for at in np.flatnonzero(~went_on).tolist():
            self._note_ending(slots[at : at + 1], steps.select(slice(at, at + 1)))

    def _note_ending(self, slot: Array, step: Steps) -> None:
        achieved, desired = goals_after(step)
        reward = step["reward"].item()
        if self._terminated is not None:
            ended_by_goal = self._terminated.row_by_row(achieved, desired, slot)[0]
        elif step["success"].item() != UNKNOWN:
            ended_by_goal = step["success"].item()
        else:
            reward_at_goal = self._reward.row_by_row(achieved, achieved, slot)[0]
            ended_by_goal = reward >= np.float32(reward_at_goal)
        self._ended_anyway[slot] = not ended_by_goal
        if ended_by_goal:
            self._best_final_success = max(self._best_final_success, reward)

    def _check(self, slot: Array, step: Steps) -> None:
        self.checks_left -= 1
        achieved, desired = goals_after(step)
        reward = step["reward"].item()
        (computed,) = self._reward.row_by_row(achieved, desired, slot)
        if not math.isclose(computed, reward, rel_tol=1e-3, abs_tol=1e-3):
            self.checks_left = 0
            warnings.warn(
                f"a step's reward was {reward:g}, but compute_reward gives {computed:g} for it, so real and "
                "relabelled steps will disagree. A reward wrapper must change compute_reward too",
                stacklevel=2,
            )
        rounding = np.abs(achieved.astype(np.float32) - achieved).max()
        if rounding > _MOST_ROUNDING * max(np.abs(desired - achieved).max(), 0.01):
            warnings.warn(
                "the goals are so far from 0 that float32 blurs them. Rewards stay exact, but the networks "
                "see rounded goals: subtract a nearby origin from them in the environment",
                stacklevel=2,
            )

    def label(self, steps: Steps, slots: Array) -> tuple[Array, Array]:
        """New rewards and terminal flags, for steps that hold new goals and their old labels."""
        achieved, desired = goals_after(steps)
        rewards = self._reward(achieved, desired, slots).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise ValueError("compute_reward gave a NaN or an infinity for a relabelled goal")
        if self._terminated is not None:
            ended_by_goal = self._terminated(achieved, desired, slots) != 0
        elif self._best_final_success > self._best_continuing_reward:
            ended_by_goal = rewards > self._best_continuing_reward
        else:
            ended_by_goal = steps["terminated"] != 0
        return rewards, ended_by_goal | self._ended_anyway[slots]

    def _functions(self) -> list[RowFunction]:
        return [self._reward, *filter(None, [self._terminated])]

    def checkpoint(self, rows: int) -> state.StateDict:
        return state.prefixed("info", self._infos.checkpoint(rows)) | {
            "ended_anyway": self._ended_anyway[:rows],
            "best": np.array([self._best_continuing_reward, self._best_final_success]),
            "checks_left": np.array(self.checks_left),
            "forms": np.array([function.findings for function in self._functions()]),
        }

    def restore(self, arrays: state.StateDict, rows: int) -> None:
        self._infos.restore(state.under("info", arrays), rows)
        self._ended_anyway[:rows] = arrays["ended_anyway"]
        self.checks_left = int(arrays["checks_left"])
        self._best_continuing_reward, self._best_final_success = arrays["best"].tolist()
        for function, findings in zip(self._functions(), arrays["forms"].tolist(), strict=True):
            function.findings = findings
