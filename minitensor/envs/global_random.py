"""Seeding an environment that draws from the global generators of `np.random` or `random`.

Each copy of the environment gets its own state for both generators, seeded as each episode begins. That state
is swapped in for a call to the environment, and the caller's is put back afterwards.

A swap takes longer than a step of a simple environment. So it is given up if the environment's code names
no global generator, and it drew nothing in a trial. The trial begins again if a draw is noticed later.
"""

# ruff: noqa: NPY002 - the legacy generator is this module's subject

from __future__ import annotations

import contextlib
import random
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minitensor.envs.code_scan import names_a_global_generator

Result = TypeVar("Result")

_TRIAL_CALLS = 100  # to reset() and step()
_CALLS_BETWEEN_CHECKS = 1000


class GlobalState(NamedTuple):
    numpy: dict[str, Any]
    python: tuple[Any, ...]

    @classmethod
    def current(cls) -> GlobalState:
        numpy: Any = np.random.get_state(legacy=False)
        # As lists, its arrays can be compared with ==, and NumPy reads them back faster.
        numpy["state"] = {name: np.asarray(value).tolist() for name, value in numpy["state"].items()}
        return cls(numpy, random.getstate())

    def install(self) -> None:
        np.random.set_state(self.numpy)
        random.setstate(self.python)


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed both generators for a block, and then restore them. None leaves them alone."""
    if seed is None:
        yield
        return
    callers = GlobalState.current()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        callers.install()


class Usage:
    """What is known of whether an environment draws from the global generators. Its copies share this."""

    def __init__(self, env: Any) -> None:
        self.draws = names_a_global_generator(env)
        self.calls_to_skip = 0  # that need no swap, before the next check
        self._calls_between_checks = _CALLS_BETWEEN_CHECKS
        self._trial_calls_left = _TRIAL_CALLS
        self._state_after_trial: GlobalState | None = None
        self._may_have_missed_draws = False

    def needs_swap(self) -> bool:
        if self.draws or self._trial_calls_left:
            return True
        if GlobalState.current() == self._state_after_trial:
            self.calls_to_skip = self._calls_between_checks
            return False
        # Either the environment or the caller has drawn, and another trial tells which.
        self._trial_calls_left = _TRIAL_CALLS
        self._calls_between_checks *= 2  # so that a caller who keeps drawing causes few trials
        self._may_have_missed_draws = True
        return True

    def note_trial_call(self, has_drawn: bool) -> None:
        self.draws = has_drawn
        self._trial_calls_left -= 1
        if has_drawn and self._may_have_missed_draws:
            warnings.warn(
                "the environment began to draw from np.random or random late in the run, so the seed may not "
                "have decided its first draws. Draw from self.np_random instead",
                stacklevel=2,
            )
        if not has_drawn and not self._trial_calls_left:
            self._state_after_trial = GlobalState.current()
            self.calls_to_skip = self._calls_between_checks


_usage_by_id: dict[int, Usage] = {}  # not by the environment itself, which need not be hashable


def usage_of(env: Any) -> Usage:
    """It lasts as long as the environment, so that each evaluation does not repeat the trial."""
    if id(env) not in _usage_by_id:
        _usage_by_id[id(env)] = Usage(env)
        weakref.finalize(env, _usage_by_id.pop, id(env))
    return _usage_by_id[id(env)]


class PrivateGenerators:
    """One copy's own state of the global generators."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._seed = 0
        self._state: GlobalState | None = None  # made from the seed when it is first needed

    def seed(self, seed: int) -> None:
        self._seed = seed % 2**32  # the most that NumPy's takes
        self._state = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        usage = self._usage
        if usage.calls_to_skip:
            usage.calls_to_skip -= 1
            return function(*arguments)
        if not usage.needs_swap():
            return function(*arguments)

        callers = GlobalState.current()
        if self._state is None:
            np.random.seed(self._seed)
            random.seed(self._seed)
            self._state = GlobalState.current()
        else:
            self._state.install()
        before = self._state
        try:
            result = function(*arguments)
            self._state = GlobalState.current()
        finally:
            callers.install()
        if not usage.draws:
            usage.note_trial_call(has_drawn=self._state != before)
        return result
