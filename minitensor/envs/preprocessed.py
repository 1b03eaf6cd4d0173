"""Environments, and copies of them, whose images are preprocessed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from minitensor.envs import make
from minitensor.envs.copies import Copies, Info
from minitensor.envs.episodes import Transition
from minitensor.envs.preprocessing import ImageSteps, Preprocessing


class ObservationSteps:
    """Preprocessing for a whole observation space. What is not an image passes through."""

    def __init__(self, raw_space: Any, preprocessing: Preprocessing) -> None:
        self.space = raw_space
        self._image: ImageSteps | None = None
        self._parts: dict[Any, ObservationSteps] = {}  # of a Dict or a Tuple
        if isinstance(raw_space, spaces.Dict):
            self._parts = {key: ObservationSteps(part, preprocessing) for key, part in raw_space.items()}
            self.space = spaces.Dict([(key, part.space) for key, part in self._parts.items()])
        elif isinstance(raw_space, spaces.Tuple):
            self._parts = {at: ObservationSteps(part, preprocessing) for at, part in enumerate(raw_space)}
            self.space = spaces.Tuple([part.space for part in self._parts.values()])
        elif isinstance(raw_space, spaces.Box) and (image := ImageSteps.of(raw_space, preprocessing)):
            self._image = image
            self.space = spaces.Box(image.low, image.high, image.shape, image.dtype)
        self.has_images: bool = bool(self._image) or any(part.has_images for part in self._parts.values())

    def __call__(self, raw: Any, previous: Any = None) -> Any:
        """`previous` is what this gave one step earlier, or None as an episode begins."""
        if self._image:
            return self._image.start(raw) if previous is None else self._image.advance(previous, raw)
        if not self.has_images:
            return raw
        parts = {
            key: part(raw[key], None if previous is None else previous[key])
            for key, part in self._parts.items()
        }
        return parts if isinstance(self.space, spaces.Dict) else tuple(parts.values())


class PreprocessedEnv(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: make.Env, **settings: Any) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, **settings)
        super().__init__(env)
        self.preprocessing = Preprocessing(**settings)
        self.preprocess = ObservationSteps(env.observation_space, self.preprocessing)
        self.observation_space = self.preprocess.space
        self._latest: Any = None

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        raw, info = self.env.reset(**arguments)
        self._latest = self.preprocess(raw)
        return self._latest, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        raw, reward, terminated, truncated, info = self.env.step(action)
        self._latest = self.preprocess(raw, self._latest)
        return self._latest, reward, terminated, truncated, info


class PreprocessedVectorEnv(VectorWrapper):
    """It follows each copy's episodes, whichever way the vector environment resets itself."""

    def __init__(self, env: make.VectorEnv, preprocessing: Preprocessing) -> None:
        super().__init__(env)
        self.preprocessing = preprocessing
        self.preprocess = ObservationSteps(env.single_observation_space, preprocessing)
        self.single_observation_space = self.preprocess.space
        self.observation_space = batch_space(self.preprocess.space, env.num_envs)
        self._mode = make.autoreset_mode(env)
        self._latest: list[Any] = [None] * env.num_envs
        self._has_ended = np.zeros(env.num_envs, bool)

    def _batch(self) -> Any:
        space = self.single_observation_space
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, self._latest, batch)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        is_reset = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        batch, infos = self.env.reset(seed=seed, options=options)
        for index, raw in enumerate(iterate(self.env.observation_space, batch)):
            if is_reset[index]:
                self._latest[index] = self.preprocess(raw)
        self._has_ended &= ~is_reset
        return self._batch(), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        batch, rewards, terminated, truncated, infos = self.env.step(actions)
        ends = np.logical_or(terminated, truncated)
        begins = ends if self._mode is AutoresetMode.SAME_STEP else self._has_ended
        if "final_obs" in infos:
            finals = np.full(self.num_envs, None, object)
            for index in np.flatnonzero(ends).tolist():
                finals[index] = self.preprocess(infos["final_obs"][index], self._latest[index])
            infos = {**infos, "final_obs": finals}
        for index, raw in enumerate(iterate(self.env.observation_space, batch)):
            self._latest[index] = self.preprocess(raw, None if begins[index] else self._latest[index])
        self._has_ended = ends
        return self._batch(), rewards, terminated, truncated, infos


class PreprocessedCopies:
    def __init__(self, raw: Copies, preprocess: ObservationSteps) -> None:
        self._raw = raw
        self._preprocess = preprocess
        self.envs = raw.envs
        self.seeds_each_episode = raw.seeds_each_episode
        self.observations: list[Any] = [None] * len(raw.observations)

    @property
    def infos(self) -> Sequence[Info | None]:
        return self._raw.infos

    def reset(self, seeds: Mapping[int, int]) -> None:
        self._raw.reset(seeds)
        for index in seeds:
            self.observations[index] = self._preprocess(self._raw.observations[index])

    def step(self, actions: Sequence[Any]) -> list[Transition | None]:
        steps = list(self._raw.step(actions))
        for index, step in enumerate(steps):
            before = self.observations[index]
            after = self._preprocess(step.next_observation, before) if step else None
            # A vector environment may have begun the next episode by itself.
            raw = self._raw.observations[index]
            has_begun = step is None or raw is not step.next_observation
            self.observations[index] = self._preprocess(raw) if has_begun else after
            steps[index] = step and step._replace(observation=before, next_observation=after)
        return steps


def preprocessed(env: make.AnyEnv, preprocessing: Preprocessing) -> make.AnyEnv:
    wrapped: PreprocessedEnv | PreprocessedVectorEnv
    if make.is_vector(env):
        wrapped = PreprocessedVectorEnv(env, preprocessing)
    else:
        wrapped = PreprocessedEnv(env, **preprocessing.describe())  # type: ignore[arg-type]
    if not wrapped.preprocess.has_images:
        raise ValueError(
            f"image_size, grayscale and frame_stack are for images, and none is in {make.spaces(env)[0]}. "
            "If a Box there is one, set images=channels_first or channels_last"
        )
    return wrapped


def preprocessing_of(env: make.AnyEnv) -> Preprocessing:
    """What `Preprocessing.wrap` has done to it."""
    return env.preprocessing if isinstance(env, PreprocessedEnv | PreprocessedVectorEnv) else Preprocessing()
