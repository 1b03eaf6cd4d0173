"""Typed, range-checked groups of settings, and their text forms."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from minitensor.checks import real_number, unknown, whole_number

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Value = TypeVar("Value")
Self = TypeVar("Self", bound="Settings")


def setting(default: Value, meaning: str, allowed: str | int | Sequence[str] | None = None) -> Value:
    """A field of the default's type. `allowed` is a float's interval, an int's least value, or words."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "allowed": allowed})


def defaults(**values: Any) -> Callable[[type[Self]], type[Self]]:
    """Goes under `@dataclass`, to give inherited settings other defaults."""

    def apply(group: type[Self]) -> type[Self]:
        annotations = dict(inspect.get_annotations(group))
        for name, value in values.items():
            inherited = group.__dataclass_fields__[name]
            annotations[name] = inherited.type
            setattr(group, name, dataclasses.field(default=value, metadata=inherited.metadata))
        group.__annotations__ = annotations
        return group

    return apply


def whole_setting(name: str, value: Any, least: int) -> int:
    return whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, least)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    name, kind, allowed = field.name, type(field.default), field.metadata["allowed"]
    if kind is float:
        return real_number(name, value, allowed)
    if kind is int:
        return whole_setting(name, value, allowed)
    if kind is tuple:
        items = [value] if isinstance(value, numbers.Number) else value
        if isinstance(items, str) or not isinstance(items, Iterable):
            raise TypeError(f"{name} must be a list of whole numbers, such as [64, 64]; got {value!r}")
        return tuple(whole_setting(name, item, allowed) for item in items)
    if kind is str and value not in allowed:
        raise unknown(f"value for {name}:", value, allowed)
    if kind is bool and not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return value


@dataclasses.dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def check_each(cls, values: Mapping[str, Any]) -> None:
        """Those of `values` that belong to this group, one by one."""
        for field in dataclasses.fields(cls):
            if field.name in values:
                _checked(field, values[field.name])

    @classmethod
    def among(cls: type[Self], values: Mapping[str, Any]) -> Self:
        """From those of `values` that belong to this group."""
        return cls(**{name: values[name] for name in cls.names() if name in values})


def check_names(values: Iterable[str], *groups: type[Settings]) -> None:
    known = [name for group in groups for name in group.names()]
    for name in values:
        if name not in known:
            raise unknown("setting", name, known)


def parse_toml(text: str) -> dict[str, Any]:
    parsed: dict[str, Any] = tomllib.loads(text)
    return parsed


def parse_value(text: str) -> Any:
    """A value from the command line: TOML, with or without a list's brackets, or else a word."""
    text = text.strip()
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    for form in (text, f"[{text.strip('()')}]") if "," in text else (text,):
        try:
            return parse_toml(f"value = {form}")["value"]
        except ValueError:
            continue
    try:
        return float(text)  # forms such as .5 and 1. are not TOML
    except ValueError:
        return text
