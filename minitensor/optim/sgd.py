"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable

from minitensor.backends.ops import SGD_SETTINGS
from minitensor.checks import real_number
from minitensor.optim.optimizer import Optimizer
from minitensor.parameter import Parameter


class SGD(Optimizer):
    """With g = gradient + weight_decay · p:

        v = momentum · v + (1 − dampening) · g
        p = p − lr · v

    On the first step, v = g. With `nesterov`, the step is p = p − lr · (g + momentum · v).
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        given = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        settings = {name: real_number(name, value) for name, value in given.items()}
        settings["sign"] = -1 if maximize else 1
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        if nesterov:
            function = "nesterov"
        elif momentum:
            function = "momentum"
        else:
            function = "decaying" if weight_decay else "plain"
        moments = ["momentum_buffer"] if momentum else []
        super().__init__(params, "sgd", function, [settings[name] for name in SGD_SETTINGS], moments)
