"""Tiny environments that need masks, memory, mixed actions or a privileged critic."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import minitensor as mt


class Shelves(gymnasium.Env):
    """A higher action pays more, but only some are allowed, and any other raises. The best is often masked.

    `source` says where the mask is. At an episode's end it allows nothing.
    """

    def __init__(self, source="info", counts=None, empty_at=None):
        self.source = source
        self.counts = counts or [4]
        self.empty_at = empty_at
        self.action_space = MultiDiscrete(counts) if counts else Discrete(4, start=-1)
        self.observation_space = Box(0, 10, (1,))
        if source == "key":
            self.observation_space = Dict(
                time=self.observation_space, action_mask=MultiBinary(sum(self.counts))
            )
        if source == "method":
            self.action_masks = lambda: np.concatenate(self.masks).astype(bool)

    def observe(self):
        self.masks = []
        for count in self.counts:
            mask = (self.np_random.random(count) < 0.4).astype(np.int8)
            mask[self.np_random.integers(count)] = 1
            self.masks.append(mask * (self.time not in (self.length, self.empty_at)))
        time = np.float32([self.time])
        if self.source == "key":
            return {"time": time, "action_mask": np.concatenate(self.masks)}, {}
        mask = tuple(self.masks) if len(self.masks) > 1 else self.masks[0]
        return time, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.length = self.np_random.integers(3, 8)
        return self.observe()

    def step(self, action):
        indices = np.ravel(action - self.action_space.start)
        assert all(mask[at] for mask, at in zip(self.masks, indices, strict=True)), "a masked action"
        regret = sum(np.flatnonzero(mask)[-1] - at for mask, at in zip(self.masks, indices, strict=True))
        self.time += 1
        observation, info = self.observe()
        return observation, -float(regret), bool(self.time == self.length), False, info


class Cue(gymnasium.Env):
    """The first observation shows a sign, and the last action must repeat it."""

    def __init__(self, length=4, continuous=False, pictures=False):
        self.length = length
        self.pictures = pictures
        self.observation_space = Box(0, 255, (1, 8, 8), np.uint8) if pictures else Box(-1, 1, (2,))
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def observe(self):
        values = np.float32([self.sign * (self.time == 0), self.time / self.length])
        return np.resize(127 + 127 * values, (1, 8, 8)).astype(np.uint8) if self.pictures else values

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        is_last = self.time == self.length
        is_right = bool((np.ravel(action)[0] > 0) == (self.sign > 0))
        return self.observe(), float(is_last and is_right), is_last, False, {}


class TensorCue(mt.tasks.TensorEnv):
    """`Cue` in Tensor code, with a third action that would pay most, and is masked."""

    observation_space = Dict(seen=Box(-1, 3, (2,)), action_mask=Box(0, 1, (3,)))
    action_space = Discrete(3)

    def start(self, count):
        return (mt.rand(count) < 0.5).astype("float32"), mt.zeros(count)

    def observe(self, state):
        side, time = state
        seen = mt.stack([(2 * side - 1) * (time == 0), time], axis=1)
        return {"seen": seen, "action_mask": mt.zeros((len(side), 3)) + np.float32([1, 1, 0])}

    def advance(self, state, action):
        side, time = state
        is_last = time == 2
        reward = (is_last & (action == side)).astype("float32") + 10 * (action == 2).astype("float32")
        return (side, time + 1), reward, is_last


class Gearbox(gymnasium.Env):
    """One step. The observation shows the right throttle, and its sign the right gear."""

    observation_space = Box(-1, 1, (1,))
    action_space = Dict(drive=Tuple([MultiBinary(2), Box(0, 10, (1,))]), gear=Discrete(3, start=1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.wanted, {"action_mask": np.int8([1, 1, 1, 0, 1, 1, 1])}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["drive"][0][1] == 0
        miss = abs(action["drive"][1][0] / 5 - 1 - self.wanted[0])
        is_right_gear = action["gear"] == (3 if self.wanted[0] > 0 else 1)
        return self.wanted, float(is_right_gear - miss), True, False, {}


class Aim(gymnasium.Env):
    """The best action is twice the observation, within [−1, 3]. A `secret` is added to each reward."""

    action_space = Box(-1, 3, (1,))

    def __init__(self, bonus=0.0, secret=False):
        self.bonus = bonus
        self.has_secret = secret
        self.observation_space = (
            Dict(a_secret=Box(-9, 9, (2,)), seen=Box(-9, 9, (1,))) if secret else Box(-9, 9, (1,))
        )

    def observe(self):
        self.seen = self.np_random.uniform(-1, 2, 1).astype(np.float32)
        self.secret = self.np_random.uniform(-3, 3, 2).astype(np.float32) * self.has_secret
        return {"a_secret": self.secret, "seen": self.seen} if self.has_secret else self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        miss = float(abs(action[0] - np.clip(2 * self.seen[0], -1, 3)))
        reward = self.bonus + float(self.secret[0]) - miss
        self.time += 1
        info = {"bonus": self.bonus, "miss": miss} | ({"last": 7} if self.time == 5 else {})
        return self.observe(), reward, self.time == 5, False, info
