"""Tiny tasks that can be solved only by looking."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Spot(gymnasium.Env):
    """A bright square lies on the left or the right, and each of 4 steps pays 1 for saying which.

    `layout` arranges a grey (H, W) frame as the observation. With `continuous`, the action's sign says it.
    """

    def __init__(self, layout=lambda frame: frame[None], size=(10, 12), continuous=False, dtype=np.uint8):
        self.layout = layout
        self.size = size
        self.dtype = dtype
        self.high = 255 if dtype == np.uint8 else 1
        self.observation_space = self.space_of(layout(np.zeros(size, dtype)))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def space_of(self, example):
        if isinstance(example, dict):
            return spaces.Dict({key: self.space_of(part) for key, part in example.items()})
        if example.ndim == 1:
            return spaces.Box(-1, 1, example.shape)
        return spaces.Box(0, self.high, example.shape, example.dtype)

    def look(self):
        height, width = self.size
        self.side = int(self.np_random.integers(2))
        row = self.np_random.integers(height - 2)
        column = self.side * (width - 3)
        frame = np.zeros(self.size, self.dtype)
        frame[row : row + 3, column : column + 3] = self.high
        return self.layout(frame)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Box):
            reward = float(action[0]) * (2 * self.side - 1)
        else:
            reward = float(action == self.side)
        self.steps += 1
        return self.look(), reward, self.steps == 4, False, {}


class SpotWithGoal(Spot):
    """Two cameras, a vector and goals. The goal achieved is the latest action."""

    def __init__(self):
        super().__init__(self.with_goals, continuous=True)

    def with_goals(self, frame):
        return {
            "front": np.stack([frame] * 3, axis=-1),
            "wrist": frame[:8, :9].copy(),
            "joints": np.zeros(2, np.float32),
            "desired_goal": np.full(1, 0.5, np.float32),
            "achieved_goal": np.zeros(1, np.float32),
        }

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.abs(achieved_goal - desired_goal).sum(axis=-1) > 0.2).astype(np.float32)

    def step(self, action):
        observation, _, ended, _, info = super().step(action)
        observation["achieved_goal"] = np.array(action, np.float32)
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)
        return observation, float(reward), False, ended, info
