"""Generalised advantage estimation (Schulman et al., 2016)."""

from __future__ import annotations

from minitensor.functions import concat, zeros
from minitensor.tensor import Tensor


def advantages(errors: Tensor, goes_on: Tensor, decay: float, longest: int) -> Tensor:
    """A[t] = errors[t] + decay · goes_on[t] · A[t + 1], where no run of steps is longer than `longest`.

    `errors` is (n, 1), and `goes_on` (n − 1, 1) says whether the next row is the same episode's next step.
    Each round doubles how far ahead every sum reaches, so there are log₂(longest) rounds and no loop over t.
    """
    sums = errors.copy()
    factors = concat([decay * goes_on.astype(errors.dtype), zeros((1, 1), errors.dtype)])
    reach = 1
    while reach < longest:
        sums[:-reach] += factors[:-reach] * sums[reach:]
        factors[:-reach] *= factors[reach:]
        reach *= 2
    return sums
