"""Adam (Kingma and Ba, 2015)."""

from __future__ import annotations

from collections.abc import Iterable

from minitensor.backends.ops import ADAM_SETTINGS
from minitensor.checks import real_number
from minitensor.optim.optimizer import Optimizer
from minitensor.parameter import Parameter


class Adam(Optimizer):
    """With g = gradient + weight_decay · p, at a parameter's step t:

        m = β₁ m + (1 − β₁) g
        v = β₂ v + (1 − β₂) g²
        p = p − lr · m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + eps)

    `amsgrad` divides by the largest v so far. `decoupled_weight_decay` shrinks p directly (AdamW).
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
        weight_decay = real_number("weight_decay", weight_decay)
        settings = {
            "lr": real_number("lr", lr),
            "sign": -1 if maximize else 1,
            "weight_decay": 0 if decoupled_weight_decay else weight_decay,
            "decoupled_decay": weight_decay if decoupled_weight_decay else 0,
            "beta1": real_number("betas[0]", betas[0], "[0, 1)"),
            "beta2": real_number("betas[1]", betas[1], "[0, 1)"),
            "eps": real_number("eps", eps),
        }
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]
        function = "amsgrad" if amsgrad else "adam"
        super().__init__(params, "adam", function, [settings[name] for name in ADAM_SETTINGS], moments)
