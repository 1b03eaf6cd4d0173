"""Stochastic gradient descent."""

from __future__ import annotations

from minitensor.backends.ops import SGD_SETTINGS
from minitensor.checks import real_number
from minitensor.functions import zeros_like
from minitensor.optim.fused import FusedOptimizer
from minitensor.optim.groups import Params, Settings
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor


class SGD(FusedOptimizer):
    """With g = gradient + weight_decay · p:

        v = momentum · v + (1 − dampening) · g
        p = p − lr · v

    On the first step, v = g. With `nesterov`, the step is p = p − lr · (g + momentum · v).
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _checked_numbers(self, settings: Settings) -> list[float]:
        names = ("lr", "momentum", "dampening", "weight_decay")
        numbers = {name: real_number(name, settings[name]) for name in names}
        numbers["sign"] = -1 if settings["maximize"] else 1
        if settings["nesterov"] and (numbers["momentum"] == 0 or numbers["dampening"] != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return [numbers[name] for name in SGD_SETTINGS]

    def initial_state(self, parameter: Parameter, group: Settings) -> dict[str, Tensor]:
        return {"momentum_buffer": zeros_like(parameter)} if group["momentum"] else {}

    def _kind_and_function(self, settings: Settings) -> tuple[str, str]:
        if settings["nesterov"]:
            return "sgd", "nesterov"
        if settings["momentum"]:
            return "sgd", "momentum"
        return "sgd", "decaying" if settings["weight_decay"] else "plain"
