"""Snapshots of the Python variables that a user's code can reach, to see what a call changes.

A recording holds tensor ops alone, and `predict` must leave nothing behind. Both need to know when a
function assigns to an attribute, an item, a closure variable or a global.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import operator
import random
import site
import sys
import sysconfig
import threading
import traceback
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from sys import _current_frames  # documented, despite its name
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

MAX_OBJECTS = 20_000  # in one snapshot, nearest first
MAX_ITEMS = 1_000  # of one container that are searched for further state
MAX_ARRAY_BYTES = 2**24  # a larger array's contents are not compared

MISSING: Any = object()  # the value of a variable that does not exist
PLAIN = (int, float, complex, str, bytes, np.generic, Enum)  # compared by value
_NAMESPACES = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_STREAMS = (np.random.Generator, np.random.RandomState, random.Random, Iterator)
_LAYER_CONTAINERS = ("minitensor.nn.sequential", "minitensor.nn.residual")
_CODE = (FunctionType, ModuleType, type, property)
_SETS_UP_OR_COMPARES = {"__init__", "__post_init__", "__setattr__", "__repr__", "__eq__", "__hash__"}
_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}


@functools.cache
def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return file.startswith(tuple(folders))


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's own: not Python's, not minitensor's and not an installed library's."""
    if module_name in (None, "__main__"):
        return True
    module = sys.modules.get(str(module_name))
    if module is None:  # code that was given to exec() or runpy
        return True
    file = vars(module).get("__file__")
    return file is not None and not _is_installed(file) and not f"{module_name}.".startswith("minitensor.")


def other_threads_may_write() -> bool:
    """Whether another thread is in the user's code or an agent's, and so may be what changed a variable."""
    frames = _current_frames()
    # This frame must not refer to itself: the cycle would keep its callers' tensors alive.
    del frames[threading.get_ident()]
    for top in frames.values():
        for frame, _ in traceback.walk_stack(top):
            name = frame.f_globals.get("__name__", "")
            # A library may run its code under a name that no module has, as a namedtuple's methods do.
            is_librarys = name.startswith("namedtuple_") or _is_installed(frame.f_code.co_filename)
            if name.startswith("minitensor.rl") or (is_users(name) and not is_librarys):
                return True
    return False


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, whether it keeps them in a dict or in slots."""
    attributes = dict(getattr(value, "__dict__", ()))
    for base in type(value).__mro__:
        if "__slots__" in vars(base) and is_users(base.__module__):
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                    attributes[name] = getattr(value, name)
    return attributes


def _position_of(stream: Any) -> str:
    """How far a random generator or an iterator has gone, as far as it tells."""
    if isinstance(stream, np.random.Generator):
        return repr(stream.bit_generator.state)
    if isinstance(stream, np.random.RandomState):
        state: Any = stream.get_state(legacy=False)
        return repr({name: np.asarray(part).tobytes() for name, part in state["state"].items()})
    if isinstance(stream, random.Random):
        return "" if isinstance(stream, random.SystemRandom) else str(hash(stream.getstate()))
    if isinstance(stream, GeneratorType) and (frame := stream.gi_frame):
        return repr([frame.f_lasti, *map(id, frame.f_locals.values())])
    return repr(stream) if isinstance(stream, itertools.count) else str(operator.length_hint(stream))


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
    return names


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, PLAIN) and bool(old == new))


class Holder:
    """Something with variables in it, and their values when it was made. This class holds attributes."""

    def __init__(self, name: str, target: Any, only: Collection[str] | None = None) -> None:
        self.name = name
        self.target = target
        self.only = only
        self.values = self.read()

    @property
    def has_data(self) -> bool:
        """False for a class, a function or a module's globals that hold nothing but code."""
        is_code = isinstance(self, _Globals) or isinstance(self.target, _CODE)
        return not is_code or not all(isinstance(value, _CODE) for value in self.values.values())

    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        return self._chosen(attributes_of(self.target))

    def _chosen(self, variables: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in variables.items()
            if (self.only is None or name in self.only) and not name.startswith("__")
        }

    def name_of(self, key: Any) -> str:
        """A variable as the user would write it."""
        return f"{self.name}.{key}"

    def restore(self, key: Any) -> None:
        """Give a variable its old value."""
        owner: Any = type if isinstance(self.target, type) else object  # past any custom __setattr__
        if key in self.values:
            owner.__setattr__(self.target, key, self.values[key])
        else:
            owner.__delattr__(self.target, key)

    def changes(self) -> list[Change]:
        """The variables that have been assigned, added or removed since."""
        now = self.read()
        pairs = ((key, self.values.get(key, MISSING), now.get(key, MISSING)) for key in self.values | now)
        return [Change(self, key, old, new) for key, old, new in pairs if not _is_same(old, new)]


