"""An agent's learning rates. They may decay, and the policy's are 0 while the critic warms up."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from minitensor.optim.groups import ParameterGroup
from minitensor.optim.optimizer import Optimizer

_DECAY_STAIRS = 500  # setting a learning rate costs as much as a small update, so it falls in stairs
_OF_THE_POLICY = ("actor_lr", "encoder_lr")

Rate = str | float  # a setting's name, or a number


def value_of(rate: Rate, settings: Any) -> float:
    value: float = getattr(settings, rate) if isinstance(rate, str) else rate
    return value


class LearningRates:
    def __init__(self) -> None:
        self._groups: list[tuple[ParameterGroup, Rate]] = []  # with each one's rate before any decay
        self.forget()

    def forget(self) -> None:
        """After this, `follow` sets every rate again. Loading a state may have changed them."""
        self._share: float | None = None
        self.is_warming_up = False

    def add(self, optimizer: Optimizer, rate: Rate, settings: Any) -> None:
        for group in optimizer.param_groups:
            has_own_rate = group["lr"] != value_of(rate, settings)
            self._groups.append((group, group["lr"] if has_own_rate else rate))

    def set(self, settings: Any, names: Collection[str] | None = None) -> None:
        """The rates that those settings give, or every rate."""
        for group, rate in self._groups:
            if names is None or rate in names:
                is_held = self.is_warming_up and rate in _OF_THE_POLICY
                group["lr"] = 0.0 if is_held else value_of(rate, settings) * (self._share or 1)

    def follow(self, settings: Any, progress: int) -> None:
        warmup = getattr(settings, "critic_warmup", 0)
        if not (settings.decay_steps or warmup):
            return
        share = 1.0
        if settings.decay_steps:
            stair = _DECAY_STAIRS * progress // settings.decay_steps
            share = max(1 - stair / _DECAY_STAIRS, settings.decay_floor)
        is_warming_up = warmup > 0 and progress <= warmup
        if (share, is_warming_up) != (self._share, self.is_warming_up):
            self._share = share
            self.is_warming_up = is_warming_up
            self.set(settings)
