"""Returns, advantages and losses, as functions of tensors."""

from __future__ import annotations

from minitensor.functions import arange, concat, minimum, zeros
from minitensor.nn.layer import Layer
from minitensor.tensor import Tensor


def _check_shapes(shape: tuple[int, ...], **tensors: Tensor) -> None:
    """Broadcasting would silently compare every row with every other."""
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tensor.shape}")


def gae(errors: Tensor, goes_on: Tensor, decay: float, longest: int) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), from TD errors and decay = γ λ.

    A[t] = errors[t] + decay · goes_on[t] · A[t + 1]. Both tensors are (steps, 1), and no episode has more
    than `longest` rows. Each round doubles how far ahead the sums reach, so there is no loop over t.
    """
    _check_shapes((len(errors), 1), errors=errors, goes_on=goes_on)
    sums = errors.copy()
    factors = decay * goes_on.astype(errors.dtype)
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
    trace_decay: float,
    rho_clip: float,
    trace_clip: float,
    longest: int,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018): v − V, and the advantage. `ratio` is π / μ, where μ took the actions.

    With ρ = min(ρ̄, π / μ) and c = λ min(c̄, π / μ): (v − V)[t] = ρ[t] errors[t] + γ c[t] (v − V)[t + 1].
    The advantage is ρ[t] (r[t] + γ v[t + 1] − V[t]), in which v is V where the steps do not go on.
    """
    _check_shapes((len(errors), 1), errors=errors, goes_on=goes_on, ratio=ratio)
    rho = minimum(ratio, rho_clip)
    trace = minimum(ratio, trace_clip)
    correction = gae(rho * errors, goes_on * trace, gamma * trace_decay, longest)
    next_correction = concat([goes_on[:-1] * correction[1:], zeros((1, 1), errors.dtype)])
    return correction, rho * (errors + gamma * next_correction)


def regress(critic: Layer, inputs: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
    """Backpropagate the mean of weight · (critic − target)². Returns that loss, and each row's error."""
    value = critic(inputs)
    _check_shapes(value.shape, target=target)
    error = value - target
    d_value = error * (weight * (2 / error.size))
    critic.compute_gradient(d_value)
    return 0.5 * (d_value * error).sum(), error


def quantile_loss(
    predicted: Tensor,
    target: Tensor,
    weight: Tensor | float,
    kappa: float = 1.0,
    shares: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The quantile Huber loss (Dabney et al., 2018), its gradient by `predicted`, and each row's own loss.

    Both arguments are (batch, n), and quantile i stands at τ = (i + ½) / n. For each gap
    u = predicted i − target j, the loss is huber(u) · (1 − τ if u > 0 else τ). It is summed over i, and
    averaged over j and the batch. Huber's function is u² / 2 up to κ, and straight beyond.

    With `shares`, the average over j is weighted by them, and there may be any number of targets.
    """
    _check_shapes((predicted if shares is None else shares).shape, target=target)
    count = predicted.shape[1]
    tau = (arange(count, dtype=predicted.dtype) + 0.5) / count
    gap = predicted[:, None, :] - target[:, :, None]  # (batch, j, i)
    slope = gap.clip(-kappa, kappa)  # huber(u) = slope · (u − slope / 2)
    tilted = slope * 0.5 + abs(slope) * (0.5 - tau)  # slope · (1 − τ) above 0, and slope · τ below
    if shares is not None:
        tilted = tilted * (shares * count)[:, :, None]
    losses = (tilted * (gap - 0.5 * slope)).reshape(len(gap), -1).sum(axis=1, keepdims=True) / count
    d_predicted = tilted.sum(axis=1) * (weight / predicted.size)
    return (weight * losses).mean(), d_predicted, losses
