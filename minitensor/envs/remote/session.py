"""One client's requests, answered in a process that has environments of its own."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Mapping
from typing import Any

from minitensor.checks import whole_number
from minitensor.envs import make
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition, take_step
from minitensor.envs.factory import EnvFactory
from minitensor.envs.global_random import PrivateGenerators, usage_of
from minitensor.envs.goal_functions import goal_function
from minitensor.envs.masks import mask_method
from minitensor.envs.remote import wire
from minitensor.envs.remote.channel import Channel
from minitensor.envs.symmetries import fetch_mirrors
from minitensor.envs.tripwire import reads_arguments
from minitensor.processes.plain_data import kept
from minitensor.spaces.observations import MASK_KEY

_DEFAULT_RENDER_FPS = 30
# The methods of _Session that a client may call.
_REQUESTS = ("reset", "step", "render", "reset_copies", "step_copies", "goals")


def description(env: make.Env) -> dict[str, Any]:
    """What must be the same when a client reconnects."""
    goal_functions = []
    if make.method(env, "compute_reward"):
        goal_functions.append("compute_reward")
    compute_terminated = goal_function(env, "compute_terminated")
    if compute_terminated and reads_arguments(compute_terminated):  # a constant is not worth a round trip
        goal_functions.append("compute_terminated")
    described: dict[str, Any] = {
        "id": make.id_of(env),
        "spaces": [wire.described(space) for space in make.spaces(env)],
        "time_limit": make.time_limit(env),
        "goal_functions": goal_functions,
    }
    if mirrors := fetch_mirrors(env):
        described["fetch_mirrors"] = [[mirror.axis, mirror.plane] for mirror in mirrors]
    return described


def _render_fps(env: make.Env, arguments: Mapping[str, Any]) -> Any:
    """Frames a second, or False if the environment draws none."""
    if arguments.get("render_mode", env.render_mode) != "rgb_array":
        return False
    return env.metadata.get("render_fps") or _DEFAULT_RENDER_FPS


def _outcome(step: Transition) -> list[Any]:
    return [step.next_observation, step.reward, step.terminated, step.truncated, step.info]


class _Session:
    """A client's environment, and the copies of it that the client asks for. `stack` closes the copies."""

    def __init__(self, factory: EnvFactory, most_copies: int, stack: contextlib.ExitStack) -> None:
        self._factory = factory
        self._most_copies = most_copies
        self._stack = stack
        self._env: Any = factory.env
        self._mask_method = mask_method(factory.env)
        self._copies: Copies | None = None
        self._generators = PrivateGenerators(usage_of(factory.env))
        self._generators.seed(secrets.randbits(32))  # for a client that never gives a seed

    def reset(self, seed: int | None, options: Any) -> list[Any]:
        reset = functools.partial(self._env.reset, seed=seed)
        if options is not None:  # some environments' reset() has no such argument
            reset = functools.partial(reset, options=options)
        if isinstance(seed, int):
            self._generators.seed(seed)
        observation, info = self._generators.call(reset)
        return [observation, self._with_mask(kept(info))]

    def step(self, action: Any) -> list[Any]:
        step = self._generators.call(take_step, self._env, None, action)
        return _outcome(step if step.terminated else step._replace(info=self._with_mask(step.info)))

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        """A client cannot call `action_masks()`, so its answer goes in the info."""
        return info | {MASK_KEY: self._mask_method()} if self._mask_method else info

    def render(self) -> Any:
        return self._env.render()

    def reset_copies(self, count: int, seeds: list[tuple[int, int]]) -> list[Any]:
        """`seeds` has an (index, seed) pair for each copy to reset."""
        if whole_number("count", count) > self._most_copies:
            raise ValueError(f"{count} copies are more than its --max-copies, {self._most_copies}")
        if self._copies is None:
            self._copies = self._stack.enter_context(self._factory.copies(count))
        self._copies.reset(dict(seeds))
        return [self._copies.observations[index] for index, _ in seeds]

    def step_copies(self, actions: list[Any]) -> list[Any]:
        if self._copies is None or len(actions) != len(self._copies.observations):
            raise ValueError("step_copies needs reset_copies first, and then an action for each copy")
        return [_outcome(step) for step in self._copies.step(actions) if step]

    def goals(self, name: str, calls: list[list[Any]]) -> list[Any]:
        if name not in wire.GOAL_FUNCTIONS:
            raise ValueError(f"{name!r} is not a goal function")
        function: Any = goal_function(self._env, name)
        if hasattr(function, "for_each"):
            return list(function.for_each(calls))
        return [function(*arguments) for arguments in calls]


def _error_answer(error: Exception) -> bytes:
    return wire.packed([type(error).__name__, str(error)])


def _answer(session: _Session, message: bytes) -> bytes:
    """The environment's errors go to the client. A malformed message ends the session."""
    match wire.unpacked(message):
        case list([str(name), *arguments]) if name in _REQUESTS:
            try:
                result = getattr(session, name)(*arguments)
                return wire.packed([None, result])
            except Exception as error:
                return _error_answer(error)
    raise ValueError(f"a request must be a list that begins with one of {', '.join(_REQUESTS)}")


def serve_client(
    channel: Channel, name: str, arguments: Mapping[str, Any], most_copies: int, most_bytes: int
) -> None:
    """Answers until the client leaves or falls silent (an OSError), or sends nonsense (a ValueError)."""
    with contextlib.ExitStack() as stack:
        try:
            env = stack.enter_context(make.opened_single(name, arguments))
            hello = {
                "env": description(env),
                "render": _render_fps(env, arguments),
                "max_message": most_bytes,
            }
        except Exception as error:
            channel.send(_error_answer(error))
            raise
        channel.send(wire.packed([None, hello]))
        session = _Session(EnvFactory(name, arguments, env), most_copies, stack)
        while True:
            channel.send(_answer(session, channel.receive()))
