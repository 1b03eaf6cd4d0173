"""Reading an environment's bytecode for calls to `np.random` or `random`, however rarely it makes them."""

from __future__ import annotations

import dis
import functools
import inspect
import random
import types
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from minitensor.envs.wrappers import wrappers_of

# Functions such as np.random.rand are the bound methods of one hidden generator.
_GENERATOR_IDS = {id(cast(Any, function).__self__) for function in (np.random.rand, random.random)}
_LIBRARIES_THAT_NEVER_DRAW = {"gymnasium", "gymnasium_robotics", "minitensor", "builtins"}


def package_of(class_or_function: Any) -> str:
    return str(class_or_function.__module__).partition(".")[0]


def _loaded_by(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The globals that the code loads, and the members of modules that it reaches through them."""
    loaded = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            loaded = namespace.get(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and inspect.ismodule(loaded):
            loaded = vars(loaded).get(instruction.argval)
        else:
            loaded = None
        yield loaded
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _loaded_by(inner, namespace)


def _methods_of(kind: type) -> Iterator[Any]:
    """`__init__` is left out, since it has run already."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if name != "__init__":
                yield member.__func__ if isinstance(member, staticmethod | classmethod) else member


@functools.lru_cache(maxsize=256)
def _reaches_a_generator(start: Any, packages: frozenset[str]) -> bool:
    """Follows a class or a function to those that it names, as far as they are defined in `packages`."""
    pending = [start]
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if inspect.isclass(value) and package_of(value) in packages:
            pending.extend(_methods_of(value))
        elif inspect.isfunction(value) and package_of(value) in packages:
            pending.extend(_loaded_by(value.__code__, value.__globals__))
        elif inspect.isroutine(value) and id(getattr(value, "__self__", None)) in _GENERATOR_IDS:
            return True
    return False


def names_a_global_generator(env: Any) -> bool:
    """Whether the code of the environment, of its wrappers or of the objects that they hold does."""
    layers = [*wrappers_of(env), env.unwrapped]
    attributes = [value for layer in layers for value in vars(layer).values()]
    functions = [value for value in attributes if inspect.isfunction(value)]
    classes = [base for layer in layers for base in type(layer).__mro__]
    packages = frozenset(map(package_of, [*classes, *functions])) - _LIBRARIES_THAT_NEVER_DRAW
    starts = {*classes, *functions, *map(type, attributes)}
    return any(_reaches_a_generator(start, packages) for start in starts if package_of(start) in packages)
