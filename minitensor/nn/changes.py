"""Changes to a layer between calls, after which a captured function that uses it is recorded afresh."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from minitensor import flags, python_state, trees
from minitensor.backends import recording
from minitensor.parameter import Parameter

STRUCTURE = flags.Flag("structure", 0)  # counts the changes to which layers a layer holds
# What has been assigned since the layer was first recorded: a set of (name, value) pairs.
SETTINGS = flags.Flag("settings", frozenset())

_PLAIN = (int, float, str, type(None))


def is_layer(value: Any) -> bool:
    return hasattr(type(value), "named_members")


def watch(layer: Any) -> None:
    """The recording in progress holds only while the layer's parameters, settings and inner layers stay."""
    layer.__dict__.setdefault(SETTINGS.key, SETTINGS.default)
    SETTINGS.get(layer)
    STRUCTURE.get(layer)
    for value in layer.__dict__.values():
        if isinstance(value, list | tuple | dict):
            _watch_containers(value, set())


def _watch_containers(container: Any, seen: set[int]) -> list[Any]:
    """Watch the lists and dicts of layers in `container`, and return its items at every depth."""
    seen.add(id(container))
    items = []
    for item in trees.children(container):
        if not isinstance(item, list | tuple | dict):
            items.append(item)
        elif id(item) not in seen:
            items += _watch_containers(item, seen)
    # Containers are compared with ==, which for an array or a tensor compares elements.
    has_arrays = any(hasattr(type(item), "__array__") for item in items)
    if not isinstance(container, tuple) and not has_arrays and any(map(is_layer, items)):
        flags.note_container(container)
    return items


def note_new_structure(layer: Any) -> None:
    """Call it before changing which layers `layer` holds."""
    recording.refuse("change a network's layers", "a replay would not repeat that. Change them outside")
    STRUCTURE.set(layer, STRUCTURE.get(layer) + 1)


def note_assignment(layer: Any, name: str, value: Any) -> None:
    """Call it before assigning to an attribute, outside any pass and any recording."""
    old = layer.__dict__.get(name)
    if name in layer.__dict__ and _is_same(old, value):
        return
    if name in layer.__dict__ and (is_layer(old) or is_layer(value)):
        note_new_structure(layer)
    elif SETTINGS.key in layer.__dict__ and _is_setting(layer, name, old, value):
        settings = dict(SETTINGS.peek(layer))
        # A number that goes back to an earlier value finds that value's recording again.
        settings[name] = value if isinstance(value, _PLAIN) else object()
        SETTINGS.set(layer, frozenset(settings.items()))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(new, _PLAIN) and type(old) is type(new) and old == new)


def _is_setting(layer: Any, name: str, old: Any, new: Any) -> bool:
    """Whether the passes read it. A counter that they do not mention, or that `forward` keeps, is not one."""
    if isinstance(old, Parameter) or isinstance(new, Parameter):
        return True
    latest = layer.latest_forward_pass
    is_kept = latest is not None and name in latest.kept_names
    return name != "training" and not is_kept and name in names_in_passes(layer)


def names_in_passes(layer: Any) -> frozenset[str]:
    """The names that `forward` and `compute_gradient` mention, with the methods and properties they use."""
    return _names_in_passes(layer.__class__)


@functools.lru_cache(maxsize=256)
def _names_in_passes(kind: type) -> frozenset[str]:
    waiting = ["forward", "compute_gradient"]
    names: set[str] = set()
    for name in waiting:  # it grows as the search goes
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                new = python_state.names_in(inspect.unwrap(function).__code__) - names
                names |= new
                waiting += new
    return frozenset(names)
