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
from minitensor.checks import needs_extra
from minitensor.spaces import history
from minitensor.spaces.actions import BoxActions, actions_of
from minitensor.spaces.observations import Observations
from minitensor.spaces.schema import UNKNOWN, Schema, Steps, concatenate


def minari_with_hdf5(purpose: str) -> Any:
    """Import Minari, and what its HDF5 storage needs. `purpose` goes into the error if one is missing."""
    if sys.version_info < (3, 11):
        raise RuntimeError(f"{purpose} needs Minari, which needs Python 3.11 or later; this is Python 3.10")
    needs_extra("h5py", "demos", purpose)
    needs_extra("PIL", "demos", purpose)
    return needs_extra("minari", "demos", purpose)


def folder_of(dataset: state.PathLike) -> Path:
    """A dataset's folder, given that folder, the `data` in it, or the id of one that Minari downloaded."""
    library = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    path = Path(dataset)
    alternative = path.parent if path.name == "data" else library / dataset
    for folder in (path, alternative):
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


def _check_spaces(name: state.PathLike, dataset: Any, schema: Schema) -> None:
    def text(observations: Observations, actions: Any) -> str:
        leaves = sorted(observations.leaves, key=lambda leaf: leaf.name)
        return f"{Observations(leaves).summary()}; {actions.summary()}"

    try:
        theirs = text(Observations.of(dataset.observation_space), actions_of(dataset.action_space))
    except (TypeError, ValueError):
        theirs = f"{dataset.observation_space}; {dataset.action_space}"
    ours = text(schema.observations, schema.actions)
    if theirs != ours:
        raise ValueError(
            f"the spaces of {name} do not match.\n"
            f"  The dataset has:     {theirs}\n  The environment has: {ours}"
        )


def _steps_of(episode: Mapping[str, Any], schema: Schema) -> Steps:
    observations = schema.observations.encode(episode["observations"])
    count = len(episode["rewards"])
    if len(observations) != count + 1 or len(episode["actions"]) != count:
        raise ValueError(
            f"it has {len(observations)} observations, {len(episode['actions'])} actions and {count} rewards"
        )
    layout = schema.observations
    if layout.additions.history > 1:
        history.fill_in(layout, observations)
    if layout.has_own_mask:
        observations[:, layout.mask] = layout.own_mask(episode["observations"])
    encoded = [schema.actions.encode(action) for action in episode["actions"]]
    actions = np.reshape(encoded, (count, schema.actions.width))

    steps = schema.allocate(count, make=np.zeros)
    steps["observation"] = observations[:-1]
    steps["next_observation"] = observations[1:]
    if images := schema.observations.images:
        pixels = images.encode(episode["observations"], (count + 1,))
        steps["pixels"] = pixels[:-1]
        steps["next_pixels"] = pixels[1:]
    steps["action"] = actions.clip(-1, 1) if isinstance(schema.actions, BoxActions) else actions
    steps["reward"] = np.reshape(episode["rewards"], count)
    steps["terminated"] = np.reshape(episode["terminations"], count)
    steps["truncated"] = np.reshape(episode["truncations"], count)
    steps["success"] = UNKNOWN
    steps["begins"][:1] = 1
    if not np.isfinite(steps["reward"]).all():
        raise ValueError("a reward is a NaN or an infinity")
    return steps


def read_steps(dataset: state.PathLike, schema: Schema) -> Steps:
    """Every episode's steps, one after another."""
    _metadata(dataset)  # refuse a damaged or unsafe dataset before Minari opens it
    minari = minari_with_hdf5("reading a dataset")
    try:
        found = minari.MinariDataset(folder_of(dataset) / "data")
    except ImportError as error:  # as for its other format, Arrow
        raise RuntimeError(f"cannot read {dataset}: {error}") from None
    except Exception as error:
        raise ValueError(f"the dataset {dataset} cannot be read: {error!r}") from None
    _check_spaces(dataset, found, schema)
    episodes = []
    try:
        for episode in found.storage.get_episodes(range(found.total_episodes)):
            episodes.append(_steps_of(episode, schema))
    except (OSError, LookupError, TypeError, ValueError, AssertionError) as error:
        raise ValueError(f"the dataset {dataset} is damaged, at episode {len(episodes)}: {error}") from None
    if not sum(map(len, episodes)):
        raise ValueError(f"the dataset {dataset} has no steps")
    return concatenate(episodes)
