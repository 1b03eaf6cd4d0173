"""Argument checks, and the wording that their errors share."""

from __future__ import annotations

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from typing import Any

_MOST_CHOICES_LISTED = 40


def unknown(kind: str, name: object, choices: Iterable[str], similarity: float = 0.5) -> ValueError:
    """The error for a name that is not among `choices`, with the nearest one that is similar enough."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    message = f"unknown {kind} {name!r}."
    for nearest in difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=similarity):
        message += f" Did you mean {by_lowercase[nearest]!r}?"
    if 0 < len(by_lowercase) <= _MOST_CHOICES_LISTED:
        message += f" Choose from: {', '.join(by_lowercase.values())}."
    return ValueError(message)


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return int(value)


def real_number(name: str, value: object, interval: str = "[0, inf)") -> float:
    """`value` as a float, if it lies in an interval written as in mathematics."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a floating-point number") from None
    low, high = (float(bound) for bound in interval[1:-1].split(","))
    on_open_end = (number == low and interval[0] == "(") or (number == high and interval[-1] == ")")
    if math.isnan(number) or not low <= number <= high or on_open_end:
        raise ValueError(f"{name} must lie in {interval}, got {value}")
    return number


def needs_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional module, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RuntimeError(
            f"{purpose} needs {module.partition('.')[0]} ({error}). "
            f"""In minitensor's folder, run pip install ".[{extra}]\""""
        ) from None
