"""A search space: the choices or the range of each setting that a search may change."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from minitensor import state
from minitensor.checks import real_number
from minitensor.config.hints import unknown_setting
from minitensor.config.parsing import parse_toml
from minitensor.rl.configuration import FREE, Plan
from minitensor.runs.settings_file import read_config

Space = dict[str, Any]  # by setting: a list of choices, or {"low": ..., "high": ..., "log": ...}

_FORMS = "a list of choices, as in [64, 128], or a range, as in {low = 1e-4, high = 1e-2, log = true}"


def default_space(plan: Plan) -> Space:
    """It leaves out the settings that the user gave."""
    tables = parse_toml(
        resources.files("minitensor.config").joinpath("search_spaces.toml").read_text("utf-8")
    )
    values = plan.all_values()
    space: Space = {}
    for name in plan.agent_class.preset_tables:
        space |= tables.get(name, {})
    space["decay_steps"] = [0, values["steps"]]
    return {name: extent for name, extent in space.items() if name in values and name not in plan.named}


def read_space(path: state.PathLike, plan: Plan) -> Space:
    """A user's own. A setting that the command fixes stays fixed."""
    space = read_config(path)
    try:
        for name, extent in space.items():
            _check(name, extent, plan)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path}: {error}") from None
    return space


def _check(name: str, extent: Any, plan: Plan) -> None:
    groups = [group for group in plan.groups() if name in group.names()]
    if not groups:
        raise unknown_setting(name, list(plan.all_values()))
    if name in (*FREE, "seed"):
        raise ValueError(f"{name} cannot be searched, since every trial needs the same")
    if isinstance(extent, list) and extent:
        tried = extent
    elif isinstance(extent, dict) and {"low", "high"} <= extent.keys() <= {"low", "high", "log"}:
        if not isinstance(extent.get("log", False), bool):
            raise TypeError(f"log must be true or false in the range of {name}")
        interval = "(0, inf)" if extent.get("log") else "(-inf, inf)"
        low, high = (
            real_number(f"the {end} end of {name}", extent[end], interval) for end in ("low", "high")
        )
        if low > high or type(getattr(groups[0], name)) in (str, tuple, bool):
            raise ValueError(f"{name} cannot range from {low:g} to {high:g}: give {_FORMS}")
        tried = [extent["low"], extent["high"]]
    else:
        raise TypeError(f"{name} must be {_FORMS}; got {extent!r}")
    for value in tried:
        groups[0].check_each({name: value})


def suggested(trial: Any, space: Space, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The values of an Optuna trial."""
    values = {}
    for name, extent in space.items():
        if isinstance(extent, list):  # as JSON, since Optuna's choices cannot be lists
            values[name] = json.loads(trial.suggest_categorical(name, list(map(json.dumps, extent))))
        elif type(defaults[name]) is int:
            low, high = int(extent["low"]), int(extent["high"])
            values[name] = trial.suggest_int(name, low, high, log=extent.get("log", False))
        else:
            value = trial.suggest_float(name, extent["low"], extent["high"], log=extent.get("log", False))
            values[name] = value
    return values
