"""Playing episodes into a Minari dataset."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from minitensor import state
from minitensor.checks import needs_extra, whole_number
from minitensor.datasets.demonstrations import minari_with_hdf5
from minitensor.envs import make
from minitensor.envs.episodes import LONGEST_UNLIMITED_EPISODE, Transition, training_seed
from minitensor.envs.outcome import Episode
from minitensor.envs.playing import play
from minitensor.policy.policy import Policy, check_fits
from minitensor.processes.stopping import deferred_signals
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations


def _stacked(space: Any, values: Sequence[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _stacked(part, [value[key] for value in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stacked(part, [value[at] for value in values]) for at, part in enumerate(space))
    return np.array(values, space.dtype)


def _infos(steps: Sequence[Transition]) -> dict[str, Any]:
    """The numbers that every step has. Minari wants a first entry for the reset, which is zeros here."""
    columns = {}
    for key in steps[0].info:
        with contextlib.suppress(KeyError, ValueError):
            values = np.array([step.info[key] for step in steps])
            if values.dtype.kind in "fiub" and values.size and re.fullmatch(r"[\w -]+", str(key)):
                columns[str(key)] = np.concatenate([np.zeros_like(values[:1]), values])
    return columns


def _check_keys(space: Any) -> None:
    """Minari names an HDF5 entry after each key of a Dict, and cannot read back every such name."""
    if isinstance(space, spaces.Tuple):
        for part in space:
            _check_keys(part)
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            if not isinstance(key, str) or key in ("", ".") or re.search(r"[/\x00\ud800-\udfff]", key):
                raise ValueError(
                    f"a Minari dataset cannot hold the observation's key {key!r}. Rename it: a key must be "
                    'text with no "/" or NUL in it, and neither empty nor "."'
                )
            _check_keys(part)


def _within(space: Any, action: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _within(part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_within(part, action[at]) for at, part in enumerate(space))
    if isinstance(space, spaces.Box):
        action = np.clip(action, space.low, space.high)
    return np.asarray(action, space.dtype)[()]


def _play_episode(env: make.Env, policy: Callable[..., Any], seed: int) -> tuple[Mapping[str, Any], Episode]:
    """The episode's arrays, under Minari's names, and its outcome."""
    observation_space, action_space = make.spaces(env)
    observations = Observations.of(observation_space)
    actions = actions_of(action_space)
    limit = max(make.time_limit(env), LONGEST_UNLIMITED_EPISODE)

    def act(observation: Any, **mask: Any) -> Any:
        """Checked, and clipped to the space, so that what is saved is what the environment did."""
        observations.encode_one(observation)
        action = policy(observation, **mask)
        actions.encode(action)
        return _within(action_space, action)

    vars(act)["uses_masks"] = getattr(policy, "uses_masks", False)
    if hasattr(policy, "reset"):
        policy.reset()
    steps = []
    for step, episode in play(env, act, seed):
        if episode.length == limit:
            steps.append(step._replace(truncated=True))
            break
        steps.append(step)
    seen = [steps[0].observation, *(step.next_observation for step in steps)]
    arrays = {
        "observations": _stacked(observation_space, seen),
        "actions": _stacked(action_space, [step.action for step in steps]),
        "rewards": np.array([step.reward for step in steps], np.float64),
        "terminations": np.array([step.terminated for step in steps]),
        "truncations": np.array([step.truncated for step in steps]),
        "infos": _infos(steps),
    }
    return arrays, episode


def _spec_of(env: make.Env) -> Any:
    """The environment's spec, if it has one that JSON can hold."""
    if env.spec is None:
        return None
    try:
        env.spec.to_json()
    except (TypeError, ValueError, AttributeError):  # it holds a function, or the like
        return None
    return env.spec


def record(
    env: make.Env, policy: Callable[[Any], Any], out: state.PathLike, episodes: int = 100, seed: int = 0
) -> list[Episode]:
    """Play `episodes` with `policy`, a function from an observation to an action, into the new folder `out`.

    If the policy has a `reset()`, that is called before each episode. Episodes are seeded as training's are,
    so evaluation never meets them. After Ctrl-C or an error, the dataset has those that were finished.
    """
    episodes = whole_number("episodes", episodes)
    seed = whole_number("seed", seed, 0)
    folder = Path(out).resolve()
    if not make.is_made(env) or make.is_vector(env) or not callable(policy):
        raise TypeError(f"record takes one Gymnasium environment and a function, got {env!r} and {policy!r}")
    _check_keys(env.observation_space)
    if isinstance(policy, Policy):
        check_fits(policy, *make.spaces(env))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{out} already exists: choose another folder, so that nothing is overwritten")
    minari = minari_with_hdf5("recording episodes")
    buffers = needs_extra("minari.data_collector", "demos", "recording episodes")
    name = re.sub(r"[^-\w]", "_", folder.name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(state.DRAFT_SUFFIX, f".{folder.name}.", folder.parent))
    played: list[Episode] = []
    with deferred_signals("stopping after this episode") as signals:
        try:
            storage = minari.dataset.minari_storage.MinariStorage.new(
                draft / "data", *make.spaces(env), _spec_of(env), jpeg_encoding=False
            )
            dataset_id = name if re.search(r".-v\d+$", name) else f"{name}-v0"
            storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
            while len(played) < episodes and not signals:
                episode_seed = training_seed(seed, len(played))
                arrays, episode = _play_episode(env, policy, episode_seed)
                storage.update_episodes([buffers.EpisodeBuffer(seed=episode_seed, **arrays)])
                played.append(episode)
        finally:
            if played:
                folder.mkdir(exist_ok=True)
                (draft / "data").rename(folder / "data")
            shutil.rmtree(draft)
    return played
