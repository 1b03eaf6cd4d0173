"""Gymnasium wrappers that training must know about: those with running statistics, and `ClipAction`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorActionWrapper, VectorRewardWrapper, VectorWrapper

_CLIP_ACTION = (gymnasium.wrappers.ClipAction, gymnasium.wrappers.vector.ClipAction)
_ACTION_WRAPPERS = (gymnasium.ActionWrapper, VectorActionWrapper)
_REWARD_WRAPPERS = (
    gymnasium.RewardWrapper,
    VectorRewardWrapper,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.wrappers.vector.NormalizeReward,
)


def wrappers_of(env: Any) -> Iterator[Any]:
    """From the outermost one inwards."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def _names_statistics(holder: Any) -> bool:
    """Whether its attributes are named like a mean that is updated: one with a count, or a running one."""
    words = {word for name in getattr(holder, "__dict__", ()) for word in re.split(r"_+", name.lower())}
    has_mean = words & {"mean", "mu", "var", "variance"}
    is_updated = words & {"count", "n", "running", "moving", "ema", "momentum", "decay"}
    return bool(has_mean and is_updated)


def keeps_statistics(wrapper: Any) -> bool:
    """True for Gymnasium's `NormalizeObservation` and `NormalizeReward`, and for wrappers built like them."""
    holders = [wrapper]
    for value in vars(wrapper).values():
        if isinstance(value, dict):  # one estimate for each key of an observation
            holders.extend(value.values())
        elif value is not wrapper.env:
            holders.append(value)
    return any(_names_statistics(holder) for holder in holders)


def scaled_by(wrapper: Any) -> str:
    """What a wrapper with statistics changes: "rewards" or "observations"."""
    return "rewards" if isinstance(wrapper, _REWARD_WRAPPERS) else "observations"


def statistics_warning(name: str, scaled: str) -> str:
    if scaled == "rewards":
        return (
            f"the wrapper {name} scales rewards by running statistics, which are not saved. Returns are "
            "reported in its changing units, and a resumed run will differ. Remove the wrapper, or scale "
            "rewards by a constant"
        )
    return (
        f"the wrapper {name} keeps running statistics, which are not saved with the policy. Once loaded, "
        "exported or resumed, the policy will get other inputs than it was trained on, and may fail. Train "
        "without the wrapper: agents normalise observations themselves, and save those statistics"
    )


def is_unbounded(space: Any) -> bool:
    return isinstance(space, gymnasium.spaces.Box) and not np.isfinite([space.low, space.high]).all()


def beneath_clipping(env: Any) -> Any:
    """What `ClipAction` wraps, if actions reach it unchanged. Otherwise, the last layer that they reach."""
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, _CLIP_ACTION):
            return wrapper.env
        if isinstance(wrapper, _ACTION_WRAPPERS) or wrapper.action_space != wrapper.env.action_space:
            return wrapper
    return env.unwrapped
