"""RMSprop (Tieleman and Hinton, 2012), and its centred form (Graves, 2013)."""

from __future__ import annotations

from minitensor.checks import real_number
from minitensor.functions import maximum, sqrt, zeros_like
from minitensor.optim.groups import Params, Settings
from minitensor.optim.optimizer import Optimizer
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor


class RMSprop(Optimizer):
    """With g = gradient + weight_decay · p:

        v = alpha · v + (1 − alpha) · g²
        b = momentum · b + g / (√v + eps)
        p = p − lr · b

    `centered` divides by the deviation of g, and not by its root mean square.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _checked_numbers(self, settings: Settings) -> list[float]:
        real_number("alpha", settings["alpha"], "[0, 1]")
        for name in ("eps", "weight_decay", "momentum"):
            real_number(name, settings[name])
        return super()._checked_numbers(settings)

    def initial_state(self, parameter: Parameter, group: Settings) -> dict[str, Tensor]:
        state = {"square_avg": zeros_like(parameter)}
        if group["momentum"]:
            state["momentum_buffer"] = zeros_like(parameter)
        if group["centered"]:
            state["grad_avg"] = zeros_like(parameter)
        return state

    def update(
        self, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Settings
    ) -> Tensor:
        alpha = group["alpha"]
        if group["maximize"]:
            gradient = -gradient
        if group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * parameter

        state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * gradient * gradient
        variance = state["square_avg"]
        if group["centered"]:
            state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * gradient
            variance = maximum(variance - state["grad_avg"] ** 2, 0)  # rounding can make it negative

        direction = gradient / (sqrt(variance) + group["eps"])
        if group["momentum"]:
            state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + direction
            direction = state["momentum_buffer"]
        change: Tensor = group["lr"] * direction
        return parameter - change
