"""A Stable-Baselines3 `VecEnv` as a Gymnasium vector environment. Stable-Baselines3 is never imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from minitensor.spaces.observations import is_a

_GOAL_FUNCTIONS = ("compute_reward", "compute_terminated")


def adapted(env: Any) -> Any:
    """Anything but a `VecEnv` is given back as it is."""
    if not is_a(env, "VecEnv"):
        return env
    if (
        type(env).__name__ == "DummyVecEnv"
    ):  # its copies can be stepped directly, with a seed for each episode
        return SyncVectorEnv([lambda copy=copy: copy for copy in env.envs])
    return VecEnvAdapter(env)


class VecEnvAdapter(VectorEnv[Any, Any, Any]):
    """A `VecEnv` resets a copy in the step that ends its episode, and puts the last observation in `info`."""

    def __init__(self, vec_env: Any) -> None:
        self.vec_env = vec_env
        self.num_envs = vec_env.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = vec_env.observation_space
        self.single_action_space = vec_env.action_space
        self.observation_space = batch_space(vec_env.observation_space, self.num_envs)
        self.action_space = batch_space(vec_env.action_space, self.num_envs)
        (self.spec,) = vec_env.get_attr("spec", [0])
        if vec_env.has_attr("action_masks"):
            self.action_masks = lambda: self.call("action_masks")
        for name in filter(vec_env.has_attr, _GOAL_FUNCTIONS):
            setattr(self, name, lambda *args, name=name: vec_env.env_method(name, *args, indices=[0])[0])

    def vec_wrappers(self) -> Iterator[Any]:
        """The `VecEnvWrapper`s, from the outermost one inwards."""
        layer = self.vec_env
        while is_a(layer, "VecEnvWrapper"):
            yield layer
            layer = layer.venv

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.vec_env.seed(seed)
        observations = self.vec_env.reset()
        return observations, self._batched(self.vec_env.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, dones, infos = self.vec_env.step(actions)
        truncated = dones & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        infos = [dict(info) for info in infos]
        for index in np.flatnonzero(dones).tolist():
            final = {"final_obs": infos[index].pop("terminal_observation"), "final_info": infos[index]}
            infos[index] = final | self.vec_env.unwrapped.reset_infos[index]
        return observations, rewards, dones & ~truncated, truncated, self._batched(infos)

    def _batched(self, infos: Any) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for index, info in enumerate(infos):
            batch = self._add_info(batch, info, index)
        return batch

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.vec_env.env_method(name, *args, **kwargs)

    def set_attr(self, name: str, values: list[Any]) -> None:
        """`VecEnv.set_attr` would set it on the outermost wrapper, where the environment never reads it."""
        for index, value in enumerate(values):
            self.vec_env.env_method("set_wrapper_attr", name, value, indices=[index])

    def close_extras(self, **kwargs: Any) -> None:
        self.vec_env.close()
