"""Learning-rate schedules. The count of steps is a tensor, so `step()` works inside a captured function."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import recording, selection
from minitensor.checks import real_number, whole_number
from minitensor.functions import cos, floor, minimum, where, zeros
from minitensor.optim.optimizer import Optimizer
from minitensor.tensor import Tensor

__all__ = ["CosineAnnealingLR", "LRScheduler", "LinearLR", "SequentialLR", "StepLR"]


class LRScheduler(ABC):
    """Sets each group's rate from the count of steps, and from its initial rate. Subclasses write `lr_at`."""

    def __init__(self, optimizer: Optimizer) -> None:
        recording.refuse("create a schedule", "build it outside")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} takes an optimiser first, got {type(optimizer).__name__}")
        self.optimizer = optimizer
        groups = optimizer.param_groups
        for group in groups:
            if group["lr"] != group.scheduled_lr:  # otherwise a warm-up may only just have lowered it
                group.initial_lr = group["lr"]
        with selection.using(optimizer.parameters()[0].view.buffer.backend):
            self._steps = zeros((), "int64")
            self._base_lrs = Tensor(np.array([group.initial_lr for group in groups]), "float64")
            self._set_rates(self._starting_rates())
        for group in groups:
            group.scheduled_lr = group["lr"]

    def _starting_rates(self) -> Tensor:
        """What step 0 scales. As in PyTorch, making a decay does not undo the start of a warm-up."""
        return Tensor(np.array(self.get_last_lr()), "float64")

    @abstractmethod
    def lr_at(self, step: Tensor, base_lr: Tensor) -> Tensor:
        """The rates (groups,) after `step` steps, in Tensor code. Both arguments are float64."""

    def _set_rates(self, base_lrs: Tensor) -> None:
        rates = self.lr_at(self._steps.astype("float64"), base_lrs)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def step(self) -> None:
        """Move on by one step. Call it after the optimiser's `step`."""
        self._steps += 1
        self._set_rates(self._base_lrs)

    def get_last_lr(self) -> list[float]:
        """Each group's rate now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    @property
    def last_epoch(self) -> int:
        """How many steps it has taken."""
        return int(self._steps)

    @property
    def base_lrs(self) -> list[float]:
        """Each group's rate before the schedule changed it."""
        rates: list[float] = self._base_lrs.tolist()
        return rates

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensors of `state_dict`."""
        return {"last_epoch": self._steps, "base_lrs": self._base_lrs}

    def state_dict(self) -> state.StateDict:
        """The count of steps, and the rates that it started from."""
        return state.snapshot(self.named_tensors())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take what `state_dict()` gave, and set the optimiser's rates to match."""
        state.restore(self.named_tensors(), state_dict)
        self._set_rates(self._base_lrs)


class LinearLR(LRScheduler):
    """Multiplies the rate by a factor that goes from `start_factor` to `end_factor`, and then stays.

    That takes `total_iters` steps. A rising factor is a warm-up, and a falling one is linear decay.
    """

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self._start_factor = real_number("start_factor", start_factor, "[0, 1]")
        self._end_factor = real_number("end_factor", end_factor, "[0, 1]")
        self._length = real_number("total_iters", total_iters, "(0, inf)")
        super().__init__(optimizer)

    def lr_at(self, step: Tensor, base_lr: Tensor) -> Tensor:
        progress = minimum(step / self._length, 1)
        return base_lr * ((1 - progress) * self._start_factor + progress * self._end_factor)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self._step_size = whole_number("step_size", step_size)
        self._gamma = real_number("gamma", gamma)
        super().__init__(optimizer)

    def lr_at(self, step: Tensor, base_lr: Tensor) -> Tensor:
        return base_lr * self._gamma ** floor(step / self._step_size)


class CosineAnnealingLR(LRScheduler):
    """The rate falls to `eta_min` along half a cosine, in `T_max` steps. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self._length = real_number("T_max", T_max, "(0, inf)")
        self._least_lr = real_number("eta_min", eta_min)
        super().__init__(optimizer)

    def lr_at(self, step: Tensor, base_lr: Tensor) -> Tensor:
        share = (1 + cos(step * (math.pi / self._length))) / 2
        return self._least_lr + share * (base_lr - self._least_lr)


class SequentialLR(LRScheduler):
    """One schedule after another. At each step in `milestones`, the next one starts from its own step 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if not isinstance(schedulers, Sequence) or not isinstance(milestones, Sequence):
            raise TypeError("SequentialLR takes a list of schedules, and a list of the steps between them")
        for schedule in schedulers:
            if not isinstance(schedule, LRScheduler) or schedule.optimizer is not optimizer:
                raise ValueError(f"SequentialLR needs schedules of its own optimiser, got {schedule!r}")
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"SequentialLR needs one milestone fewer than schedules, got {len(milestones)} "
                f"for {len(schedulers)}"
            )
        self._schedules = list(schedulers)
        self._milestones = [real_number("a milestone", step) for step in milestones]
        if any(earlier > later for earlier, later in pairwise(self._milestones)):
            raise ValueError(f"milestones must be in rising order, got {self._milestones}")
        super().__init__(optimizer)

    def _starting_rates(self) -> Tensor:
        return self._base_lrs

    def lr_at(self, step: Tensor, base_lr: Tensor) -> Tensor:
        first, *later = self._schedules
        rate = first.lr_at(step, base_lr)
        for milestone, schedule in zip(self._milestones, later, strict=True):
            rate = where(step >= milestone, schedule.lr_at(step - milestone, base_lr), rate)
        return rate
