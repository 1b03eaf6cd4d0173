"""Named sets of settings.

In a preset's TOML file, ["PATTERNS"."AGENTS"] applies to the ids that match any of the patterns, for the
agents that it names, or for the family `off_policy` or `on_policy`; `with_demos` is for DDPG's family when it
has demonstrations. Later tables win. A preset that is made
for one agent names it in `algo`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from minitensor.checks import unknown
from minitensor.config.settings import parse_toml


@functools.cache
def _read(name: str) -> dict[str, Any]:
    files = {
        file.name[:-5]: file for file in resources.files(__name__).iterdir() if file.name.endswith(".toml")
    }
    if name not in files:
        raise unknown("preset", name, sorted(files))
    return parse_toml(files[name].read_text(encoding="utf-8"))


def algo_of_preset(name: str) -> str | None:
    return _read(name).get("algo")


def load_preset(name: str, env_id: str, agents: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pattern, tables in _read(name).items():
        matches = pattern != "algo" and any(fnmatchcase(env_id, one) for one in pattern.split())
        for agent in agents if matches else ():
            for names, table in tables.items():
                settings |= table if agent in names.split() else {}
    return settings
