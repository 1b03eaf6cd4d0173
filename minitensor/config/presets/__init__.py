"""Named sets of settings.

In a preset's TOML file, ["PATTERNS"."AGENTS"] applies to the ids that match any of the patterns, and to the
agents that have any of those names in their `preset_tables`: their own, or `off_policy` or `on_policy`. Later
tables win. A preset that is made for one agent names it in `algo`.

A name with a suffix applies only in some runs: `_under_apex` and the like, with that runner; `_in_games`,
on a PettingZoo environment; `_in_self_play`; `_with_images`; and `_with_demos`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from minitensor.checks import unknown
from minitensor.config.parsing import parse_toml


@functools.cache
def _read(name: str) -> dict[str, Any]:
    paths = resources.files(__name__).iterdir()
    files = {path.name.removesuffix(".toml"): path for path in paths if path.name.endswith(".toml")}
    if name not in files:
        raise unknown("preset", name, sorted(files))
    return parse_toml(files[name].read_text(encoding="utf-8"))


def algo_of_preset(name: str) -> str | None:
    return _read(name).get("algo")


def load_preset(name: str, env_id: str, agents: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for patterns, tables in _read(name).items():
        if patterns == "algo" or not any(fnmatchcase(env_id, pattern) for pattern in patterns.split()):
            continue
        for agent in agents:
            for names, table in tables.items():
                if agent in names.split():
                    settings |= table
    return settings
