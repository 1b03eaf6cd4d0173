"""Many copies of a `TensorEnv`, which step and reset together in Tensor code."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from minitensor.checks import whole_number
from minitensor.functions import where, zeros
from minitensor.random import drawing_from, new_stream
from minitensor.tensor import Tensor

State = tuple[Tensor, ...]
"""The state of a batch of environments: tensors that each have a row for every copy."""
_TASK_STREAM = 2  # keeps its draws apart from those of an agent with the same seed


class Rules(Protocol):
    max_episode_steps: int | None

    def start(self, count: int) -> State: ...
    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]: ...
    def observe(self, state: State) -> Any: ...
    def success(self, state: State) -> Tensor | None: ...
    def restart_in_place(self, state: State, ended: Tensor) -> bool: ...


class Outcome(NamedTuple):
    """Of one step. The observation is the one after it, and before any reset; the rest are (count,)."""

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    success: Tensor | None


def _host_streams(env: Rules) -> list[Any]:
    """A value that changes whenever the environment draws from NumPy's or Python's generators."""
    own = [part.bit_generator.state for part in vars(env).values() if isinstance(part, np.random.Generator)]
    _, key, *position = np.random.get_state()  # noqa: NPY002
    return [repr(own), hash(random.getstate()), np.asarray(key).tobytes(), position]


class TensorCopies:
    """`count` copies on the current backend. Every method can be recorded by `capture`."""

    def __init__(self, env: Rules, count: int, seed: int | None = None, limit: int | None = None) -> None:
        """`limit` is a time limit beside the environment's own."""
        self._env = env
        self.count = whole_number("count", count)
        self._limit = min(filter(None, (limit, env.max_episode_steps)), default=None)
        self._stream = new_stream(seed, _TASK_STREAM)
        self._lengths = zeros(count, "int64")
        self.state = tuple(part.copy() for part in self._starts())
        """The `State` of all the copies."""

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """Around the environment's own code. A draw on the host would be made once, and replayed for ever."""
        before = _host_streams(self._env)
        with drawing_from(self._stream):
            yield
        if _host_streams(self._env) != before:
            raise RuntimeError(
                f"{type(self._env).__name__} draws from NumPy's or Python's random numbers, which a "
                "recording would freeze: use minitensor's rand, randn and randint"
            )

    def _checked(self, method: str, state: Any) -> State:
        name = f"{type(self._env).__name__}.{method}()"
        if not isinstance(state, tuple | list) or not all(isinstance(part, Tensor) for part in state):
            raise TypeError(f"{name} must give the state as a tuple of Tensors, got {state!r}")
        previous = getattr(self, "state", state)  # the first state has only itself to agree with
        shapes = [part.shape for part in state]
        expected = [part.shape for part in previous]
        if shapes != expected or any(shape[:1] != (self.count,) for shape in shapes):
            raise ValueError(
                f"{name} gave a state of shapes {shapes}. Each part needs a row for each of the {self.count} "
                "copies, and the same shape at every step"
            )
        for part, kept in zip(state, previous, strict=True):
            if part.dtype.kind == "f" and kept.dtype.kind != "f":
                raise TypeError(
                    f"{name} gave {part.dtype} for a part of the state that began as {kept.dtype}"
                )
        return tuple(state)

    def _starts(self) -> State:
        with self._drawing():
            return self._checked("start", self._env.start(self.count))

    def _restarted(self, state: State, ended: Tensor) -> State:
        with self._drawing():
            if self._env.restart_in_place(state, ended):
                return state
        return tuple(
            where(ended.reshape(-1, *[1] * (part.ndim - 1)), start, part)
            for part, start in zip(state, self._starts(), strict=True)
        )

    def _unaliased(self, value: Any) -> Any:
        """With a copy of whatever lies in the state's memory, which is about to be overwritten."""
        if isinstance(value, Mapping):
            return {key: self._unaliased(part) for key, part in value.items()}
        if isinstance(value, tuple | list):
            return tuple(map(self._unaliased, value))
        if not isinstance(value, Tensor):
            raise TypeError(f"observe() must return a Tensor or a dict of them, got {type(value).__name__}")
        return value.copy() if any(value.view.buffer is part.view.buffer for part in self.state) else value

    def _per_copy(self, name: str, value: Any, dtype: str) -> Tensor:
        """A tensor (count,), from such a tensor or from one number for all the copies."""
        if isinstance(value, Tensor) and value.shape == (self.count,):
            kept: Tensor = self._unaliased(value) if value.dtype == dtype else value.astype(dtype)
            return kept
        if not isinstance(value, bool | int | float | np.generic):
            given = f"shape {value.shape}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{name} must be a Tensor of shape ({self.count},) or one number, got {given}")
        same = zeros(self.count, dtype)
        same[...] = value
        return same

    def observe(self) -> Any:
        """What each copy sees now. It may share memory with the state."""
        with self._drawing():
            return self._env.observe(self.state)

    def reset(self) -> None:
        """Start a new episode in every copy."""
        self._lengths[...] = 0
        for part, start in zip(self.state, self._starts(), strict=True):
            part[...] = start

    def step(self, action: Tensor, resets: bool = True) -> Outcome:
        """Actions are (count, ...) in the action space. With `resets`, a copy that ends starts anew."""
        with self._drawing():
            state, reward, terminated = self._env.advance(self.state, action)
            state = self._checked("advance", state)
            observation = self._unaliased(self._env.observe(state))
            success = self._env.success(state)
        reward = self._per_copy("the reward", reward, "float32")
        terminated = self._per_copy("terminated", terminated, "bool")
        success = None if success is None else self._per_copy("success", success, "bool")
        lengths = self._lengths + 1
        truncated = lengths >= self._limit if self._limit else zeros(self.count, "bool")
        if resets:
            ended = terminated | truncated
            lengths = where(ended, 0, lengths)
            state = self._restarted(state, ended)
        else:
            state = self._unaliased(state)  # one part may be another's old value
        for kept, part in zip(self.state, state, strict=True):
            if part is not kept:
                kept[...] = part
        self._lengths[...] = lengths
        return Outcome(observation, reward, terminated, truncated, success)

    def tensors(self) -> dict[str, Tensor]:
        parts = {f"state.{at}": part for at, part in enumerate(self.state)}
        return parts | {"lengths": self._lengths, "random": self._stream}
