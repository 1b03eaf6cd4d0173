"""A Gymnasium vector environment as `Copies`, whichever way it resets itself."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from minitensor.envs.copies import Copies, Info, SeparateCopies
from minitensor.envs.episodes import Transition, owned
from minitensor.envs.global_random import PrivateGenerators, usage_of
from minitensor.envs.make import VectorEnv, autoreset_mode, is_vector
from minitensor.envs.preprocessed import PreprocessedCopies, PreprocessedVectorEnv
from minitensor.processes.plain_data import kept


def _info_of(infos: Any, index: int) -> dict[str, Any]:
    """One copy's info. Gymnasium gives an array for each key, and under `_key` the copies that have it."""
    if not isinstance(infos, Mapping):
        return dict(infos[index])  # from the DictInfoToList wrapper
    masks = {f"_{key}" for key in infos}
    info = {}
    for key, values in infos.items():
        if key in masks:
            continue
        if f"_{key}" in infos and not infos[f"_{key}"][index]:
            continue
        if isinstance(values, Mapping):
            info[key] = _info_of(values, index)
        elif np.ndim(values):
            info[key] = values[index]
    return info


def _stacked(actions: Sequence[Any]) -> Any:
    """Each copy's action, as one action whose arrays have a row for each copy."""
    if isinstance(actions[0], dict):
        return {key: _stacked([action[key] for action in actions]) for key in actions[0]}
    if isinstance(actions[0], tuple):
        return tuple(map(_stacked, zip(*actions, strict=True)))
    return np.array(actions)


def as_copies(env: Any) -> Copies:
    if isinstance(env, PreprocessedVectorEnv):  # what lies beneath may be able to seed each episode
        return PreprocessedCopies(as_copies(env.env), env.preprocess)
    if type(env) is SyncVectorEnv:
        return SeparateCopies(env.envs)
    return VectorCopies(env) if is_vector(env) else SeparateCopies([env])


class VectorCopies:
    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self.envs: Sequence[Any] = [env]
        self._mode = autoreset_mode(env)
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
        self.infos: list[Info | None] = [{} for _ in range(env.num_envs)]
        self._resets_next = np.zeros(env.num_envs, bool)  # the copies whose next step only resets them
        self._generators = PrivateGenerators(usage_of(env))

    def _split(self, batch: Any) -> list[Any]:
        return [owned(observation) for observation in iterate(self._env.observation_space, batch)]

    def reset(self, seeds: Mapping[int, int]) -> None:
        copies = range(self._env.num_envs)
        seed: Any = [seeds.get(index) for index in copies] if self.seeds_each_episode else None
        if len(seeds) == len(copies):
            self._generators.seed(seeds[0])
            reset = functools.partial(self._env.reset, seed=seed or seeds[0])
        elif self.seeds_each_episode or self._mode is AutoresetMode.DISABLED:
            options = {"reset_mask": np.isin(copies, list(seeds))}
            reset = functools.partial(self._env.reset, seed=seed, options=options)
        else:
            return  # it has reset itself, or will in its next step
        batch, infos = self._generators.call(reset)
        starts = self._split(batch)
        for index in seeds:
            self.observations[index] = starts[index]
            self.infos[index] = _info_of(infos, index)
            self._resets_next[index] = False

    def step(self, actions: Sequence[Any]) -> list[Transition | None]:
        batch, rewards, terminated, truncated, infos = self._generators.call(
            self._env.step, _stacked(actions)
        )
        ended = np.logical_or(terminated, truncated)
        previous = self.observations
        self.observations = self._split(batch)
        steps: list[Transition | None] = []
        for index, next_observation in enumerate(self.observations):
            info = _info_of(infos, index)
            only_resets_next = ended[index] and self._mode is AutoresetMode.NEXT_STEP
            self.infos[index] = None if only_resets_next else info
            if self._resets_next[index]:
                steps.append(None)
                continue
            if ended[index] and self._mode is AutoresetMode.SAME_STEP:
                # The observation begins the next episode, and this episode's last one is in the info.
                if "final_obs" not in info:
                    raise ValueError(
                        'a vector environment that resets in the same step must give info["final_obs"]'
                    )
                next_observation = owned(info["final_obs"])
                info = info.get("final_info", {})
            step = Transition(
                observation=previous[index],
                action=actions[index],
                reward=float(rewards[index]),
                next_observation=next_observation,
                terminated=bool(terminated[index]),
                truncated=bool(truncated[index]),
                info=owned(kept(info)),
            )
            steps.append(step)
        self._resets_next = ended & (self._mode is AutoresetMode.NEXT_STEP)
        return steps
