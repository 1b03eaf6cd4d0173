"""From text to values: TOML, values on the command line, and numbers as people type them."""

from __future__ import annotations

import re
import reprlib
import sys
from fractions import Fraction
from typing import Any

from minitensor.checks import whole_number

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_DEPTH = 100  # of lists and tables inside one another

_THREE_DECIMALS = re.compile(r"\+?[1-9]\d{0,2}\.\d{3}")  # 100.000
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’ \u00a0\u202f])\d{3}(?:\1\d{3})*")  # 1,000,000
_ABBREVIATED = re.compile(r"(\d+(?:\.\d+)?) ?([kKmM])")  # 1.5M
_MULTIPLIERS = {"k": 10**3, "m": 10**6}
_WORDS = {"true": True, "false": False, "none": None}

_KEY_PART = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MAX_DEPTH}}}", re.MULTILINE)


class _ThreeDecimals(float):
    """A number written like 100.000, whose point separates thousands in much of the world."""


def _marked_float(text: str) -> float:
    return _ThreeDecimals(text) if _THREE_DECIMALS.fullmatch(text) else float(text)


def whole_setting(name: str, value: Any, least: int) -> int:
    """A whole number, which may be written as 2e4, "20k" or "20,000"."""
    if isinstance(value, str):
        value = _number_in(value.strip())
    if isinstance(value, _ThreeDecimals):
        raise ValueError(
            f"{name}={value:.3f} is ambiguous: it could mean {value:g} or {round(value * 1000)}. "
            "Write the number without a separator"
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value, least)


def _number_in(text: str) -> int | float | str:
    """The number that the text stands for, or else the text."""
    if _THREE_DECIMALS.fullmatch(text):
        return _ThreeDecimals(text)
    if re.fullmatch(r"0|[1-9]\d*", text) or _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if match := _ABBREVIATED.fullmatch(text):
        number = Fraction(match[1]) * _MULTIPLIERS[match[2].lower()]
        if number.denominator == 1:
            return int(number)
    return text


def _depth(document: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = list(document.values())
    while containers := [value for value in level if isinstance(value, list | dict)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def parse_toml(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"lists or tables are nested more than {MAX_DEPTH} deep")
    if _DEEP_KEY.search(text):  # tomllib takes quadratic time and memory over a.b.c.d…
        raise too_deep
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    if _depth(document) > MAX_DEPTH:
        raise too_deep
    return document


def _quote_numbers(text: str) -> str:
    """TOML has no 100k or 100,000, so above the first table such values are put in quotes."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if line.lstrip().startswith("["):
            break
        key, _, value = line.partition("#")[0].partition("=")
        value = value.strip()
        is_number = _ABBREVIATED.fullmatch(value) or _GROUPED.fullmatch(value)
        if is_number and not _THREE_DECIMALS.fullmatch(value):
            lines[index] = f'{key}= "{value}"'
    return "\n".join(lines)


def parse_settings(text: str) -> dict[str, Any]:
    """A settings file. Its tables, which hold the environment's arguments, are plain TOML."""
    try:
        plain = parse_toml(text)
    except tomllib.TOMLDecodeError:
        text = _quote_numbers(text)
        plain = parse_toml(text)
    tables = {name: value for name, value in plain.items() if isinstance(value, dict)}
    marked: dict[str, Any] = tomllib.loads(text, parse_float=_marked_float)
    return marked | tables


def _toml_form(text: str) -> str | None:
    """The TOML line that assigns this value, where there is one. A list may lack its brackets."""
    forms = [text]
    if "," in text:
        forms.append(f"[{text.strip('()')}]")
    for form in forms:
        try:
            parse_toml(line := f"value = {form}")
        except tomllib.TOMLDecodeError:
            continue
        except ValueError as error:
            raise ValueError(f"cannot read {reprlib.repr(text)}: {error}") from None
        return line
    return None


def parse_value(text: str) -> Any:
    """A value from the command line: TOML, with or without a list's brackets, or else a word."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if line := _toml_form(text):
        return parse_toml(line)["value"]
    try:
        return float(text)  # forms such as .5 and 1. are not TOML
    except ValueError:
        return text


def parse_setting(text: str) -> Any:
    """As `parse_value`, but what only the setting's type can decide is left open."""
    text = text.strip()
    if "," in text and _GROUPED.fullmatch(text):
        return text  # 128,128 is one number for `steps`, and two for `hidden`
    if line := _toml_form(text):
        return parse_settings(line)["value"]
    return parse_value(text)
