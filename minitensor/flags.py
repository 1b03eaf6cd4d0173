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
        value = self.peek(owner)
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


class Conditions:
    """The flags that one recording depends on, and those that it leaves changed."""

    def __init__(self) -> None:
        self.needed: dict[tuple[Flag, int], tuple[Flag, object, Any]] = {}  # (flag, owner, value) for each
        self.changes: list[tuple[Flag, object, Any]] = []
        self._held_in: object = None

    def hold(self) -> bool:
        """Whether each flag is as the recording found it."""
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
        for flag, owner, value in conditions.needed.values():
            if flag.peek(owner) != value:
                conditions.changes.append((flag, owner, flag.peek(owner)))
                flag.set(owner, value)
