"""Schedules: a tunable setting's value as a function of the step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from minitensor.checks import real_number
from minitensor.config.parsing import whole_setting

_STAIRS = 500  # changing a setting costs as much as a small update, so a schedule moves in stairs
_MOST_POINTS = 10_000


class Schedule(float):
    """Straight lines between points. As a number it is the first value, so it can stand for the setting.

    `steps` is empty if the values are yet to be spread over a run.
    """

    values: tuple[float, ...]
    steps: tuple[int, ...]

    def __new__(cls, values: Sequence[float], steps: Sequence[int] = ()) -> Schedule:
        schedule = super().__new__(cls, values[0])
        schedule.values = tuple(values)
        schedule.steps = tuple(steps)
        return schedule

    def __getnewargs__(self) -> Any:
        return self.values, self.steps

    def spread_over(self, steps: int) -> Schedule:
        gaps = len(self.values) - 1
        return Schedule(self.values, [max(steps, gaps) * at // gaps for at in range(gaps + 1)])

    def at(self, step: int) -> float:
        if step < self.steps[-1]:
            step -= step % max(self.steps[-1] // _STAIRS, 1)
        return float(np.interp(step, self.steps, self.values))


def is_schedule(value: Any) -> bool:
    return isinstance(value, Schedule | list | tuple) or callable(value)


def checked_schedule(name: str, value: Any, interval: str) -> Schedule:
    """From values, as in [0.5, 0.1], or from points, as in [[0, 0.5], [50_000, 0.1]]."""
    if isinstance(value, Schedule):
        return value
    forms = f"a schedule for {name} is values, as in [0.5, 0.1], or points, as in [[0, 0.5], [50000, 0.1]]"
    if callable(value):
        raise TypeError(f"{forms}. A function could not be saved with the run")
    if not 2 <= len(value) <= _MOST_POINTS:
        raise ValueError(f"{forms}. It needs from 2 to {_MOST_POINTS:,} of them, got {len(value):,}")
    if not isinstance(value[0], list | tuple):
        return Schedule([real_number(name, one, interval) for one in value])
    if not all(isinstance(point, list | tuple) and len(point) == 2 for point in value):
        raise TypeError(f"{forms}; got {value!r}")
    steps = [whole_setting(f"a step in the schedule for {name}", step, 0) for step, _ in value]
    if any(later <= earlier for earlier, later in pairwise(steps)):
        raise ValueError(f"the steps in the schedule for {name} must rise, got {steps}")
    return Schedule([real_number(name, one, interval) for _, one in value], steps)


def as_written(value: Any) -> Any:
    """A schedule as a file holds it. Any other value stays as it is."""
    if not isinstance(value, Schedule):
        return value
    return [list(point) for point in zip(value.steps, value.values, strict=False)] or list(value.values)


def schedules_in(settings: object) -> dict[str, Schedule]:
    schedules = {name: value for name, value in vars(settings).items() if isinstance(value, Schedule)}
    for name, schedule in schedules.items():
        if not schedule.steps:
            raise ValueError(
                f"outside a run, the schedule for {name} needs steps, as in [[0, 0.5], [50000, 0.1]]"
            )
    return schedules
