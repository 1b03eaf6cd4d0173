"""The last n observations. The n − 1 earlier ones lie in an encoded observation's `history` columns.

Those columns begin with a flag that is 0 at an episode's first step. The first observation then stands in
for the earlier ones, as it does in a stack of frames.
"""

from __future__ import annotations

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import concat, ones, where
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor


def earlier(layout: Observations, vectors: Tensor) -> Tensor:
    """(batch, n − 1, width of one observation), oldest first"""
    columns = vectors[:, layout.history]
    has_begun = columns[:, :1, None] != 0
    kept = columns[:, 1:].reshape(len(vectors), layout.additions.history - 1, -1)
    return where(has_begun, kept, vectors[:, None, layout.shared])


def advanced(layout: Observations, vectors: Tensor) -> Tensor:
    """The next observation's history columns."""
    kept = concat([earlier(layout, vectors)[:, 1:], vectors[:, None, layout.shared]], axis=1)
    return concat([ones((len(vectors), 1)), kept.reshape(len(vectors), -1)], axis=1)


def fill_in(layout: Observations, episode: Array) -> None:
    """Write the history columns of one episode's encoded observations, (steps, width)."""
    lags = np.arange(layout.additions.history - 1, 0, -1)
    times = np.maximum(np.arange(len(episode))[:, None] - lags, 0)  # (steps, n − 1)
    columns = episode[:, layout.history]
    columns[:, 0] = 1
    columns[:, 1:] = episode[:, layout.shared][times].reshape(len(episode), -1)
