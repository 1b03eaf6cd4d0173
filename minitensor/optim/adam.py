"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from minitensor.backends.ops import ADAM_SETTINGS
from minitensor.checks import real_number
from minitensor.functions import zeros_like
from minitensor.optim.fused import FusedOptimizer
from minitensor.optim.groups import Params, Settings
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor


class Adam(FusedOptimizer):
    """With g = gradient + weight_decay · p, at a parameter's step t:

        m = β₁ m + (1 − β₁) g
        v = β₂ v + (1 − β₂) g²
        p = p − lr · m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + eps)

    `amsgrad` divides by the largest v so far. `decoupled_weight_decay` shrinks p directly (AdamW).
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _checked_numbers(self, settings: Settings) -> list[float]:
        betas = settings["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
        weight_decay = real_number("weight_decay", settings["weight_decay"])
        is_decoupled = settings["decoupled_weight_decay"]
        numbers = {
            "lr": real_number("lr", settings["lr"]),
            "sign": -1 if settings["maximize"] else 1,
            "weight_decay": 0 if is_decoupled else weight_decay,
            "decoupled_decay": weight_decay if is_decoupled else 0,
            "beta1": real_number("betas[0]", betas[0], "[0, 1)"),
            "beta2": real_number("betas[1]", betas[1], "[0, 1)"),
            "eps": real_number("eps", settings["eps"]),
        }
        return [numbers[name] for name in ADAM_SETTINGS]

    def initial_state(self, parameter: Parameter, group: Settings) -> dict[str, Tensor]:
        state = {"exp_avg": zeros_like(parameter), "exp_avg_sq": zeros_like(parameter)}
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = zeros_like(parameter)
        return state

    def _kind_and_function(self, settings: Settings) -> tuple[str, str]:
        return "adam", "amsgrad" if settings["amsgrad"] else "adam"


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter directly: p = (1 − lr · weight_decay) · p."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
        )
