"""A Gymnasium vector environment as `Copies`, whichever way it resets itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from minitensor.envs.copies import Copies, SeparateCopies
from minitensor.envs.episodes import Transition, owned
from minitensor.envs.make import VectorEnv, is_vector
from minitensor.processes.plain_data import kept


def _info_of(infos: Any, at: int) -> dict[str, Any]:
    """Gymnasium gives an array for each key, and under `_key` the copies that have it."""
    if not isinstance(infos, Mapping):
        return dict(infos[at])  # from the DictInfoToList wrapper
    masks = {f"_{key}" for key in infos}
    return {
        key: _info_of(values, at) if isinstance(values, Mapping) else values[at]
        for key, values in infos.items()
        if key not in masks
        and (isinstance(values, Mapping) or np.ndim(values))
        and (f"_{key}" not in infos or infos[f"_{key}"][at])
    }


def as_copies(env: Any) -> Copies:
    if type(env) is SyncVectorEnv:
        return SeparateCopies(env.envs)
    return VectorCopies(env) if is_vector(env) else SeparateCopies([env])


class VectorCopies:
    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        # Gymnasium's own two share their metadata with every other environment of the class, so it may lie.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        if self._mode is AutoresetMode.NEXT_STEP and getattr(env.unwrapped, "shared_memory", None) is False:
            raise ValueError(
                "an AsyncVectorEnv without shared memory may reset a copy twice, and not say so: make it "
                "with shared_memory=True, or with another autoreset_mode"
            )
        # Ctrl-C in a terminal goes to a whole process group, and these must last until the checkpoint.
        for process in getattr(env.unwrapped, "processes", ()):
            with contextlib.suppress(OSError, AttributeError):  # only a forked process can be moved
                os.setpgid(process.pid, process.pid)
        self.seeds_each_episode = type(env) is AsyncVectorEnv  # others may refuse a reset_mask, or ignore it
        self.observations: list[Any] = [None] * env.num_envs
        self._resets_next = np.zeros(env.num_envs, bool)

    def _split(self, batch: Any) -> list[Any]:
        return [owned(observation) for observation in iterate(self._env.observation_space, batch)]

    def reset(self, seeds: Mapping[int, int]) -> None:
        copies = range(self._env.num_envs)
        seed: Any = [seeds.get(at) for at in copies] if self.seeds_each_episode else None
        if len(seeds) == len(copies):
            batch, _ = self._env.reset(seed=seed or seeds[0])
        elif self.seeds_each_episode or self._mode is AutoresetMode.DISABLED:
            batch, _ = self._env.reset(seed=seed, options={"reset_mask": np.isin(copies, list(seeds))})
        else:
            return  # it has reset itself, or will in its next step
        starts = self._split(batch)
        for at in seeds:
            self.observations[at], self._resets_next[at] = starts[at], False

    def step(self, actions: Sequence[Any]) -> list[Transition | None]:
        batch, rewards, terminated, truncated, infos = self._env.step(np.array(actions))
        ended = np.logical_or(terminated, truncated)
        before, self.observations = self.observations, self._split(batch)
        steps: list[Transition | None] = []
        for at, following in enumerate(self.observations):
            info = _info_of(infos, at)
            if ended[at] and self._mode is AutoresetMode.SAME_STEP:  # `following` begins the next episode
                if "final_obs" not in info:
                    raise ValueError(
                        'a vector environment that resets in the same step must give info["final_obs"]'
                    )
                following, info = owned(info["final_obs"]), info.get("final_info", {})
            outcome = float(rewards[at]), following, bool(terminated[at]), bool(truncated[at])
            step = Transition(before[at], actions[at], *outcome, owned(kept(info)))
            steps.append(None if self._resets_next[at] else step)
        self._resets_next = ended & (self._mode is AutoresetMode.NEXT_STEP)
        return steps
