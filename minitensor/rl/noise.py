"""Exploration noise that is correlated in time.

It is a sum of Ornstein-Uhlenbeck processes with different time constants, which comes close to pink noise
(Eberhard et al., 2023). The slow ones carry the agent far, and the fast ones keep its actions varied.
"""

from __future__ import annotations

import numpy as np

from minitensor.functions import where
from minitensor.random import randn
from minitensor.tensor import Tensor

PROCESSES = 3


def correlated(state: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Standard normal noise (batch, actions), and the next state. A state is (batch, PROCESSES × actions)."""
    time_constants = np.geomspace(1, longest, PROCESSES)[:, None]
    kept = np.exp(-1 / time_constants).astype(np.float32)
    before = state.reshape(len(state), PROCESSES, -1)
    fresh = randn(before.shape)
    # An episode's first state is 0. It then gets a whole draw, so the variance is 1 from the start.
    after = where(before == 0, fresh, before * kept + fresh * np.sqrt(1 - kept**2))
    return after.sum(axis=1) * PROCESSES**-0.5, after.reshape(state.shape)
