"""The reward and the terminal flag of a transition whose goal has been replaced."""

from __future__ import annotations

import math
import warnings

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.envs.steps import NOT_SAID, Columns, Steps
from minitensor.envs.tripwire import GoalFunction, reads_arguments
from minitensor.rl.replay.goal_functions import RowFunction
from minitensor.rl.replay.infos import InfoLog


class Labeller:
    """A relabelled step is terminal if its new goal ends the episode, or if it ended for another reason.

    `compute_terminated` tells which goals end an episode. Without one, the steps seen so far do: the
    environment ends on success if it has ended with a success that paid more than any step that went on.
    """

    def __init__(
        self,
        columns: Columns,
        capacity: int,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None,
    ) -> None:
        self._columns, self._infos = columns, InfoLog(capacity)
        self._reward = RowFunction("compute_reward", compute_reward, columns.observations, self._infos)
        self._terminated = None
        if compute_terminated is not None and reads_arguments(compute_terminated):
            self._terminated = RowFunction(
                "compute_terminated", compute_terminated, columns.observations, self._infos
            )
        self._checks_left = 5  # first steps on which the two sources of rewards are compared
        self._ended_anyway = np.zeros(capacity, bool)
        self._best_continuing_reward = self._best_final_success = -math.inf

    def _goals(self, rows: Array) -> tuple[Array, Array]:
        layout, following = self._columns.observations, rows[:, self._columns.next_state]
        return following[:, layout.achieved], following[:, layout.desired]

    def note(self, slots: Array, steps: Steps) -> None:
        """Learn from steps as they are stored."""
        columns, rows = self._columns, np.asarray(steps.rows)
        for slot, info in zip(slots.tolist(), steps.infos or (), strict=False):
            self._infos.set(slot, info)
        self._ended_anyway[slots] = False
        rewards, went_on = rows[:, columns.reward], rows[:, columns.terminated] == 0
        for at in range(min(self._checks_left, len(rows))):
            if self._checks_left:
                self._check_reward(slots[at], rows[at], float(rewards[at]))
        self._best_continuing_reward = float(rewards[went_on].max(initial=self._best_continuing_reward))
        for at in np.flatnonzero(~went_on).tolist():
            self._note_ending(slots[at : at + 1], rows[at])

    def _note_ending(self, slot: Array, row: Array) -> None:
        (achieved, desired), reward = self._goals(row[None]), float(row[self._columns.reward])
        if self._terminated is not None:
            by_goal = self._terminated.row_by_row(achieved, desired, slot)[0]
        elif (by_goal := row[self._columns.success]) == NOT_SAID:
            by_goal = reward >= np.float32(self._reward.row_by_row(achieved, achieved, slot)[0])
        self._ended_anyway[slot] = not by_goal
        if by_goal:
            self._best_final_success = max(self._best_final_success, reward)

    def _check_reward(self, slot: int, row: Array, reward: float) -> None:
        self._checks_left -= 1
        (computed,) = self._reward.row_by_row(*self._goals(row[None]), np.array([slot]))
        if not math.isclose(computed, reward, rel_tol=1e-3, abs_tol=1e-3):
            self._checks_left = 0
            warnings.warn(
                f"a step's reward was {reward:g}, but compute_reward gives {computed:g} for it, so real and "
                "relabelled steps will disagree. A reward wrapper must change compute_reward too",
                stacklevel=2,
            )

    def label(self, rows: Array, slots: Array) -> tuple[Array, Array]:
        """New rewards and terminal flags for rows (n, width) that hold new goals and their old labels."""
        achieved, desired = self._goals(rows)
        rewards = self._reward(achieved, desired, slots).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise ValueError("compute_reward gave a NaN or an infinity for a relabelled goal")
        if self._terminated is not None:
            by_goal = self._terminated(achieved, desired, slots) != 0
        elif self._best_final_success > self._best_continuing_reward:
            by_goal = rewards > self._best_continuing_reward
        else:
            by_goal = rows[:, self._columns.terminated] != 0
        return rewards, by_goal | self._ended_anyway[slots]

    def _functions(self) -> list[RowFunction]:
        return [self._reward, *filter(None, [self._terminated])]

    def checkpoint(self, rows: int) -> state.StateDict:
        return state.prefixed("info", self._infos.checkpoint(rows)) | {
            "ended_anyway": self._ended_anyway[:rows],
            "best": np.array([self._best_continuing_reward, self._best_final_success]),
            "checks_left": np.array(self._checks_left),
            "forms": np.array([function.findings for function in self._functions()]),
        }

    def restore(self, arrays: state.StateDict, rows: int) -> None:
        self._infos.restore(state.under("info", arrays), rows)
        self._ended_anyway[:rows], self._checks_left = arrays["ended_anyway"], int(arrays["checks_left"])
        self._best_continuing_reward, self._best_final_success = arrays["best"].tolist()
        for function, findings in zip(self._functions(), arrays["forms"].tolist(), strict=True):
            function.findings = findings
