"""Generalised advantage estimation (Schulman et al., 2016), and V-trace."""

from __future__ import annotations

from minitensor.functions import concat, minimum, zeros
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


def v_trace(
    errors: Tensor,
    goes_on: Tensor,
    ratio: Tensor,
    gamma: float,
    decay: float,
    rho_clip: float,
    trace_clip: float,
    longest: int,
) -> tuple[Tensor, Tensor]:
    """v − V and the advantage, where `ratio` is π / μ, and μ took the actions (Espeholt et al., 2018).

    With ρ = min(ρ̄, π / μ) and c = λ min(c̄, π / μ): (v − V)[t] = ρ[t] errors[t] + γ c[t] (v − V)[t + 1].
    The advantage is ρ[t] (r[t] + γ v[t + 1] − V[t]), in which v is V where the steps do not go on.
    """
    rho, trace = minimum(ratio, rho_clip), minimum(ratio[:-1], trace_clip)
    correction = advantages(rho * errors, goes_on * trace, gamma * decay, longest)
    ahead = concat([goes_on * correction[1:], zeros((1, 1), errors.dtype)])
    return correction, rho * (errors + gamma * ahead)
