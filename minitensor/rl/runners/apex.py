"""Ape-X (Horgan et al., 2018): many actors fill one replay buffer, and the learner does not wait for them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.config.settings import Settings, setting
from minitensor.envs.factory import EnvFactory
from minitensor.processes.ranks import share_of
from minitensor.rl.agent import Agent
from minitensor.rl.off_policy import OffPolicyAgent
from minitensor.rl.overrides import hand_over
from minitensor.rl.runners.asynchronous import NAP_SECONDS
from minitensor.rl.runners.queue import QueueRunner
from minitensor.rl.runners.runner import Layout
from minitensor.rl.runners.trajectories import QueueSettings

_EXPLORATION_SPREAD = 7  # the paper's α


@dataclass(frozen=True)
class ApexSettings(Settings):
    max_updates_per_step: float = setting(
        math.inf, "the learner waits rather than make more updates than this for each step", "(0, inf]"
    )
    most_random_actions: float = setting(
        0.4, "chance of a random action in the copy that explores most", "[0, 1]"
    )


def exploration_ladder(envs: int, highest: float) -> Array:
    """Copy i of n takes a random action with the chance ε ** (1 + α i / (n − 1)). The shape is (envs, 1)."""
    exponents = np.linspace(1, 1 + _EXPLORATION_SPREAD, envs, dtype=np.float32)
    ladder: Array = highest ** exponents[:, None]
    return ladder


class ApexRunner(QueueRunner):
    """The actors wait if the learner falls below `updates_per_step`. An actor that fails is replaced."""

    setting_groups = (QueueSettings, ApexSettings)
    needs_replay = True
    replaces_members = True

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout) -> None:
        super().__init__(agent, factory, layout)
        assert isinstance(agent, OffPolicyAgent)
        self._learner = agent
        apex = ApexSettings.among(layout.values)
        self._highest_ratio = apex.max_updates_per_step
        self._lowest_ratio = min(agent.pace.updates_per_step, self._highest_ratio)
        self._ladder = exploration_ladder(self.settings.envs, apex.most_random_actions)
        self._burst = max(round(agent.pace.update_every * agent.pace.updates_per_step), 1)  # of updates
        # How far the actors may run ahead of the lowest ratio, so that they work while the learner does.
        self._lead_steps = 2 * max(self._unroll * self.settings.envs, agent.pace.update_every)

    @classmethod
    def count_workers(
        cls, asked: int | None, cores: int, factory: EnvFactory, values: Mapping[str, Any]
    ) -> int:
        return max(cores - 1, 1) if asked is None else asked

    def _random_action_chance(self, member: int) -> Any:
        copies = share_of(self.settings.envs, member - 1, self._group.size - 1)
        own = self._ladder[copies.start : copies.stop]
        return np.ones_like(own) if self._command.epsilon >= 1 else own  # 1 during the random steps

    def _allowed_until(self, stop: int) -> int:
        if not self._lowest_ratio:
            return stop
        earned = self.agent.steps_before_updates + self._updates / self._lowest_ratio
        return min(stop, int(earned) + self._lead_steps)

    def _lead(self) -> bool:
        own = self._own
        for _ in range(self._queue.capacity):
            trajectory = self._queue.take()
            if trajectory is None:
                break
            hand_over(self.agent, trajectory.steps)
            count = len(trajectory.steps)
            own.add(
                consumed=count, lag=count * (own.totals["updates"] - trajectory.updates), lag_samples=count
            )
        own.clock.lap("communication")

        count = self._updates_now(int(self._command.start + own.totals["consumed"]))
        if count <= 0:
            self._group.sleep(NAP_SECONDS)
            return False
        self._losses.update(self._learner.update(count))
        own.add(updates=count)
        own.clock.lap("learning")
        self._publish()
        return True

    def _updates_now(self, step: int) -> int:
        learning_steps = step - self.agent.steps_before_updates
        if learning_steps <= 0 or not len(self._learner.replay):
            return 0
        return int(min(self._burst, self._highest_ratio * learning_steps - self._updates))