class _Dict(Holder):
    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        return dict(self.target)

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key!r}]" if isinstance(key, PLAIN) else f"{self.name}[...]"

    def restore(self, key: Any) -> None:
        """Give a variable its old value, where that is possible."""
        if key in self.values:
            self.target[key] = self.values[key]
        else:
            del self.target[key]


class _Globals(_Dict):
    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        return self._chosen(dict(self.target))

    def name_of(self, key: Any) -> str:
        return str(key)


class _Collection(_Dict):
    """A list, a deque or a set."""

    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        return dict(enumerate(list(self.target)))

    def restore(self, key: Any) -> None:
        """Give a variable its old value, where that is possible."""
        self.target.clear()
        refill = self.target.update if isinstance(self.target, set) else self.target.extend
        refill(self.values.values())


class _Cell(Holder):
    """A variable of an enclosing function."""

    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        try:
            return {"cell_contents": self.target.cell_contents}
        except ValueError:  # it has not been assigned yet
            return {}

    def name_of(self, key: Any) -> str:
        return self.name


class _Array(_Cell):
    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        return {"bytes": np.asarray(self.target).tobytes()}

    def restore(self, key: Any) -> None:
        """Give a variable its old value, where that is possible."""
        array = np.asarray(self.target)
        array[...] = np.frombuffer(self.values[key], array.dtype).reshape(array.shape)


class Stream(_Cell):
    """A random generator or an iterator. It can be seen to move, but is never moved back."""

    def read(self) -> dict[Any, Any]:
        """The variables as they are now."""
        return {"position": _position_of(self.target)}

    def restore(self, key: Any) -> None:
        """Give a variable its old value, where that is possible."""


class Change(NamedTuple):
    """One variable that differs from its snapshot."""

    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        """The variable as the user would write it."""
        return self.holder.name_of(self.key)


