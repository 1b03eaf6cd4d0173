"""Learning the distribution of the return as its quantiles (Dabney et al., 2018).

Unlike a histogram, quantiles need no range of returns to be set for each environment.
"""

from __future__ import annotations

from minitensor.functions import arange
from minitensor.tensor import Tensor


def quantile_loss(
    predicted: Tensor, target: Tensor, weight: Tensor | float, bend: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, its gradient by `predicted`, and each row's own loss. Both arguments are (batch, n).

    Quantile i stands at τ = (i + ½) / n. For each gap u = predicted i − target j, the loss is
    huber(u) · (1 − τ if u > 0 else τ), summed over i, and averaged over j and the batch. Huber's function
    is u² / 2 up to `bend`, and straight beyond.
    """
    count = predicted.shape[1]
    tau = (arange(count, dtype=predicted.dtype) + 0.5) / count
    gap = predicted[:, None, :] - target[:, :, None]  # (batch, j, i)
    slope = gap.clip(-bend, bend)  # of huber(u) = slope · (u − slope / 2)
    tilted = slope * 0.5 + abs(slope) * (0.5 - tau)  # slope · (1 − τ) above 0, and slope · τ below
    losses = (tilted * (gap - 0.5 * slope)).reshape(len(gap), -1).sum(axis=1, keepdims=True) / count
    return (weight * losses).mean(), tilted.sum(axis=1) * (weight / predicted.size), losses
