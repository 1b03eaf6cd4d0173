"""Two small environments for the example agents. Each takes seconds to learn."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

Info = dict[str, Any]


class Highway(gymnasium.Env):
    """A car earns its speed as reward, and `info["cost"]` is the fuel that it burns: the speed squared.

    Full throttle gives a speed of 1. With a mean cost of at most 0.25, the best speed is 0.5.
    """

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))
    episode_steps = 50

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.speed = self.np_random.uniform(0, 1)
        self.steps = 0
        return np.array([self.speed], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        throttle = float(action[0])
        self.speed += 0.3 * (throttle - self.speed)
        self.steps += 1
        truncated = self.steps == self.episode_steps
        return np.array([self.speed], np.float32), self.speed, False, truncated, {"cost": self.speed**2}


class CombinationLock(gymnasium.Env):
    """The observation is how many bits of a code have been entered. A wrong bit starts it again.

    The only reward is 1, for the whole code. A random attempt succeeds about once in a million.
    """

    code = (1, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1)
    observation_space = Discrete(len(code) + 1)
    action_space = Discrete(2)
    episode_steps = 50

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[int, Info]:
        super().reset(seed=seed)
        self.entered = 0
        self.steps = 0
        return self.entered, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, Info]:
        if action == self.code[self.entered]:
            self.entered += 1
        else:
            self.entered = 0
        self.steps += 1
        is_open = self.entered == len(self.code)
        truncated = self.steps == self.episode_steps
        return self.entered, float(is_open), is_open, truncated, {"is_success": is_open}
