"""A served environment, as a Gymnasium one and as a batch of copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from minitensor.envs.episodes import Transition
from minitensor.envs.remote.connection import Connection
from minitensor.envs.remote.wire import space_described


class _GoalFunction:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name

    def __call__(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.for_each([[achieved_goal, desired_goal, info]])[0]

    def for_each(self, calls: list[list[Any]]) -> list[Any]:
        """Many calls in one round trip."""
        answers: list[Any] = self._connection.call("goals", self._name, calls)
        return answers


class RemoteEnv(gymnasium.Env[Any, Any]):
    """The environment that `minitensor serve` hosts at `address`, ws://HOST:PORT/ENV.

    The `token` is by default MINITENSOR_TOKEN. If the server goes away, or takes `timeout` seconds over an
    answer, `step` raises a ConnectionError, and `reset` waits up to `reconnect_seconds` for it to come back.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        timeout: float = 60.0,
        reconnect_seconds: float = 100.0,
        render_mode: str | None = None,
    ) -> None:
        self._connection = Connection(address, token, timeout, reconnect_seconds)
        found = self._connection.hello["env"]
        self.observation_space, self.action_space = map(space_described, found["spaces"])
        self.spec = EnvSpec("Remote", f"{__name__}:RemoteEnv", kwargs={"address": address})
        self.spec.id, self.spec.max_episode_steps = found["id"], found["time_limit"] or None
        drawing = self._connection.hello["render"]
        self.metadata = {"render_modes": ["rgb_array"] * bool(drawing), "render_fps": drawing or None}
        self.render_mode = render_mode
        if render_mode not in (None, *self.metadata["render_modes"]):
            self.close()
            raise ValueError(
                f"{address} cannot give render_mode={render_mode!r}. It draws frames if it was started with "
                "--set env.render_mode=rgb_array"
            )
        for name in ("compute_reward", "compute_terminated"):
            if name in found["goal_functions"]:
                setattr(self, name, _GoalFunction(self._connection, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, info = self._connection.call("reset", seed, options)
        self._connection.has_episodes = self._connection.warns = True
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._connection.call("step", action, goes_on=True)
        self._connection.warns = not (terminated or truncated)
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        return self._connection.call("render", goes_on=True) if self.render_mode else None

    def close(self) -> None:
        self._connection.close()


class RemoteCopies:
    """They have a line of their own, and take one round trip for a step of them all."""

    seeds_each_episode = True

    def __init__(self, env: RemoteEnv, count: int) -> None:
        self._connection = env._connection.another()
        self.observations: list[Any] = [None] * count
        try:
            self._connection.call("reset_copies", count, [])  # so that making them is not part of a step
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Mapping[int, int]) -> None:
        count, pairs = len(self.observations), list(map(list, seeds.items()))
        starts = self._connection.call("reset_copies", count, pairs, goes_on=len(seeds) < count)
        self._connection.has_episodes = True
        for at, observation in zip(seeds, starts, strict=True):
            self.observations[at] = observation

    def step(self, actions: Sequence[Any]) -> list[Transition]:
        outcomes = self._connection.call("step_copies", list(actions), goes_on=True)
        steps = [
            Transition(before, action, reward, following, *rest)
            for before, action, (following, reward, *rest) in zip(
                self.observations, actions, outcomes, strict=True
            )
        ]
        self.observations = [step.next_observation for step in steps]
        return steps

    def close(self) -> None:
        self._connection.close()
