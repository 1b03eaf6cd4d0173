"""A teacher: whatever says which action is right for an observation."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.policy.policy import Policy, check_fits
from minitensor.spaces.observations import is_a, row_of
from minitensor.spaces.schema import Steps


def check_teacher_fits(teacher: Any, observation_space: Any, action_space: Any) -> None:
    if isinstance(teacher, Policy):
        try:
            check_fits(teacher, observation_space, action_space)
        except ValueError as error:
            raise ValueError(f"the teacher does not fit: {error}") from None


def _with_tuples(space: Any, observation: Any) -> Any:
    """Decoding gives a dict for a Tuple."""
    if is_a(space, "Tuple"):
        return tuple(_with_tuples(part, observation[at]) for at, part in enumerate(space))
    if is_a(space, "Dict"):
        return {key: _with_tuples(part, observation[key]) for key, part in space.items()}
    return observation


class Teacher:
    """Labels steps. It sees the observation's `key`, or the whole observation if that is empty."""

    def __init__(
        self, policy: Callable[..., Any], observation_space: Any, action_space: Any, key: str
    ) -> None:
        if not callable(policy):
            raise TypeError(
                f"teacher must be a function, or a policy such as load_policy gives; got {policy!r}"
            )
        self._policy = policy
        self._space = observation_space
        self._key = key
        check_teacher_fits(self._policy, observation_space[key] if key else observation_space, action_space)
        self._has_memory = getattr(self._policy, "has_memory", hasattr(self._policy, "reset"))
        self._by_copy: dict[int, Any] = {}  # one with memory follows a single copy of the environment

    def _policy_for(self, number: int) -> Any:
        if not self._by_copy:
            self._by_copy[number] = self._policy
        elif number not in self._by_copy and isinstance(self._policy, Policy):
            self._by_copy[number] = type(self._policy).from_description(*self._policy.describe())
        elif number not in self._by_copy:
            self._by_copy[number] = copy.deepcopy(self._policy)
        return self._by_copy[number]

    def label(self, steps: Steps) -> Array:
        """Its encoded action (steps, width) for each step's observation. The steps must be on the host."""
        layout = steps.schema.observations
        actions = steps.schema.actions
        observations = _with_tuples(self._space, layout.decode(steps["observation"], steps.get("pixels")))
        if self._key:
            observations = observations[self._key]
        takes_masks = getattr(self._policy, "uses_masks", False) and layout.additions.mask

        labels = np.empty((len(steps), actions.width), np.float32)
        for at in range(len(steps)):
            policy = self._policy_for(int(steps["copy"][at])) if self._has_memory else self._policy
            if self._has_memory and steps["begins"][at]:
                policy.reset()  # type: ignore[union-attr]
            mask = {"mask": steps["observation"][at, layout.mask]} if takes_masks else {}
            action = policy(row_of(observations, at), **mask)
            try:
                labels[at] = actions.encode(action)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(f"the teacher's action does not fit: {error}") from None
        labels[:, : actions.box_width] = labels[:, : actions.box_width].clip(-1, 1)
        return labels
