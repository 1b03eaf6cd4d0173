"""Reading an environment's action masks: from its observation, its `action_masks()` or its info."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs import make
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition
from minitensor.envs.vector import as_copies
from minitensor.spaces.actions import actions_of
from minitensor.spaces.masks import mask_rows
from minitensor.spaces.observations import MASK_KEY, Observations

_METHOD = "action_masks"  # as sb3-contrib names it


def mask_method(env: make.AnyEnv) -> Callable[[], Any] | None:
    """A vector environment's gives a mask for each copy."""
    if callable(own := make.method(env, _METHOD)):
        return own  # type: ignore[no-any-return]
    with make.one_copy(env) as single:
        if single is env or not callable(make.method(single, _METHOD)):
            return None
    vector: Any = env.unwrapped
    return lambda: vector.call(_METHOD)


def has_masks(env: make.AnyEnv) -> bool:
    """Whether it gives masks that fit its actions. To see an info, it resets the environment."""
    observation_space, action_space = make.spaces(env)
    width = actions_of(action_space).mask_width
    if not width:
        return False
    own_width = Observations.of(observation_space).own_mask_width
    if own_width == width or mask_method(env):
        return True
    info: Mapping[str, Any] = {}
    if not (own_width or make.tensor_env(env) or make.is_atari(env)):
        copies = as_copies(env)
        copies.reset(dict.fromkeys(range(len(copies.observations)), 0))
        info = copies.infos[0] or {}
    if not (own_width or MASK_KEY in info):
        return False
    try:
        mask_rows(info.get(MASK_KEY), 1, width)
    except ValueError:
        warnings.warn(
            f"the environment's {MASK_KEY} is not used, since it does not have a 0 or a 1 for each of the "
            f"{width} choices in {action_space}",
            stacklevel=2,
        )
        return False
    return True


class MaskReader:
    """Reads the masks of copies of an environment, which has `layout` and `actions`."""

    def __init__(self, copies: Copies, layout: Observations, actions: Any) -> None:
        self._copies = copies
        self._layout = layout
        self._actions = actions
        self._is_in_observation = layout.own_mask_width == actions.mask_width
        self._methods = [] if self._is_in_observation else [mask_method(env) for env in copies.envs]

    def before(self, indices: Sequence[int]) -> Array:
        """For those copies' next actions: (len(indices), mask_width)."""
        masks = np.ones((len(indices), self._actions.mask_width), np.float32)
        rows = [row for row, at in enumerate(indices) if self._copies.infos[at] is not None]
        if rows:
            masks[rows] = self._latest([indices[row] for row in rows])
            self._actions.choices.check_mask(masks)
        return masks

    def after(self, steps: Sequence[Transition | None]) -> Array:
        """For each copy's next observation. After an episode's end, a mask may be empty or missing."""
        masks = np.ones((len(steps), self._actions.mask_width), np.float32)
        going_on = [at for at, step in enumerate(steps) if not (step and (step.terminated or step.truncated))]
        masks[going_on] = self.before(going_on)
        for at, step in enumerate(steps):
            if step and step.truncated and not step.terminated:  # its value still counts
                masks[at] = self._at_time_limit(at, step)
        return masks

    def _latest(self, indices: Sequence[int]) -> Array:
        copies = self._copies
        if self._is_in_observation:
            return np.concatenate([self._layout.own_mask(copies.observations[at]) for at in indices])
        if not self._methods[0]:
            masks = [self._in_info(copies.infos[at] or {}) for at in indices]
        elif make.is_vector(copies.envs[0]):
            of_every_copy = self._methods[0]()
            masks = [of_every_copy[at] for at in indices]
        else:
            masks = [method() for at in indices if (method := self._methods[at])]
        return np.concatenate([mask_rows(mask, 1, self._actions.mask_width) for mask in masks])

    def _at_time_limit(self, at: int, step: Transition) -> Any:
        """It allows everything if the environment does not say, or has begun another episode."""
        mask: Any = 0
        if self._is_in_observation:
            mask = self._layout.own_mask(step.next_observation)
        elif self._methods[0] and not make.is_vector(self._copies.envs[0]):
            mask = self._latest([at])
        elif MASK_KEY in step.info:
            mask = mask_rows(step.info[MASK_KEY], 1, self._actions.mask_width)
        return mask if np.any(mask) else 1

    @staticmethod
    def _in_info(info: Mapping[str, Any]) -> Any:
        if MASK_KEY not in info:
            raise ValueError(
                f"an action mask is needed at every step, and there is no {_METHOD}() and no "
                f"info[{MASK_KEY!r}]: info has only {list(info)}"
            )
        return info[MASK_KEY]
