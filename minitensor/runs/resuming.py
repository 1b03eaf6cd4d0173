"""Resuming a run: the settings that it takes from its checkpoint, and the changes that are refused."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from minitensor import state
from minitensor.envs.make import AnyEnv, is_address
from minitensor.processes.ranks import Ranks
from minitensor.runs import checkpoint, migrations
from minitensor.runs.checkpoint import Identity, as_json
from minitensor.runs.folder import SETTINGS_FILE
from minitensor.runs.settings_file import CUSTOM_NETWORKS
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations

# These change nothing that an agent sees. The time limit is compared by its value.
_PASSIVE_WRAPPERS = (
    "PassiveEnvChecker",
    "OrderEnforcing",
    "TimeLimit",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "HumanRendering",
)
_LONGEST_SHOWN = 200  # characters of one value in a message


def saved_settings(out: state.PathLike | None, ranks: Ranks) -> dict[str, Any]:
    """Those of the run in `out`, or none if it is a new one. Only rank 0 needs to have the folder."""
    settings = {}
    if out is not None and ranks.rank == 0:
        settings = checkpoint.read_settings(Path(out))
    return dict(ranks.broadcast(settings))


def describe_spaces(observation_space: Any, action_space: Any) -> dict[str, Any]:
    return {
        "observations": Observations.of(observation_space).describe(),
        "actions": actions_of(action_space).describe(),
        "observation bounds": sorted(_bounds(observation_space, "observation")),
    }


def _bounds(space: Any, name: str) -> Iterator[str]:
    """Each Box's range, and a checksum in place of its bounds, which may be as large as an image."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.items() if isinstance(space, gymnasium.spaces.Dict) else enumerate(space)
        for key, part in parts:
            yield from _bounds(part, f"{name}[{key!r}]")
    elif isinstance(space, gymnasium.spaces.Box) and space.low.size:
        bounds = np.array([space.low, space.high], "<f8")
        yield f"{name} in [{bounds.min():g}, {bounds.max():g}], checksum {zlib.crc32(bounds.tobytes()):08x}"


def describe_spec(env: AnyEnv, single: AnyEnv) -> dict[str, Any] | None:
    """The arguments and wrappers of an environment, of which `single` is one copy. A server's are unknown."""
    if type(single.unwrapped).__module__.startswith("minitensor.envs.remote"):
        return None
    description: dict[str, Any] = {"wrappers": _wrappers(single)}
    if env is not single:
        description["wrappers"] += _wrappers(env)
    spec = single.spec
    if spec is None:
        return description
    description["max_episode_steps"] = spec.max_episode_steps
    description |= {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    for wrapper in spec.additional_wrappers:
        if wrapper.name not in _PASSIVE_WRAPPERS:
            description.setdefault(f"arguments of {wrapper.name}", []).append(wrapper.kwargs)
    return description


def _wrappers(env: Any) -> list[str]:
    names = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        names.append(type(env).__name__)
        env = env.env
    return [name for name in reversed(names) if name not in _PASSIVE_WRAPPERS]


def check_same_run(
    folder: Path, saved: Identity, now: Identity, defaults: Mapping[str, Any], free: Collection[str]
) -> None:
    """Refuse other settings than the run's own, except the `free` ones, and refuse another environment.

    `defaults` has the default of each of the agent's settings, for those that are newer than the run.
    """
    now = Identity(*as_json(now))
    settings = saved.settings | as_json(migrations.lacking_settings(saved.settings, defaults))
    ignored = set(free)
    # A server may move, and an environment made in Python has no name.
    names = settings.get("env_id"), now.settings["env_id"]
    if not all(names) or any(map(is_address, names)):
        ignored.add("env_id")
    if CUSTOM_NETWORKS not in settings:  # format 1 did not say, so the weights' shapes decide
        ignored.add(CUSTOM_NETWORKS)
    if settings.get("algo") != now.settings["algo"]:  # the other differences follow from this one
        ignored = {*settings, *now.settings} - {"algo"}

    if changes := changes_between(settings, now.settings, ignored):
        raise ValueError(
            f"{folder} holds a run with other settings: {changes}. "
            f"To go on with it, use --config {folder / SETTINGS_FILE}; to start anew, choose another folder"
        )
    changes = _changes_of_spaces(saved.spaces or {}, now.spaces or {})
    if not changes and saved.spec is not None and now.spec is not None:
        changes = changes_between(saved.spec, now.spec)
    if changes:
        raise ValueError(
            f"{folder} holds a run on another environment: {changes}. "
            "To go on with it, undo that change; to start anew, choose another folder"
        )


def _changes_of_spaces(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Only what the checkpoint describes is compared, since format 1 described less."""
    if not saved:
        return ""
    fields_before, fields_now = (
        {"the order of the observation's fields": [leaf["path"] for leaf in side["observations"]]}
        for side in (saved, now)
    )
    return changes_between(fields_before, fields_now) or changes_between(
        saved, now, ignored=now.keys() - saved.keys()
    )


def changes_between(saved: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()) -> str:
    def text(side: Mapping[str, Any], name: str) -> str:
        return json.dumps(side[name], sort_keys=True) if name in side else "not given"

    changes = []
    for name in {**saved, **now}:
        before = text(saved, name)
        after = text(now, name)
        # By value 2 equals 2.0, and by text a NaN equals itself.
        is_same = before == after or saved.get(name, ...) == now.get(name, ...)
        if not is_same and name not in ignored:
            changes.append(f"{name} was {before[:_LONGEST_SHOWN]}, now {after[:_LONGEST_SHOWN]}")
    return "; ".join(changes)
