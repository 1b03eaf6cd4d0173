"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import real_number, unknown
from minitensor.envs.steps import Steps
from minitensor.envs.tripwire import GoalFunction
from minitensor.functions import where
from minitensor.random import rand
from minitensor.rl.replay.batch import Fields
from minitensor.rl.replay.episode_index import EpisodeIndex
from minitensor.rl.replay.infos import InfoLog
from minitensor.rl.replay.labels import Labeller
from minitensor.rl.replay.ring import Replay
from minitensor.tensor import Tensor

STRATEGIES = ("future", "final", "episode")


class HindsightReplay(Replay):
    """As it samples, gives `fraction` of the transitions a goal that their own episode reached.

    That goal is the one achieved after the same or a later step ("future"), after the last step
    ("final"), or after any step ("episode"). An episode ends with a step that is terminated or truncated;
    one still running can be sampled, as far as it has come. `options` are `Replay`'s.
    """

    _RELABELS = True
    _episodes: EpisodeIndex

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        *,
        strategy: str = "future",
        fraction: float = 0.8,
        **options: Any,
    ) -> None:
        if strategy not in STRATEGIES:
            raise unknown("strategy", strategy, STRATEGIES)
        self._strategy, self._fraction = strategy, real_number("fraction", fraction, "[0, 1]")
        super().__init__(observation_space, action_space, **options)
        if not self._observations.goal_width:
            raise ValueError(
                "hindsight needs a Dict observation space with 'desired_goal' and 'achieved_goal', got "
                f"{observation_space}. Use Replay for an environment without goals"
            )
        self._labeller = Labeller(self._columns, self.capacity, compute_reward, compute_terminated)

    def _note(self, steps: Steps) -> None:
        self._labeller.note(np.arange(self._added, self._added + len(steps.rows)) % self.capacity, steps)

    def _relabel(self, chains: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        """Every step of a chain gets the same goal. Returns the slots of those that got one, and else −1."""
        goal_slots = self._episodes.draw(self._strategy, slots[0])
        goals = Fields(self._table, self._columns).next_achieved_goal[goal_slots]
        fields, relabelled = Fields(chains, self._columns), rand(len(goals)) < self._fraction
        for desired in (fields.desired_goal, fields.next_desired_goal):
            desired[...] = where(relabelled[:, None], goals, desired)
        return (where(relabelled, slots, -1),)

    def _label(self, chains: Tensor, *relabelled: Tensor) -> None:
        """The environment's functions are Python, so they run here, once for all the rows."""
        slots, columns = relabelled[0].numpy().ravel(), self._columns
        rows, chosen = chains.reshape(len(slots), -1), np.flatnonzero(slots >= 0)
        if len(chosen):
            labels = self._labeller.label(rows.numpy()[chosen], slots[chosen])
            rows[:, columns.reward : columns.terminated + 1][chosen] = np.stack(labels, axis=1)

    def _checkpoint(self) -> state.StateDict:
        return super()._checkpoint() | state.prefixed("labels", self._labeller.checkpoint(len(self)))

    def _infos_in(self, arrays: state.StateDict, slots: Array) -> list[dict[str, Any]]:
        infos = InfoLog(len(slots))
        infos.restore(state.under("labels.info", arrays), len(slots))
        return list(map(infos.row, slots.tolist()))

    def _restore(self, arrays: state.StateDict) -> None:
        super()._restore(arrays)
        self._labeller.restore(state.under("labels", arrays), len(self))
