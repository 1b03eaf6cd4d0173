"""Rewards and endings as the learner gets them, once a collector has counted the true returns."""

from __future__ import annotations

import numpy as np

from minitensor import state
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.spaces.schema import Steps


class Shaping:
    """Clips each reward to its sign, and makes each life an episode, as Mnih et al. (2015) do."""

    def __init__(self, clip_rewards: bool = False, end_at_life_loss: bool = False) -> None:
        self._clip_rewards = clip_rewards
        self.needs_infos = end_at_life_loss
        self._lives: dict[int, int] = {}  # of each copy, after its latest step
        self._have_died: set[int] = set()  # the copies whose latest step lost a life

    def apply(self, steps: Steps) -> Steps:
        """In place. Observations are left alone, so a stack of frames goes on across a lost life."""
        if self._clip_rewards:
            steps["reward"] = np.sign(steps["reward"])
        if self.needs_infos:
            self._end_at_lost_lives(steps)
        return steps

    def _end_at_lost_lives(self, steps: Steps) -> None:
        begins = steps["begins"]
        terminated = steps["terminated"]
        copies = steps["copy"].astype(int).tolist()
        for at, (copy, info) in enumerate(zip(copies, steps.infos or (), strict=True)):
            # A vector environment that resets in the same step may give no info for an episode's last step.
            if "lives" not in info and not (terminated[at] or steps["truncated"][at]):
                raise ValueError(f'end_at_life_loss needs info["lives"], and info has only {list(info)}')
            lives = int(info.get("lives", 0))
            # Some games show no lives for a few frames before they end. That is one ending, not two.
            has_died = not begins[at] and 0 < lives < self._lives.get(copy, 0)
            self._lives[copy] = lives
            if copy in self._have_died:
                self._have_died.remove(copy)
                begins[at] = True
            if has_died:
                self._have_died.add(copy)
                terminated[at] = True

    def checkpoint(self) -> state.StateDict:
        if not self.needs_infos:
            return {}
        return {"lives": to_bytes([list(self._lives.items()), sorted(self._have_died)])}

    def restore(self, arrays: state.StateDict) -> None:
        if "lives" in arrays:
            lives, have_died = from_bytes(arrays["lives"])
            self._lives = dict(lives)
            self._have_died = set(have_died)
