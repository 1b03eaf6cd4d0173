"""Starting a new run from another's networks and normalisers."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.optim.lr_scheduler import LRScheduler
from minitensor.optim.optimizer import Optimizer
from minitensor.policy.policy import Networks
from minitensor.rl.agent import Agent
from minitensor.rl.algorithms.dqn import DQN
from minitensor.rl.algorithms.policy_gradient import PolicyGradient
from minitensor.rl.off_policy import OffPolicyAgent
from minitensor.rl.registry import ALGORITHMS, defaults_of
from minitensor.spaces.actions import actions_described
from minitensor.spaces.observations import Observations

# The settings that decide what the policy computes from its weights, and those that shape only a critic.
_OF_THE_POLICY = """
    hidden activation layer_norm normalize_inputs input_clip relative_goal history recurrent recurrent_size
    privileged images conv_channels conv_kernels conv_strides center_windows pixel_gain encoder_hidden
    image_size grayscale frame_stack dueling noisy distributional
""".split()  # noqa: SIM905
# Those that only some agents have, each with the value that the other agents act as if they had.
_ONLY_IN_SOME = {
    "dueling": False,
    "noisy": False,
    "distributional": False,
    "privileged": (),
    "recurrent": "off",
}
_OF_THE_CRITIC = ("critic_hidden", "critic_embedding", "critics", "quantiles")
_ALWAYS_SET = ("warm_start", "critic_warmup", "action_output")
INHERITED = (*_OF_THE_POLICY, *_OF_THE_CRITIC, *_ALWAYS_SET)

_SHARED_PARTS = ("input", "image_encoder", "recurrent_encoder")
_ACTING_PARTS = ("acting_actor", "actor", "critic")  # the first that an agent has chooses its actions
_CRITIC_WARMUP = 10_000  # steps, at most, and at most a tenth of the run
_FIRST_LOG_STD = math.log(0.2)  # where the source's actor has no deviations


def algo_of(source: Networks) -> str:
    return str(source.settings.get("algo", ""))


def _shares_critic(source: Networks, agent: type[Agent]) -> bool:
    """Whether their critics value the same thing in the same units."""
    theirs = ALGORITHMS.get(algo_of(source), Agent)
    if any(issubclass(theirs, family) and issubclass(agent, family) for family in (PolicyGradient, DQN)):
        return True
    return algo_of(source) == agent.__name__.lower()


def inherited_settings(
    source: Networks, agent: type[Agent], named: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """What the new run takes over, or needs because it starts from `source`. `named` are the user's own."""
    defaults = defaults_of(agent)
    theirs = ALGORITHMS.get(algo_of(source), agent)
    names = [*_OF_THE_POLICY, *(_OF_THE_CRITIC if _shares_critic(source, agent) else ())]
    inherited = {name: source.settings.get(name, defaults[name]) for name in names if name in defaults}
    for name, plain in _ONLY_IN_SOME.items():
        value = source.settings.get(name) or plain
        if name in defaults:
            inherited[name] = value
        elif value != plain:
            raise ValueError(
                f"the networks of init have {name}={value}, which {agent.__name__} does not take"
            )
    for name in named.keys() & _OF_THE_POLICY:
        if _as_list(named[name]) != _as_list(inherited.get(name, named[name])):
            raise ValueError(
                f"{name}={_as_list(named[name])}, but the networks of init have {name}="
                f"{_as_list(inherited[name])}. Leave it out, and the run takes theirs"
            )

    inherited["warm_start"] = True
    inherited["action_output"] = source.settings.get("action_output", "auto")
    if inherited["action_output"] == "auto" and theirs.squashes_actions != agent.squashes_actions:
        inherited["action_output"] = "tanh" if theirs.squashes_actions else "clip"
    if "critic_warmup" in defaults:
        # A new critic's first gradients would undo what the actor has learnt.
        has_critic = any(name.startswith("critic.") for name in source.arrays)
        is_reshaped = any(
            _as_list(named[n]) != _as_list(inherited.get(n)) for n in named.keys() & _OF_THE_CRITIC
        )
        run = {**defaults, **values}
        warmup = run.get("random_steps", 0) + min(_CRITIC_WARMUP, run["steps"] // 10)
        warmup = max(
            warmup, math.ceil(run.get("rollout", 0) / run["envs"]) * run["envs"]
        )  # one update at least
        inherited["critic_warmup"] = (
            0 if has_critic and _shares_critic(source, agent) and not is_reshaped else warmup
        )
    return inherited


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def without_optimizers(agent: Agent) -> state.StateDict:
    """The part of its state dict that another run can start from."""
    training = [name for name, part in vars(agent).items() if isinstance(part, Optimizer | LRScheduler)]
    left_out = {"random", "acting_random", *training}
    tensors = agent.named_tensors()
    return state.snapshot(
        {
            name: tensor
            for name, tensor in tensors.items()
            if _part_of(name) not in left_out and not name.startswith("target_")
        }
    )


def _part_of(name: str) -> str:
    return name.partition(".")[0]


def _parts(arrays: state.StateDict) -> dict[str, state.StateDict]:
    parts: dict[str, state.StateDict] = {}
    for name, array in arrays.items():
        parts.setdefault(_part_of(name), {})[name] = array
    return parts


def _shapes(arrays: state.StateDict) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def take_networks(agent: Agent, source: Networks, spaces: Mapping[str, Any]) -> None:
    """The optimisers, counters and random streams stay the agent's own. `spaces` describes the new run's."""
    _check_spaces(source.spaces, spaces)
    ours = _parts(without_optimizers(agent))
    theirs = _parts(source.arrays)
    own_acting, their_acting = (_acting_part(parts) for parts in (ours, theirs))

    taken: state.StateDict = {}
    for part, arrays in ours.items():
        is_required = part in _SHARED_PARTS or part == own_acting
        if their_acting and part in (own_acting, "actor"):
            taken |= _matched_by_order(arrays, theirs[their_acting])
        elif _shapes(arrays) == _shapes(theirs.get(part, {})):
            if is_required or _shares_critic(source, type(agent)):
                taken |= theirs[part]
        elif is_required or (not own_acting and part in theirs):
            raise ValueError(
                f"the {part} of init does not fit this run's: {_difference(arrays, theirs.get(part, {}))}"
            )
    for part in theirs.keys() & _SHARED_PARTS - ours.keys():
        raise ValueError(f"the policy of init needs its {part}, and {type(agent).__name__} has none here")

    tensors = agent.named_tensors()
    state.restore({name: tensors[name] for name in taken}, taken)
    if isinstance(agent, OffPolicyAgent):
        agent.reset_targets()
        agent.load_state_dict(agent.state_dict())  # which reaches an actor on another backend


def _acting_part(parts: Collection[str]) -> str | None:
    return next((part for part in _ACTING_PARTS if part in parts), None)


def _difference(ours: state.StateDict, theirs: state.StateDict) -> str:
    return (
        f"it has the shapes {[theirs[name].shape for name in _in_order(theirs)]}, and this run needs "
        f"{[ours[name].shape for name in _in_order(ours)]}. Give it any networks that were given in Python"
    )


def _in_order(names: Collection[str]) -> list[str]:
    """A file keeps no order, but layers are numbered. A Gaussian's log_std is left out."""

    def key(name: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(9), name)

    return sorted((name for name in names if not name.endswith(".log_std")), key=key)


def _matched_by_order(ours: state.StateDict, theirs: state.StateDict) -> state.StateDict:
    """Each agent wraps its actor in its own way, so the same layers may have other names."""
    pairs = list(zip(_in_order(ours), _in_order(theirs), strict=False))
    matched = {own: _resized(theirs[other], ours[own].shape, own) for own, other in pairs}
    if len(_in_order(ours)) != len(_in_order(theirs)) or any(
        ours[n].shape != matched[n].shape for n in matched
    ):
        raise ValueError(f"the actor of init does not fit this run's: {_difference(ours, theirs)}")
    for own, other in zip(ours.keys() - matched, theirs.keys() - {other for _, other in pairs}, strict=False):
        matched[own] = theirs[other]  # log_std
    return matched


def _resized(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """SAC's last layer has a row for each log deviation, after the rows for the means."""
    if not shape or array.shape[1:] != shape[1:]:
        return array
    if len(array) == 2 * shape[0]:
        return array[: shape[0]]
    if 2 * len(array) == shape[0]:
        return np.concatenate([array, np.full_like(array, _FIRST_LOG_STD if name.endswith("bias") else 0)])
    return array


def _check_spaces(theirs: Mapping[str, Any] | None, ours: Mapping[str, Any]) -> None:
    """A Box's bounds may change. The weights' shapes must do if the source does not describe its spaces."""
    if theirs is None:
        return
    sides = (theirs, ours)
    before, now = (Observations.from_description(side["observations"]).summary() for side in sides)
    old_actions, actions = (actions_described(side["actions"]) for side in sides)
    if before == now:
        before, now = old_actions.summary(), actions.summary()
        if before != now and old_actions.box_width == old_actions.width == actions.box_width == actions.width:
            warnings.warn(f"init was trained with {before}, which are now stretched to {now}", stacklevel=2)
            return
    if before != now:
        raise ValueError(f"init was trained with {before}, but this environment has {now}")
