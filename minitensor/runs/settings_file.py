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
from minitensor.runs.folder import CHECKPOINT_FILE, METRICS_FILE, POLICY_FILE, SETTINGS_FILE

CUSTOM_NETWORKS = "custom_networks"  # lists those that were given in Python, which a file cannot hold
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


def _file_at(path: state.PathLike) -> Path:
    return Path(path, SETTINGS_FILE) if Path(path).is_dir() else Path(path)


def read_config(path: state.PathLike) -> dict[str, Any]:
    return read_versioned(path)[0]


def read_versioned(path: state.PathLike) -> tuple[dict[str, Any], int | None]:
    """Any settings file, as Windows editors and shells save it too. A run's folder stands for its own.

    Also returns its format version, which only a file that a run wrote has.
    """
    path = _file_at(path)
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
    version = settings.pop("format", None)
    if version is not None:
        state.check_format(path, version)
        settings = migrations.settings(settings, version)
    if version == 1 and path.name == SETTINGS_FILE and (networks := migrations.custom_networks(path.parent)):
        settings[CUSTOM_NETWORKS] = networks
    if isinstance(settings.get("env_none"), list) and isinstance(settings.setdefault("env", {}), dict):
        settings["env"] |= dict.fromkeys(map(str, settings.pop("env_none")))
    return settings, version


def read_settings(folder: state.PathLike) -> dict[str, Any]:
    if not Path(folder, SETTINGS_FILE).is_file():
        raise FileNotFoundError(f"{folder} is not a run's folder: it has no {SETTINGS_FILE}")
    return read_config(folder)


def check_environment(path: state.PathLike, name: Any, arguments: Any, *, user_named_it: bool) -> None:
    """Refuse an environment, or `arguments` for it, that a stranger's settings file could do harm with."""
    from minitensor.envs import untrusted

    path = _file_at(path)
    if not isinstance(name, str) or not isinstance(arguments, Mapping):
        raise TypeError(f"{path}: env_id must be text in quotes, and env a table of its arguments")
    download = _folder_that_came_with(path)
    try:
        if not user_named_it:
            untrusted.check_name(name, download)
    except untrusted.UntrustedError as error:
        raise ValueError(
            f"{path} may not name the environment {name!r}: {error}. If you trust it, name it yourself: "
            "as ENV for train, and otherwise with --env"
        ) from None
    for key, value in arguments.items():
        try:
            untrusted.check_argument(value, name, download)
        except untrusted.UntrustedError as error:
            raise ValueError(
                f"{path} may not give the environment the argument {key!r} = {value!r}: {error}. "
                "If you trust it, give it yourself, with --set env.KEY=VALUE"
            ) from None


def check_agent(path: state.PathLike, algo: str) -> None:
    """Refuse a "module:Class" whose module a stranger's settings file could do harm by importing."""
    from minitensor.envs import untrusted

    if module_name := algo.rpartition(":")[0]:
        try:
            untrusted.check_module(module_name, _folder_that_came_with(_file_at(path)))
        except untrusted.UntrustedError as error:
            raise ValueError(
                f"a file may not name the agent {algo!r}: {error}. If you trust it, name it with --algo"
            ) from None


def check_teacher(path: state.PathLike, teacher: str) -> None:
    """A file may name a saved policy, which is data, or a function of the user's own."""
    from minitensor.envs import untrusted

    if ":" in teacher and not Path(teacher).exists():
        try:
            untrusted.check_own_function(teacher, _folder_that_came_with(_file_at(path)))
        except untrusted.UntrustedError as error:
            raise ValueError(
                f"a file may not name the teacher {teacher!r}: {error}. "
                "If you trust it, name it with --teacher"
            ) from None


def _folder_that_came_with(path: Path) -> Path | None:
    """A run's folder may be a download. Any other settings file lies among the user's own code."""
    folder = path.parent
    holds_run = any((folder / name).exists() for name in (POLICY_FILE, CHECKPOINT_FILE, METRICS_FILE))
    lies_elsewhere = folder.resolve() != Path.cwd().resolve()
    if path.name == SETTINGS_FILE and (holds_run or lies_elsewhere):
        return folder
    return None
