"""Exploration noise that is correlated in time.

It is a sum of Ornstein-Uhlenbeck processes with different time constants, which comes close to pink noise
(Eberhard et al., 2023). The slow ones carry the agent far, and the fast ones keep its actions varied.
"""

from __future__ import annotations

import numpy as np

from minitensor.functions import concat, where
from minitensor.random import rand, randn
from minitensor.tensor import Tensor

PROCESSES = 3


def state_width(actions: int) -> int:
    """A state has each process's value for each action, and last the episode's own uniform draw."""
    return PROCESSES * actions + 1


def correlated(state: Tensor, longest: int, share: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """Standard normal noise (batch, actions), and the next state.

    It is correlated in `share` of the episodes, and white in the others.
    """
    time_constants = np.geomspace(1, longest, PROCESSES)[:, None]
    kept = np.exp(-1 / time_constants).astype(np.float32)
    before = state[:, :-1].reshape(len(state), PROCESSES, -1)
    fresh = randn(before.shape)

    # An episode's first state is 0. It then gets a whole draw, so the variance is 1 from the start.
    begins = state[:, -1:] == 0
    draw = where(begins, 1 - rand(len(state), 1), state[:, -1:])  # in (0, 1]
    is_fresh = begins | (draw > share)
    after = where(is_fresh[:, :, None], fresh, before * kept + fresh * np.sqrt(1 - kept**2))
    return after.sum(axis=1) * PROCESSES**-0.5, concat([after.reshape(len(state), -1), draw], axis=1)
