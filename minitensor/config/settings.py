"""Typed, range-checked groups of settings."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from minitensor.checks import real_number, unknown
from minitensor.config.hints import unknown_setting
from minitensor.config.parsing import whole_setting
from minitensor.config.schedule import checked_schedule, is_schedule

Value = TypeVar("Value")
Self = TypeVar("Self", bound="Settings")


Allowed = str | int | Sequence[str] | Callable[[str, Any], Any] | None


def setting(default: Value, meaning: str, allowed: Allowed = None, *, tunable: bool = False) -> Value:
    """A field of a settings dataclass, of the default's type: float, int, bool, str or a tuple of ints.

    `allowed` is a float's interval, such as "(0, 1]", an int's least value, or a string's choices. It may
    also be a function of (name, value) that checks and converts. A float that is `tunable` can follow a
    schedule or be changed during a run, so in recorded code it is a scalar tensor.
    """
    if tunable and type(default) is not float:
        raise TypeError(f"only a float setting can be tunable, and this one's default is {default!r}")
    metadata = {"meaning": meaning, "allowed": allowed, "tunable": tunable}
    return dataclasses.field(default=default, metadata=metadata)


def defaults(**values: Any) -> Callable[[type[Self]], type[Self]]:
    """Goes under `@dataclass`, to give inherited settings other defaults."""

    def apply(group: type[Self]) -> type[Self]:
        annotations = dict(inspect.get_annotations(group))
        fields: dict[str, Any] = {}
        for base in reversed(group.__mro__):
            fields |= vars(base).get("__dataclass_fields__", {})
        for name, value in values.items():
            inherited = fields[name]
            annotations[name] = inherited.type
            setattr(group, name, dataclasses.field(default=value, metadata=inherited.metadata))
        group.__annotations__ = annotations
        return group

    return apply


def _whole_numbers(name: str, value: Any, least: int) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.strip("[]()").split(",")
    elif isinstance(value, numbers.Number):
        value = [value]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of whole numbers, such as [64, 64]; got {value!r}")
    return tuple(whole_setting(name, item, least) for item in value)


def keys(name: str, value: Any) -> tuple[str, ...]:
    """For a setting that lists keys of a dict. Text is split at its commas."""
    if isinstance(value, str):
        value = [key.strip(" '\"") for key in value.strip("[]()").split(",") if key.strip()]
    elif isinstance(value, int):
        value = [value]
    is_list = isinstance(value, list | tuple) and all(type(key) in (str, int) for key in value)
    if not is_list or not all(str(key).isprintable() for key in value):
        raise TypeError(f'{name} must be a list of keys, such as ["speed"]; got {value!r}')
    return tuple(dict.fromkeys(map(str, value)))


def switch(on: str, *words: str) -> Callable[[str, Any], str]:
    """For a setting that is "off" or one of some words. It also takes false, and true for the word `on`."""

    def checked(name: str, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return on if value else "off"
        return _word(name, value, (*words, on, "off"))

    return checked


def _spelling(word: str) -> str:
    """What is left without case and separators, so that LeakyReLU and leaky-relu are leaky_relu."""
    return re.sub(r"[\s_-]", "", word).lower()


def _word(name: str, value: Any, words: Sequence[str]) -> str:
    if isinstance(value, str):
        matches = [word for word in words if _spelling(word) == _spelling(value)]
        if matches:
            return value if value in matches else matches[0]
    raise unknown(f"value for {name}:", value, words)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """The value in the type of the field's default, if it is one that the field allows."""
    name = field.name
    kind = type(field.default)
    allowed = field.metadata.get("allowed")
    if callable(allowed):
        return allowed(name, value)
    if field.metadata.get("tunable") and is_schedule(value):
        return checked_schedule(name, value, allowed or "(-inf, inf)")
    if kind is float:
        return real_number(name, value, allowed or "(-inf, inf)")
    if kind is int:
        return whole_setting(name, value, allowed or 0)
    if kind is tuple:
        return _whole_numbers(name, value, allowed or 0)
    if kind is str and allowed:
        return _word(name, value, allowed)
    if kind is bool and not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return value


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings. Each is checked, and converted to its type, when the group is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def check_each(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that belong to this group, each checked and in its own type."""
        fields = [field for field in dataclasses.fields(cls) if field.name in values]
        return {field.name: _checked(field, values[field.name]) for field in fields}

    @classmethod
    def among(cls: type[Self], values: Mapping[str, Any]) -> Self:
        """The group, made from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.names() if name in values})


def check_names(values: Iterable[str], *groups: type[Settings]) -> None:
    known = [name for group in groups for name in group.names()]
    for name in values:
        if name not in known:
            raise unknown_setting(name, known)
