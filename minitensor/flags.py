"""Python values that choose among a captured function's recordings, such as a layer's mode.

A recording notes the flags that it read, and is replayed only while they have those values. If the function
sets a flag, each replay sets it too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# While it is set, every layer is in evaluation mode, and no mode can be changed.
predicting: ContextVar[bool] = ContextVar("inside predict", default=False)

_conditions: ContextVar[Conditions | None] = ContextVar("conditions", default=None)
_epoch = object()  # replaced whenever any flag changes


class Flag:
    """A value that every object has, kept in its `__dict__`."""

    def __init__(self, name: str, default: Any) -> None:
        self.key = f"__{name}__"  # python_state's snapshots skip such names
        self.default = default

    def peek(self, owner: object) -> Any:
        """The value, unknown to the recording in progress."""
        return owner.__dict__.get(self.key, self.default)

    def get(self, owner: object) -> Any:
        """The value. The recording in progress now depends on it."""
        value = owner.__dict__.get(self.key, self.default)
        if conditions := _conditions.get():
            conditions.needed.setdefault((self, id(owner)), (self, owner, value))
        return value

    def set(self, owner: object, value: Any) -> None:
        if self.get(owner) != value:
            owner.__dict__[self.key] = value
            note_change()


def note_change() -> None:
    """Make every recording look at its flags again."""
    global _epoch
    _epoch = object()


def note_container(container: list[Any] | dict[Any, Any]) -> None:
    """The recording in progress depends on what this list or dict holds."""
    conditions = _conditions.get()
    if conditions and not any(container is known for known in conditions.containers):
        conditions.containers.append(container)


class Conditions:
    """The flags and the containers that one recording depends on, and the flags that it leaves changed."""

    def __init__(self) -> None:
        self.needed: dict[tuple[Flag, int], tuple[Flag, object, Any]] = {}  # (flag, owner, value) for each
        self.changes: list[tuple[Flag, object, Any]] = []
        self.containers: list[Any] = []
        self.contents: list[Any] = []  # a copy of each container
        self._held_in: object = None

    def hold(self) -> bool:
        """Whether each flag and container is as the recording found it."""
        if self.containers != self.contents:
            return False
        epoch = _epoch
        if epoch is not self._held_in:
            if any(flag.peek(owner) != value for flag, owner, value in self.needed.values()):
                return False
            self._held_in = epoch
        return True

    def apply_changes(self) -> None:
        """Set the flags as the recorded function did."""
        for flag, owner, value in self.changes:
            flag.set(owner, value)


@contextmanager
def noting_conditions() -> Iterator[Conditions]:
    """Note the flags that a block uses. Those that it sets are put back, since recording runs nothing."""
    conditions = Conditions()
    token = _conditions.set(conditions)
    try:
        yield conditions
    finally:
        _conditions.reset(token)
        conditions.contents = [container.copy() for container in conditions.containers]
        for flag, owner, value in conditions.needed.values():
            if flag.peek(owner) != value:
                conditions.changes.append((flag, owner, flag.peek(owner)))
                flag.set(owner, value)
