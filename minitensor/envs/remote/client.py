"""A served environment, as a Gymnasium environment and as a batch of copies."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition
from minitensor.envs.remote.connection import Connection
from minitensor.envs.remote.endpoint import Endpoint
from minitensor.envs.remote.wire import GOAL_FUNCTIONS, space_described
from minitensor.envs.symmetries import FetchMirror


class _GoalFunction:
    """The served environment's `compute_reward` or `compute_terminated`."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name

    def __call__(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.for_each([[achieved_goal, desired_goal, info]])[0]

    def for_each(self, calls: list[list[Any]]) -> list[Any]:
        """Many calls in one round trip."""
        answers: list[Any] = self._connection.call("goals", self._name, calls)
        return answers


class RemoteEnv(gymnasium.Env[Any, Any]):
    """The environment that `minitensor serve` hosts at `address`: ws://HOST:PORT/ENV, or wss:// for TLS.

    The `token` is by default MINITENSOR_TOKEN. `ca_file` holds the certificates that wss:// trusts, and is by
    default MINITENSOR_CA_FILE; with neither, the system's are trusted.

    If the server goes away, or takes `timeout` seconds over an answer, `step` raises a ConnectionError, and
    `reset` waits up to `reconnect_seconds` for it to come back.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        timeout: float = 60.0,
        reconnect_seconds: float = 100.0,
        render_mode: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.connection = Connection(Endpoint(address, token, ca_file), timeout, reconnect_seconds)
        served = self.connection.hello["env"]
        self.observation_space, self.action_space = map(space_described, served["spaces"])
        self.spec = EnvSpec("Remote", f"{__name__}:RemoteEnv", kwargs={"address": address})
        self.spec.id = served["id"]  # the constructor would refuse a name that is not a well-formed id
        self.spec.max_episode_steps = served["time_limit"] or None
        for name in GOAL_FUNCTIONS:
            if name in served["goal_functions"]:
                setattr(self, name, _GoalFunction(self.connection, name))
        mirrors = served.get("fetch_mirrors", ())
        self.symmetries = [FetchMirror(int(axis), float(plane)) for axis, plane in mirrors]

        render_fps = self.connection.hello["render"] or None
        render_modes = ["rgb_array"] if render_fps else []
        self.metadata = {"render_modes": render_modes, "render_fps": render_fps}
        self.render_mode = render_mode
        if render_mode is not None and render_mode not in render_modes:
            self.close()
            raise ValueError(
                f"{address} cannot give render_mode={render_mode!r}. It draws frames if it was started with "
                "--set env.render_mode=rgb_array"
            )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, info = self.connection.call("reset", seed, options)
        self.connection.has_episodes = True
        self.connection.episodes_are_over = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcome = self.connection.call("step", action, needs_episodes=True)
        observation, reward, terminated, truncated, info = outcome
        self.connection.episodes_are_over = terminated or truncated
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return self.connection.call("render", needs_episodes=True)

    def close(self) -> None:
        self.connection.close()


class RemoteCopies(Copies):
    """Copies of a served environment, on a connection of their own. One round trip steps them all."""

    seeds_each_episode = True

    def __init__(self, env: RemoteEnv, count: int) -> None:
        self._connection = env.connection.another()
        self.envs: Sequence[Any] = [env]
        self.observations: list[Any] = [None] * count
        try:
            self._connection.call("reset_copies", count, [])  # so that making them is not part of a step
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Mapping[int, int]) -> None:
        """`seeds` has a seed for the index of each copy to reset."""
        count = len(self.observations)
        pairs = [[index, seed] for index, seed in seeds.items()]
        others_continue = len(seeds) < count
        observations = self._connection.call("reset_copies", count, pairs, needs_episodes=others_continue)
        self._connection.has_episodes = True
        for index, observation in zip(seeds, observations, strict=True):
            self.observations[index] = observation

    def step(self, actions: Sequence[Any]) -> list[Transition]:
        outcomes = self._connection.call("step_copies", list(actions), needs_episodes=True)
        steps = []
        for observation, action, outcome in zip(self.observations, actions, outcomes, strict=True):
            next_observation, reward, terminated, truncated, info = outcome
            steps.append(
                Transition(observation, action, reward, next_observation, terminated, truncated, info)
            )
        self.observations = [step.next_observation for step in steps]
        return steps

    def close(self) -> None:
        self._connection.close()
