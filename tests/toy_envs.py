"""Tiny environments whose right answers are known."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


def goal_space(width, observation=None):
    box = Box(-np.inf, np.inf, (width,), np.float64)
    return Dict(observation=observation or box, achieved_goal=box, desired_goal=box)


class Point(gymnasium.Env):
    """Walk to a goal. Far from the origin, with uneven action bounds, and one array reused for everything."""

    def __init__(self, miss=-1.0, hit=0.0, ends=False, length=15, unit=1.0):
        self.miss, self.hit, self.ends, self.length, self.unit = miss, hit, ends, length, unit
        self.observation_space = goal_space(2)
        self.action_space = Box(np.float32([0, -1]), np.float32([10, 3]))
        self.position, self.seeds = np.zeros(2), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.position[:], self.goal = self.unit * (100 + self.np_random.uniform(-1, 1, (2, 2)))
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}

    def reached(self, achieved, desired):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.15 * self.unit

    def compute_reward(self, achieved, desired, info):
        return np.where(self.reached(achieved, desired), self.hit, self.miss)

    def step(self, action):
        assert self.action_space.contains(action)
        self.position += self.unit * 0.25 * (action - [5, 1]) / [5, 2]
        self.time += 1
        success = bool(self.reached(self.position, self.goal))
        reward = self.hit if success else self.miss
        return (
            self.observe(),
            reward,
            self.ends and success,
            self.time >= self.length,
            {"is_success": success},
        )


class Target(gymnasium.Env):
    """No goals, and episodes of one step: answer with the observation."""

    observation_space = action_space = Box(-1, 1, (1,))

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.uniform(-0.8, 0.8, 1).astype(np.float32)
        return self.wanted, {}

    def step(self, action):
        return self.wanted, -self.scale * abs(action - self.wanted)[0], True, False, {}


class Wordy(Target):
    action_space = gymnasium.spaces.Text(3)


class Endless(Target):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


class Faulty(Point):
    def __init__(self, fault="nan", at=130):
        super().__init__()
        self.fault, self.left = fault, at

    def step(self, action):
        self.left -= 1
        if self.left == 0 and self.fault == "raise":
            return 1 // 0
        if self.left == 0:
            self.position[0] = np.nan
        return super().step(action)


gymnasium.register("ToyPoint-v0", Point)


class Chatty(Point):
    """Its reward reads parts of `info` that are not numbers."""

    def compute_reward(self, achieved, desired, info):
        if not isinstance(info["cost"], dict):
            raise TypeError("one row at a time")
        return super().compute_reward(achieved, desired, info) - info["cost"]["parts"][1][0] * len(
            info["mode"]
        )

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        info |= {"mode": "ab"[: self.time % 3], "cost": {"parts": ({1, 2}, np.float32([0.125])), 3: None}}
        return observation, reward - 0.125 * len(info["mode"]), terminated, truncated, info


class Unseeded(Point):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None)


class Drawn(Point):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__(length=5)

    def render(self):
        frame = np.zeros((41, 61, 3), np.uint8)
        frame[:20, : 10 * self.time] = 255, 0, 0
        return frame


class Ending(Point):
    def __init__(self):
        super().__init__(ends=True)

    def compute_terminated(self, achieved, desired, info):
        return self.reached(achieved, desired)


class Dying(Point):
    """Only for a server: it takes its process with it."""

    def step(self, action):
        os._exit(3)


def walk_to_the_goal(seen):
    """For Point. It often asks for more than the space allows."""
    return np.array([5, 1]) + 4 * (seen["desired_goal"] - seen["achieved_goal"]) * [5, 2]
