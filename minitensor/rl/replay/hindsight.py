"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor import state
from minitensor.checks import real_number, unknown, whole_number
from minitensor.envs.tripwire import GoalFunction
from minitensor.functions import where
from minitensor.random import rand
from minitensor.rl.replay.episode_index import EpisodeIndex
from minitensor.rl.replay.infos import InfoLog
from minitensor.rl.replay.labels import Labeller, goals_after
from minitensor.rl.replay.ring import Replay
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor

STRATEGIES = ("future", "final", "episode")
MOST_REDRAWS = 100
_LEAST_MOVE = 0.05  # of the achieved goal, as a share of its distance from the desired goal


class HindsightReplay(Replay):
    """As it samples, gives `fraction` of the transitions a goal that their own episode reached.

    That goal is the one achieved after the same or a later step ("future"), after the last step
    ("final"), or after any step ("episode"). An episode ends with a step that is terminated or truncated;
    one still running can be sampled, as far as it has come. `options` are `Replay`'s.

    A transition teaches little if the achieved goal stays still from there on, as when a robot never touches
    its object. Such a one is drawn again, up to `redraws` times.

    With `noise`, a new goal is moved by up to that share of the difference between two desired goals. So near
    misses are seen too, and only along the directions in which real goals vary.
    """

    relabels = True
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
        redraws: int = 0,
        noise: float = 0.0,
        **options: Any,
    ) -> None:
        if strategy not in STRATEGIES:
            raise unknown("strategy", strategy, STRATEGIES)
        self._strategy = strategy
        self._fraction = real_number("fraction", fraction, "[0, 1]")
        self._noise = real_number("noise", noise, "[0, 1]")
        self._redraws = whole_number("redraws", redraws, least=0)
        if self._redraws > MOST_REDRAWS:
            raise ValueError(
                f"redraws (the setting her_redraws) can be at most {MOST_REDRAWS}, got {redraws}"
            )
        self._goal_functions = (compute_reward, compute_terminated)
        super().__init__(observation_space, action_space, **options)
        if not self.schema.observations.goal_width:
            raise ValueError(
                "hindsight needs a Dict observation space with 'desired_goal' and 'achieved_goal', got "
                f"{observation_space}. Use Replay for an environment without goals"
            )
        if self._noise and not self.schema.observations.has_real_goals:
            raise ValueError("her_noise needs goals that are real numbers, and these are whole numbers")

    def _make_storage(self) -> None:
        super()._make_storage()
        self.labeller = Labeller(self.schema, self.capacity, *self._goal_functions)

    def _note(self, steps: Steps) -> None:
        slots = np.arange(self.added, self.added + len(steps)) % self.capacity
        self.labeller.note(slots, steps.numpy())

    def _draw_slots(self, count: int) -> tuple[Tensor, Tensor]:
        slots, weights = super()._draw_slots(count)
        for _ in range(self._redraws):
            is_kept = self._goal_moves_after(slots)
            other_slots, other_weights = super()._draw_slots(count)
            slots = where(is_kept, slots, other_slots)
            weights = where(is_kept, weights, other_weights)
        return slots, weights

    def _goal_moves_after(self, slots: Tensor) -> Tensor:
        """Whether the episode ends with the achieved goal somewhere else than before each step."""
        layout = self.schema.observations
        achieved = self._steps["observation"][:, layout.achieved][slots]
        desired = self._steps["observation"][:, layout.desired][slots]
        final = self._steps["next_observation"][:, layout.achieved][self._episodes.draw("final", slots)]
        move = ((final - achieved) ** 2).sum(axis=1)
        distance = ((desired - achieved) ** 2).sum(axis=1)
        moves: Tensor = move > _LEAST_MOVE**2 * distance
        return moves

    def _relabel(self, chains: Steps, slots: Tensor) -> Tensor:
        """Every step of a chain gets the same goal. Returns the slots of those that got one, and else −1."""
        layout = self.schema.observations
        goal_slots = self._episodes.draw(self._strategy, slots[0])
        is_relabelled = rand(len(goal_slots)) < self._fraction

        offsets = self._goal_offsets(len(goal_slots)) if self._noise else None

        def replace(desired: Tensor, achieved: Tensor) -> None:
            goals = achieved[goal_slots] if offsets is None else achieved[goal_slots] + offsets
            desired[...] = where(is_relabelled[:, None], goals, desired)

        reached = self._steps["next_observation"][:, layout.achieved]
        replace(chains["observation"][..., layout.desired], reached)
        replace(chains["next_observation"][..., layout.desired], reached)
        if "exact_goals" in self.schema.fields:
            replace(goals_after(chains).desired, goals_after(self._steps).achieved)
        return where(is_relabelled, slots, -1)

    def _goal_offsets(self, count: int) -> Tensor:
        """(count, goal_width)"""
        desired = self._steps["observation"][:, self.schema.observations.desired]
        differences = desired[self._uniform_slots(count)] - desired[self._uniform_slots(count)]
        offsets: Tensor = self._noise * rand(count, 1) * differences
        return offsets

    def _label(self, chains: Steps, relabelled: Tensor) -> None:
        """The environment's functions are Python, so they run here, once for all the steps."""
        slots = relabelled.numpy().ravel()
        chosen = np.flatnonzero(slots >= 0)
        if len(chosen):
            steps = chains.reshape(len(slots))
            labels = self.labeller.label(steps.numpy().select(chosen), slots[chosen])
            steps.together(("reward", "terminated"))[chosen] = np.stack(labels, axis=1)

    def checkpoint(self) -> state.StateDict:
        return super().checkpoint() | state.prefixed("labels", self.labeller.checkpoint(len(self)))

    def restore(self, arrays: state.StateDict) -> None:
        super().restore(arrays)
        self.labeller.restore(state.under("labels", arrays), len(self))

    def _infos_in(self, arrays: state.StateDict, count: int) -> list[dict[str, Any]]:
        infos = InfoLog(count)
        infos.restore(state.under("labels.info", arrays), count)
        return [infos.row(slot) for slot in range(count)]
