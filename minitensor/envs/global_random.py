"""Seeding an environment that draws from the global generators of `np.random` or `random`.

Each copy of the environment gets its own state for both generators, seeded as each episode begins. That state
is swapped in for a call to the environment, and the caller's is put back afterwards.

A swap takes longer than a step of a simple environment. So it is given up if the environment's methods name
no global generator, and it drew nothing in a trial. The trial begins again if a draw is noticed later.
"""

# ruff: noqa: NPY002 - the legacy generator is this module's subject

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import random
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from minitensor.envs.wrappers import wrappers_of

Result = TypeVar("Result")

_TRIAL_CALLS = 1000  # to reset() and step()
_CALLS_BETWEEN_CHECKS = 500
_GENERATORS = [cast(Any, function).__self__ for function in (np.random.rand, random.random)]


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


def _names_a_generator(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    """Whether the code loads a function such as `np.random.rand` or `random.choice`, under any name."""
    loaded: Any = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            loaded = namespace.get(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and inspect.ismodule(loaded):
            loaded = vars(loaded).get(instruction.argval)
        else:
            loaded = None
        if inspect.isroutine(loaded) and id(getattr(loaded, "__self__", None)) in map(id, _GENERATORS):
            return True
    nested = [constant for constant in code.co_consts if inspect.iscode(constant)]
    return any(_names_a_generator(inner, namespace) for inner in nested)


@functools.cache
def _may_draw(kind: type) -> bool:
    """Reading its methods finds draws that are too rare for a trial. Gymnasium's own classes make none."""
    if kind.__module__.startswith(("gymnasium.", "gymnasium_robotics.")):
        return False
    methods = [
        member for name, member in vars(kind).items() if inspect.isfunction(member) and name != "__init__"
    ]
    return any(_names_a_generator(method.__code__, method.__globals__) for method in methods)


class Usage:
    """What is known of whether an environment draws from the global generators. Its copies share this."""

    def __init__(self, env: Any) -> None:
        layers = [*wrappers_of(env), env.unwrapped]
        self.draws = any(_may_draw(kind) for layer in layers for kind in type(layer).__mro__)
        self.calls_to_skip = 0  # that need no swap, before the next check
        self._trial_calls_left = _TRIAL_CALLS
        self._state_after_trial: GlobalState | None = None
        self._may_have_missed_draws = False

    def needs_swap(self) -> bool:
        if self.draws or self._trial_calls_left:
            return True
        if GlobalState.current() == self._state_after_trial:
            self.calls_to_skip = _CALLS_BETWEEN_CHECKS
            return False
        # Either the environment or the caller has drawn. Another trial tells which.
        self._trial_calls_left = _TRIAL_CALLS
        self._may_have_missed_draws = True
        return True

    def note_call(self, has_drawn: bool) -> None:
        if self.draws:
            return
        self.draws = has_drawn
        self._trial_calls_left -= 1
        if not self._trial_calls_left:
            self._state_after_trial = GlobalState.current()
        if has_drawn and self._may_have_missed_draws:
            warnings.warn(
                "the environment began to draw from np.random or random late in the run, so the seed may not "
                "have decided its first draws. Draw from self.np_random instead",
                stacklevel=2,
            )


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
        self._seed = seed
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
        usage.note_call(has_drawn=self._state != before)
        return result
