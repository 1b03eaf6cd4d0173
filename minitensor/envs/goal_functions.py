"""An environment's `compute_reward` and `compute_terminated`, called so that they cannot change it.

Hindsight replay calls them on old steps, in the middle of a live episode, and some have side effects. AntMaze
v3's `compute_terminated` draws a new goal whenever it is shown a success. So they run on a scratch copy of
the environment, which copies each attribute when it is first read.
"""

from __future__ import annotations

import collections
import copy
import functools
import random
import types
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from minitensor.envs import make
from minitensor.envs.code_scan import package_of
from minitensor.envs.tripwire import GoalFunction

# Larger ones are taken for constant tables or logs, and are shared with the live environment.
_MOST_COPIED_ITEMS = 1000
_MOST_COPIED_BYTES = 2**20
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ORIGIN = "minitensor origin"  # in a scratch object's __dict__; no attribute can have this name


@functools.cache
def _scratch_class(kind: type) -> type:
    """A subclass whose instances begin with no attributes, and copy each from the original as it is read."""

    def get_attribute(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        own = object.__getattribute__(self, "__dict__")
        copier, original = own[_ORIGIN]
        for wanted in list(original) if name == "__dict__" else [name]:
            if wanted in original and wanted not in own:
                own[wanted] = copier.copy(original[wanted])
        return object.__getattribute__(self, name)

    # Discarding a scratch copy must not close the simulator that it shares with the original.
    members = {"__getattribute__": get_attribute, "__del__": lambda self: None, "__module__": kind.__module__}
    return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))


class _Copier:
    """Like `copy.deepcopy`, but lazy, and it shares other libraries' objects, such as connections."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages  # whose objects count as parts of the environment
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # in case it contains itself
            self._copies[id(value)] = self._new_copy(value)
        return self._copies[id(value)]

    def _new_copy(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, np.ndarray):
            return value.copy(order="K") if value.nbytes <= _MOST_COPIED_BYTES else value
        if isinstance(value, dict | list | tuple | set | collections.deque):
            return self._copy_container(value) if len(value) <= _MOST_COPIED_ITEMS else value
        if isinstance(value, types.SimpleNamespace):
            return types.SimpleNamespace(**self.copy(vars(value)))
        if isinstance(value, _GENERATORS) or type(value).__name__ in ("MjModel", "MjData"):
            return copy.deepcopy(value)
        if isinstance(value, gymnasium.Env) or package_of(type(value)) in self._packages:
            return self._copy_object(value)
        return value

    def _copy_container(self, container: Any) -> Any:
        if type(container) in (list, tuple, set):
            return type(container)(map(self.copy, container))
        duplicate = copy.copy(container)
        if isinstance(container, dict):
            duplicate.clear()
            for key, part in container.items():
                duplicate[self.copy(key)] = self.copy(part)
        return duplicate

    def _copy_object(self, original: Any) -> Any:
        kind: type = type(original)
        if any(vars(base).get("__slots__") for base in kind.__mro__):
            return copy.copy(original)
        try:
            attributes = vars(original)
            scratch: Any = object.__new__(_scratch_class(kind))
        except TypeError:  # an enum, or a class that is written in C
            return original
        object.__getattribute__(scratch, "__dict__")[_ORIGIN] = (self, attributes)
        return scratch


class _OnScratchCopy:
    """Calls a method on a new scratch copy each time, so it sees the environment as it now is."""

    def __init__(self, method: types.MethodType, packages: set[str]) -> None:
        self._method = method
        self._packages = packages

    def __call__(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        (answer,) = self.for_each([(achieved_goal, desired_goal, info)])
        return answer

    def for_each(self, calls: Sequence[Sequence[Any]]) -> list[Any]:
        """Many calls for the price of one copy."""
        method = _Copier(self._packages).copy(self._method)
        return [method(*arguments) for arguments in calls]


def goal_function(env: Any, name: str) -> GoalFunction | None:
    """The method of that name, from the outermost wrapper that has it, or None."""
    function: GoalFunction | None = make.method(env, name)
    if not isinstance(function, types.MethodType):  # such as a server's, whose environment is elsewhere
        return function
    packages = {package_of(type(function.__self__)), package_of(type(env.unwrapped))} - {"builtins"}
    return _OnScratchCopy(function, packages)


def goal_functions(env: Any) -> tuple[GoalFunction | None, GoalFunction | None]:
    return goal_function(env, "compute_reward"), goal_function(env, "compute_terminated")
