"""The least that an agent needs of a space, for tests that must run on a GPU machine with no Gymnasium."""

import numpy as np


class Box:
    def __init__(self, low, high, width):
        self.shape, self.dtype = (width,), np.dtype(np.float32)
        self.low, self.high = np.full(width, low, self.dtype), np.full(width, high, self.dtype)


class Discrete:
    def __init__(self, n):
        self.n, self.start, self.shape, self.dtype = n, 0, (), np.dtype(np.int64)


class MultiDiscrete:
    def __init__(self, nvec):
        self.nvec, self.start, self.shape, self.dtype = (
            nvec,
            [0] * len(nvec),
            (len(nvec),),
            np.dtype(np.int64),
        )


class Dict(dict):
    pass


def goal_spaces(width):
    box = Box(-np.inf, np.inf, width)
    return Dict(observation=box, achieved_goal=box, desired_goal=box)
