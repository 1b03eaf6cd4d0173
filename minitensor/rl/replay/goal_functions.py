"""Calling an environment's `compute_reward` or `compute_terminated` on many rows, whatever it accepts.

Environments differ: some take batches, with `info` as a dict of arrays or as an array of dicts; some take
one row; and some take a batch but answer with one value for all of it. A batched form is trusted only
after it has agreed with row-by-row calls.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.tripwire import GoalFunction, tripwire
from minitensor.rl.replay.infos import InfoLog
from minitensor.spaces.observations import Observations, row_of


class RowFunction:
    """A goal function that gives one value for each row, through the fastest form of call that works."""

    def __init__(self, name: str, function: GoalFunction, observations: Observations, infos: InfoLog) -> None:
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of (achieved_goal, desired_goal, info), got {function!r}"
            )
        self._name = name
        self._function = function
        self._observations = observations
        self._infos = infos
        self._info_forms = [self._dict_of_arrays, self._array_of_dicts]  # batched forms not yet ruled out
        self._trusted = False  # whether the first form has agreed with row-by-row calls
        self._unavailable = tripwire(set())  # raises if the function uses it

    @property
    def findings(self) -> list[int]:
        """For a checkpoint: how many batched forms are left, and whether the first is trusted."""
        return [len(self._info_forms), self._trusted]

    @findings.setter
    def findings(self, findings: list[int]) -> None:
        forms_left, trusted = findings
        del self._info_forms[: len(self._info_forms) - forms_left]
        self._trusted = bool(trusted)

    def __call__(self, achieved: Array, desired: Array, slots: Array) -> Array:
        """One value for each row of encoded goals (n, goal_width), with the infos stored in `slots`."""
        while self._info_forms:
            if not self._trusted:
                self._trusted = self._agrees_on_a_few(achieved, desired, slots)
            if self._trusted and (values := self._batched(achieved, desired, slots)) is not None:
                return values
            self._trusted = False
            del self._info_forms[0]
            if not self._info_forms:
                warnings.warn(
                    f"{self._name} does not give one value for each row of a batch of goals, so it is called "
                    "row by row, which is slow. Make it work along the last axis, as in norm(a - b, axis=-1)",
                    stacklevel=2,
                )
        return self.row_by_row(achieved, desired, slots)

    def _dict_of_arrays(self, slots: Array) -> Any:
        return self._infos.columns(slots, placeholder=self._unavailable)

    def _array_of_dicts(self, slots: Array) -> Any:
        return np.array([self._infos.row(slot) for slot in slots])

    def _agrees_on_a_few(self, achieved: Array, desired: Array, slots: Array) -> bool:
        """Whether the first batched form gives the row-by-row values, on a small sample."""
        # The sample's size differs from every axis of a goal, so that reducing over the wrong axis shows.
        lengths = {length for leaf in self._observations.leaves for length in leaf.shape}
        count = next(n for n in range(5, 6 + len(lengths)) if n not in lengths)
        picks = np.linspace(0, len(slots) - 1, count).astype(int)
        achieved = achieved[picks]
        desired = desired[picks]
        slots = slots[picks]
        desired[0] = achieved[0]  # a success, which may be rare among real rows
        expected = self.row_by_row(achieved, desired, slots)
        values = self._batched(achieved, desired, slots)
        return values is not None and np.allclose(values, expected, rtol=1e-4, atol=1e-6, equal_nan=True)

    def _batched(self, achieved: Array, desired: Array, slots: Array) -> Array | None:
        """One call in the first batched form, or None if it fails or gives the wrong shape."""
        achieved = self._observations.decode_goals(achieved)
        desired = self._observations.decode_goals(desired)
        try:
            values = np.asarray(self._function(achieved, desired, self._info_forms[0](slots)), np.float64)
        except ConnectionError:
            raise
        except Exception:  # if the fault is not about batches, the row-by-row calls raise it
            return None
        return values.reshape(-1) if values.shape in ((len(slots),), (len(slots), 1)) else None

    def row_by_row(self, achieved: Array, desired: Array, slots: Array) -> Array:
        achieved_goals = self._observations.decode_goals(achieved)
        desired_goals = self._observations.decode_goals(desired)
        calls = [
            [row_of(achieved_goals, at), row_of(desired_goals, at), self._infos.row(slot)]
            for at, slot in enumerate(slots.tolist())
        ]
        values = np.empty(len(slots))
        answers = None
        if hasattr(self._function, "for_each"):  # a remote function: one round trip for all the rows
            with contextlib.suppress(ValueError, IndexError):
                answers = self._function.for_each(calls)
        for row, arguments in enumerate(calls):
            try:
                value = answers[row] if answers else self._function(*arguments)
            except (ValueError, IndexError):  # it may take batches only, as with norm(a - b, axis=1)
                one = slice(row, row + 1)
                value = self._batched(achieved[one], desired[one], slots[one]) if self._info_forms else None
                if value is None:
                    raise
            if value is None or np.size(value) != 1:
                raise ValueError(f"{self._name} must give one value for one pair of goals, got {value!r}")
            values[row] = np.asarray(value).item()
        return values
