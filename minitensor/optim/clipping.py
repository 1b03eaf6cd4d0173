"""Gradient clipping, between the backward pass and the optimiser's step.

Both write with `map_into`, not `*=`, so that a parameter with no gradient is still skipped by the step.
"""

from __future__ import annotations

from collections.abc import Iterable

from minitensor.backends import dispatch
from minitensor.checks import real_number
from minitensor.functions import minimum, sqrt, stack
from minitensor.optim.groups import parameter_list
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor


def _limit(name: str, value: float | Tensor) -> float | Tensor:
    return value if isinstance(value, Tensor) else real_number(name, value, "[0, inf]")


def clip_grad_norm(parameters: Iterable[Parameter], max_norm: float | Tensor) -> Tensor:
    """Scale the gradients so that their joint L2 norm is at most `max_norm`. Returns the norm before."""
    gradients = [parameter.grad for parameter in parameter_list(parameters)]
    norm = sqrt(stack([(gradient * gradient).sum() for gradient in gradients]).sum())
    scale = minimum(_limit("max_norm", max_norm) / (norm + 1e-6), 1)
    for gradient in gradients:
        dispatch.map_into(gradient.view, "multiply", gradient.dtype, gradient.view, scale.view)
    return norm


def clip_grad_value(parameters: Iterable[Parameter], clip_value: float | Tensor) -> None:
    """Clip each element of each gradient to ±`clip_value`."""
    limit = _limit("clip_value", clip_value)
    for parameter in parameter_list(parameters):
        gradient = parameter.grad
        dispatch.map_into(gradient.view, "copy", gradient.dtype, gradient.clip(-limit, limit).view)
