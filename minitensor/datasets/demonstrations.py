"""Reading a Minari dataset as steps."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra
from minitensor.envs.steps import NOT_SAID, Columns
from minitensor.spaces.actions import BoxActions, actions_of
from minitensor.spaces.observations import Observations


def minari_with_hdf5(purpose: str) -> Any:
    if sys.version_info < (3, 11):
        raise RuntimeError(f"{purpose} needs Minari, which needs Python 3.11 or later; this is Python 3.10")
    return [needs_extra(module, "demos", purpose) for module in ("h5py", "PIL", "minari")][-1]


def folder_of(dataset: state.PathLike) -> Path:
    """A dataset's folder, the `data` in it, or the id of one that Minari has downloaded."""
    library = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    for folder in (
        Path(dataset),
        Path(dataset).parent if Path(dataset).name == "data" else library / dataset,
    ):
        if (folder / "data" / "metadata.json").is_file():
            return folder.resolve()
    raise FileNotFoundError(
        f"{dataset} is not a Minari dataset: there is no data/metadata.json in it, here or under {library}"
    )


def _metadata(dataset: state.PathLike) -> dict[str, Any]:
    try:
        found = dict(json.loads((folder_of(dataset) / "data" / "metadata.json").read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the dataset {dataset} is damaged: {error!r}") from None
    if not {"observation_space", "action_space"} <= found.keys():
        # Minari would find them by calling whatever function the file names.
        raise ValueError(
            f"the dataset {dataset} does not describe its spaces: save it again with a newer Minari"
        )
    return found


def recorded_on(dataset: state.PathLike) -> str:
    """The environment's id, or "" if it does not say."""
    try:
        return str(json.loads(_metadata(dataset)["env_spec"])["id"])
    except (KeyError, TypeError):
        return ""


def _check_spaces(name: state.PathLike, dataset: Any, columns: Columns) -> None:
    def text(observations: Observations, actions: Any) -> str:
        leaves = sorted(observations.leaves, key=lambda leaf: leaf.name)
        return f"{Observations(leaves).summary()}; {actions.summary()}"

    try:
        theirs = text(Observations.of(dataset.observation_space), actions_of(dataset.action_space))
    except (TypeError, ValueError):
        theirs = f"{dataset.observation_space}; {dataset.action_space}"
    if theirs != (ours := text(columns.observations, columns.actions)):
        raise ValueError(
            f"the spaces of {name} do not match.\n"
            f"  The dataset has:     {theirs}\n  The environment has: {ours}"
        )


def _rows(episode: Mapping[str, Any], columns: Columns) -> Array:
    states, count = columns.observations.encode(episode["observations"]), len(episode["rewards"])
    if len(states) != count + 1 or len(episode["actions"]) != count:
        raise ValueError(
            f"it has {len(states)} observations, {len(episode['actions'])} actions and {count} rewards"
        )
    rows = np.zeros((count, columns.width), np.float32)
    rows[:, columns.state], rows[:, columns.next_state] = states[:-1], states[1:]
    actions = np.reshape(
        [columns.actions.encode(action) for action in episode["actions"]], (count, columns.actions.width)
    )
    rows[:, columns.action] = actions.clip(-1, 1) if isinstance(columns.actions, BoxActions) else actions
    for column, name in enumerate(("rewards", "terminations", "truncations"), start=columns.reward):
        rows[:, column] = np.reshape(episode[name], count)
    if not np.isfinite(rows).all():
        raise ValueError("a reward is a NaN or an infinity")
    rows[:, columns.success], rows[:1, columns.begins] = NOT_SAID, 1
    return rows


def read_steps(dataset: state.PathLike, columns: Columns) -> Array:
    """Every episode's rows, one after another."""
    _metadata(dataset)
    minari, episodes = minari_with_hdf5("reading a dataset"), []
    try:
        found = minari.MinariDataset(folder_of(dataset) / "data")
    except ImportError as error:  # as for its other format, Arrow
        raise RuntimeError(f"cannot read {dataset}: {error}") from None
    except Exception as error:
        raise ValueError(f"the dataset {dataset} cannot be read: {error!r}") from None
    _check_spaces(dataset, found, columns)
    try:
        for episode in found.storage.get_episodes(range(found.total_episodes)):
            episodes.append(_rows(episode, columns))
    except (OSError, LookupError, TypeError, ValueError, AssertionError) as error:
        raise ValueError(f"the dataset {dataset} is damaged, at episode {len(episodes)}: {error}") from None
    if not sum(map(len, episodes)):
        raise ValueError(f"the dataset {dataset} has no steps")
    return np.concatenate(episodes)