class Snapshot:
    """The variables that can be reached from `roots`, by name, through the user's objects and code.

    `only` limits it to attributes of those names. Without `follow_code`, it leaves out functions' closures
    and globals, and classes. `package` counts as the user's even if it is installed.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        *,
        only: Collection[str] | None = None,
        follow_code: bool = True,
        package: str = "",
    ) -> None:
        self.holders: list[Holder] = []
        self._only = only
        self._follows_code = follow_code
        self._package = package
        self._functions: list[FunctionType] = []
        self._methods: set[FunctionType] = set()
        seen: dict[int, Any] = {}
        queue = deque(roots)
        while queue and len(seen) < MAX_OBJECTS:
            name, value = queue.popleft()
            if value is not None and not isinstance(value, PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                queue.extend(itertools.islice(self._visit(name, value), MAX_ITEMS))

    def changes(self) -> list[Change]:
        """The variables that differ from when the snapshot was taken, each once."""
        changes = (change for holder in self.holders for change in holder.changes())
        return list({(id(change.holder.target), change.key): change for change in changes}.values())

    def restore(self) -> None:
        """Give every variable its old value."""
        for change in self.changes():
            change.holder.restore(change.key)

    def names_in_use(self) -> set[str] | None:
        """The attributes that the code may read, or None if it may read any."""
        names = {"forward", "compute_gradient"}  # minitensor calls these
        waiting = self._functions
        while called := [f for f in waiting if f not in self._methods or f.__name__ in names]:
            waiting = [function for function in waiting if function not in called]
            for function in called:
                names |= names_in(function.__code__)
        return None if names & _READS_ANY_ATTRIBUTE else names

    def _is_users(self, module_name: str | None) -> bool:
        return is_users(module_name) or str(module_name).partition(".")[0] == self._package

    def _watch(self, holder: Holder) -> Iterator[tuple[str, Any]]:
        self.holders.append(holder)
        return ((holder.name_of(key), value) for key, value in holder.values.items())

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Note the variables in `value`, and give what it leads to."""
        kind = type(value)
        if isinstance(value, dict):
            yield from self._watch(_Dict(name, value))
        elif isinstance(value, list | deque | set):
            yield from self._watch(_Collection(name, value))
        elif isinstance(value, tuple | frozenset):
            yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
        elif isinstance(value, np.ndarray) or (kind.__module__ == "torch" and hasattr(value, "__array__")):
            self._watch_array(name, value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            is_own = self._is_users(type(value.__self__).__module__)
            yield "self" if is_own else name, value.__self__
            yield name, getattr(value, "__func__", None)
        elif isinstance(value, FunctionType | CellType | ModuleType | type):
            if self._follows_code:
                yield from self._visit_code(name, value)
        elif isinstance(value, functools.partial):
            yield from ((name, part) for part in (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, property):
            yield name, value.fget
        elif isinstance(value, staticmethod | classmethod) or kind.__module__ == "minitensor.capture":
            yield name, getattr(value, "__wrapped__", None)
        elif isinstance(value, _NAMESPACES):
            yield from self._watch(Holder(name, value))
        elif self._is_users(kind.__module__):
            yield from self._watch(Holder(name, value, self._only))
            yield kind.__name__, kind
        elif isinstance(value, _STREAMS):
            self.holders.append(Stream(name, value))
        elif kind.__module__ in _LAYER_CONTAINERS:  # it may hold the user's layers
            yield from ((f"{name}[{at}]", layer) for at, layer in enumerate(value.layers))
            yield f"{name}.shortcut", getattr(value, "shortcut", None)

    def _watch_array(self, name: str, value: Any) -> None:
        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):  # a PyTorch tensor on a GPU, or one that needs a gradient
            return
        if array.nbytes <= MAX_ARRAY_BYTES and not array.dtype.hasobject:
            self.holders.append(_Array(name, array))

    def _visit_code(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, CellType):
            yield from self._watch(_Cell(name, value))
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                yield from self._watch(Holder(name, value, self._only))
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                methods = list(_functions_of(value))
                self._methods.update(method for method in methods if not _is_operator(method))
                yield from self._watch(Holder(name, value, self._only))
                yield from ((name, method) for method in methods if _is_operator(method))
                yield from ((base.__name__, base) for base in value.__bases__)
        elif not self._is_users(value.__globals__.get("__name__")):
            yield name, getattr(value, "__wrapped__", None)  # a library's decorator
        else:
            self._functions.append(value)
            yield from self._watch(_Globals(name, value.__globals__, names_in(value.__code__)))
            yield from self._watch(Holder(name, value))
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                yield f"a default argument of {value.__name__}", default


def _is_operator(method: FunctionType) -> bool:
    """Whether code may call it without naming it, as `batch[0]` calls `__getitem__`."""
    return method.__name__.startswith("__") and method.__name__ not in _SETS_UP_OR_COMPARES


def _functions_of(kind: type) -> Iterator[FunctionType]:
    for member in vars(kind).values():
        function = getattr(member, "__wrapped__", member)
        if isinstance(function, FunctionType):
            yield function
