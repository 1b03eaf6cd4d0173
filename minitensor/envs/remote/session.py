"""One client's requests, answered in a process that has environments of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from minitensor.checks import whole_number
from minitensor.envs import make
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition, take_step
from minitensor.envs.origin import Origin
from minitensor.envs.remote import wire
from minitensor.envs.remote.channel import Channel
from minitensor.envs.tripwire import reads_arguments
from minitensor.processes.plain_data import kept


def description(env: make.Env) -> dict[str, Any]:
    """What must be the same when a client comes back. A `compute_terminated` that is constant is left out."""
    reward, terminated = (make.method(env, name) for name in ("compute_reward", "compute_terminated"))
    functions = ["compute_reward"] * bool(reward)
    functions += ["compute_terminated"] * bool(terminated and reads_arguments(terminated))
    spaces = [wire.described(space) for space in make.spaces(env)]
    return {
        "id": make.id_of(env),
        "spaces": spaces,
        "time_limit": make.time_limit(env),
        "goal_functions": functions,
    }


def _outcome(step: Transition) -> list[Any]:
    return [step.next_observation, step.reward, step.terminated, step.truncated, step.info]


class _Requests:
    """Its public methods are all that a client can call."""

    def __init__(self, origin: Origin, most_copies: int, stack: contextlib.ExitStack) -> None:
        self._origin, self._most_copies, self._stack = origin, most_copies, stack
        self._env: Any = origin.env
        self._copies: Copies | None = None

    def reset(self, seed: int | None, options: Any) -> list[Any]:
        observation, info = self._env.reset(seed=seed, **{"options": options} if options is not None else {})
        return [observation, kept(info)]

    def step(self, action: Any) -> list[Any]:
        return _outcome(take_step(self._env, None, action))

    def render(self) -> Any:
        return self._env.render()

    def reset_copies(self, count: int, seeds: list[list[int]]) -> list[Any]:
        if whole_number("count", count) > self._most_copies:
            raise ValueError(f"{count} copies are more than its --max-copies, {self._most_copies}")
        if self._copies is None:
            self._copies = self._stack.enter_context(self._origin.copies(count))
        self._copies.reset({at: seed for at, seed in seeds})  # noqa: C416 - a pair of another length is refused
        return [self._copies.observations[at] for at, _ in seeds]

    def step_copies(self, actions: list[Any]) -> list[Any]:
        if self._copies is None or len(actions) != len(self._copies.observations):
            raise ValueError("step_copies needs reset_copies first, and then an action for each copy")
        return [_outcome(step) for step in self._copies.step(actions) if step]

    def goals(self, name: str, calls: list[list[Any]]) -> list[Any]:
        if name not in ("compute_reward", "compute_terminated"):
            raise ValueError(f"{name!r} is not a goal function")
        function = make.method(self._env, name)
        return [function(*arguments) for arguments in calls]


_NAMES = [name for name in vars(_Requests) if not name.startswith("_")]


def _answer_each(channel: Channel, requests: _Requests) -> None:
    while True:
        request = wire.unpacked(channel.receive())
        if not (
            isinstance(request, list) and request and isinstance(request[0], str) and request[0] in _NAMES
        ):
            raise ValueError(f"a request must be a list that begins with one of {', '.join(_NAMES)}")
        try:
            answer = wire.packed([None, getattr(requests, request[0])(*request[1:])])
        except Exception as error:
            answer = wire.packed([type(error).__name__, str(error)])
        channel.send(answer)


def attend(
    channel: Channel, name: str, arguments: Mapping[str, Any], most_copies: int, most_bytes: int
) -> None:
    """Until the client leaves or falls silent (an OSError), or sends nonsense (a ValueError)."""
    with contextlib.ExitStack() as stack:
        try:
            env = stack.enter_context(make.opened_single(name, arguments))
            draws = arguments.get("render_mode", env.render_mode) == "rgb_array"
            rate = draws and (env.metadata.get("render_fps") or 30)
            hello = {"env": description(env), "render": rate, "max_message": most_bytes}
        except Exception as error:
            channel.send(wire.packed([type(error).__name__, str(error)]))
            raise
        channel.send(wire.packed([None, hello]))
        _answer_each(channel, _Requests(Origin(name, arguments, env), most_copies, stack))
