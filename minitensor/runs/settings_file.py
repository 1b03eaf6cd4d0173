"""Settings in TOML files: a run's own, and those given with --config."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from minitensor import state
from minitensor.config.parsing import parse_settings
from minitensor.runs import migrations
from minitensor.runs.folder import SETTINGS_FILE

_MAX_BYTES = 4 * 2**20


def as_toml(settings: Mapping[str, Any]) -> str:
    """TOML has no None, so `env_none` lists the environment's arguments that are."""
    arguments = settings.get("env", {})
    given = {"env": {name: value for name, value in arguments.items() if value is not None}}
    nones = [name for name in arguments if name not in given["env"]]
    return tomli_w.dumps({**settings, **given, **({"env_none": nones} if nones else {})})


def can_be_saved(arguments: Mapping[str, Any]) -> bool:
    try:
        as_toml({"env": arguments})
    except TypeError:
        return False
    return True


def write_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    text = as_toml({"format": state.FORMAT_VERSION, **settings})
    state.write_atomically(folder / SETTINGS_FILE, lambda draft: draft.write_bytes(text.encode()))


def read_config(path: state.PathLike) -> dict[str, Any]:
    """Any settings file, as Windows editors and shells save it too. A run's folder stands for its own."""
    path = Path(path, SETTINGS_FILE) if Path(path).is_dir() else Path(path)
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path} is too large for a settings file: the limit is {_MAX_BYTES // 2**20} MiB")
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
        settings = parse_settings("\n".join(text.replace("\r\n", "\n").split("\r")))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8: save it in that encoding ({error})") from None
    except ValueError as error:
        raise ValueError(f'{path} is not valid TOML: {error}. Lines look like: her = "future"') from None
    version = settings.pop("format", state.FORMAT_VERSION)
    state.check_format(path, version)
    settings = migrations.settings(settings, version)
    if isinstance(settings.get("env_none"), list) and isinstance(settings.setdefault("env", {}), dict):
        settings["env"] |= dict.fromkeys(map(str, settings.pop("env_none")))
    return settings


def read_settings(folder: state.PathLike) -> dict[str, Any]:
    if not Path(folder, SETTINGS_FILE).is_file():
        raise FileNotFoundError(f"{folder} is not a run's folder: it has no {SETTINGS_FILE}")
    return read_config(folder)
