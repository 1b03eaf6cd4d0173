"""From an action space, or from its description in a file, to the class that encodes its actions."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.spaces.mixed_actions import MixedActions, Part
from minitensor.spaces.observations import is_a
from minitensor.spaces.plain_actions import BoxActions, ChoiceActions

__all__ = [
    "Actions",
    "BoxActions",
    "ChoiceActions",
    "MixedActions",
    "actions_described",
    "actions_of",
    "parts_of",
]

Actions = BoxActions | ChoiceActions | MixedActions

_HUGE_RANGE = 1e5  # bounds this far apart nearly always stand for "unbounded"
_HOW_TO_BOUND = (
    "Give the range in which useful actions lie, as in action_space = Box(-2.0, 2.0, shape), or wrap the "
    "environment: gymnasium.wrappers.TransformAction(env, lambda action: action, Box(-2.0, 2.0, shape))"
)


def _check_bounds(space: Any) -> None:
    """Agents explore and act across the whole of a Box, so its bounds must be the real ones."""
    if not space.low.size:
        raise ValueError(
            f"unsupported action space {space!r}: it needs a dimension or more, with finite bounds"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        widest = np.max(np.subtract(space.high, space.low, dtype=np.float64))
    if not np.isfinite(widest):
        raise ValueError(f"unsupported action space {space!r}: it needs finite bounds. {_HOW_TO_BOUND}")
    if widest >= _HUGE_RANGE:
        warnings.warn(
            f"the action space {space!r} spans {widest:g}. Agents spread their actions over all of that, so "
            f'if its bounds stand for "unbounded", nothing will be learnt. {_HOW_TO_BOUND}',
            stacklevel=1,  # so that it is shown once, whoever asks
        )


def actions_of(space: Any) -> Actions:
    if is_a(space, "Box"):
        _check_bounds(space)
        return BoxActions(space.low, space.high, str(space.dtype))
    if is_a(space, "MultiBinary"):
        size = math.prod(space.shape)
        return ChoiceActions("MultiBinary", [2] * size, [0] * size, space.shape, str(space.dtype))
    for kind, counts in (("Discrete", "n"), ("MultiDiscrete", "nvec")):
        if is_a(space, kind):
            choices = np.ravel(getattr(space, counts)).tolist(), np.ravel(space.start).tolist()
            return ChoiceActions(kind, *choices, space.shape, str(space.dtype))
    if is_a(space, "Dict"):
        return MixedActions("Dict", list(space.keys()), [actions_of(part) for part in space.values()])
    if is_a(space, "Tuple"):
        return MixedActions("Tuple", range(len(space)), [actions_of(part) for part in space])
    raise TypeError(
        f"unsupported action space {space!r}. Use a Gymnasium Box, Discrete, MultiDiscrete or MultiBinary, "
        "or a Dict or Tuple of them"
    )


def actions_described(description: Mapping[str, Any]) -> Actions:
    fields = dict(description)
    if "members" in fields:
        fields["members"] = [actions_described(member) for member in fields["members"]]
    kinds = {"box": BoxActions, "choice": ChoiceActions, "mixed": MixedActions}
    actions: Actions = kinds[fields.pop("kind")](**fields)
    return actions


def parts_of(actions: Actions) -> list[Part]:
    """The arrays of an action, in the space's order. Only a Dict or a Tuple has more than one."""
    return (
        actions.parts if isinstance(actions, MixedActions) else [Part((), actions, slice(0, actions.width))]
    )
