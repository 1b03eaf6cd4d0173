"""TensorEnv: an environment's rules in Tensor code, and the ordinary Gymnasium environment that they make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from minitensor.backends import selection
from minitensor.capture import Captured
from minitensor.tasks.copies import Outcome, State, TensorCopies
from minitensor.tensor import Tensor


def _first_row(space: Any, observation: Any) -> Any:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _first_row(part, observation[key]) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_first_row, space, observation))
    return observation.numpy()[0].astype(space.dtype)


class _SingleCopy(TensorCopies):
    """The copy behind Gymnasium's interface, which resets only when it is told to."""

    def seed(self, seed: int) -> None:
        self._stream[...] = np.array([seed, 0])  # the key, and the count of draws

    def start_episode(self) -> Any:
        self.reset()
        return self.observe()

    def take_step(self, action: Tensor) -> Outcome:
        return self.step(action, resets=False)


class TensorEnv(gymnasium.Env[Any, Any]):
    """Subclass it, set the two spaces, and write `start`, `advance` and `observe` for a batch of copies.

    They are recorded, so they keep nothing in `self`, branch with `where`, and draw with `rand` and its kin.
    Constants are numbers or NumPy arrays, which suit every backend.
    """

    max_episode_steps: int | None = None
    """The time limit, if there is one."""
    _lone: _SingleCopy | None = None

    def start(self, count: int) -> State:
        """The state of `count` new episodes: a tuple of tensors, each (count, ...)."""
        raise NotImplementedError(f"{type(self).__name__} must define start(count)")

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        """The next state, and the reward and whether the episode terminates, each (count,) or one number."""
        raise NotImplementedError(f"{type(self).__name__} must define advance(state, action)")

    def observe(self, state: State) -> Any:
        """A tensor (count, ...) in the observation space, or a dict of them."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(state)")

    def success(self, state: State) -> Tensor | None:
        """Optionally, whether each copy has succeeded, (count,)."""
        return None

    def lives(self, state: State) -> Tensor | None:
        """Optionally, each copy's lives, (count,), for the setting `end_at_life_loss`."""
        return None

    def restart_in_place(self, state: State, ended: Tensor) -> bool:
        """Optionally, start anew in the copies that have `ended`, and return True.

        Otherwise `start` is called for every copy at every step, which is slow if a state is large.
        """
        return False

    def can_be_recorded(self) -> bool:
        """Whether training may run the Tensor code in place of `reset` and `step`."""
        return type(self).step is TensorEnv.step and type(self).reset is TensorEnv.reset

    # Gymnasium's interface is one copy, on the host.

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        if self._lone is None:
            self._backend = selection.current() if selection.current().is_host else selection.named("cpu")
            with selection.using(self._backend):
                self._lone = _SingleCopy(self, 1, seed=0)
            self.record_again()
        self._lone.seed(int(self.np_random.integers(2**63)))
        return _first_row(self.observation_space, self._recorded_reset(self._lone)), {}

    def record_again(self) -> None:
        """Call it after changing an attribute, which `reset` and `step` have frozen into their recordings."""
        if self._lone is not None:
            self._recorded_reset = Captured(_SingleCopy.start_episode, self._backend)
            self._recorded_step = Captured(_SingleCopy.take_step, self._backend)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._lone is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        space = self.action_space
        given = np.asarray(action)
        is_box = isinstance(space, gymnasium.spaces.Box)
        if given.shape != space.shape or not (is_box or space.contains(given)):
            raise ValueError(f"the action {action!r} is not in the space {space}")
        actions = given.astype(np.float32 if np.dtype(space.dtype).kind == "f" else np.int64)[None]
        observation, reward, terminated, truncated, success = self._recorded_step(self._lone, actions)  # type: ignore[arg-type]
        info = {} if success is None else {"is_success": success.item()}
        return (
            _first_row(self.observation_space, observation),
            reward.item(),
            terminated.item(),
            truncated.item(),
            info,
        )
