"""A policy as one function, from the raw fields of an observation to the action."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.functions import ones
from minitensor.policy import batching
from minitensor.policy.export import weights
from minitensor.policy.export.model import identifier
from minitensor.policy.joined import JoinedPolicy
from minitensor.policy.policy import Inputs, Policy
from minitensor.policy.team import TeamPolicy
from minitensor.policy.vision import Vision
from minitensor.spaces.actions import parts_of
from minitensor.spaces.leaves import Leaf
from minitensor.tensor import Tensor


def _named(paths: Sequence[Sequence[Any]], prefix: list[str], fallback: str, taken: set[str]) -> list[str]:
    """Distinct names that are safe in any format."""
    names: list[str] = []
    for path in paths:
        name = identifier("_".join(map(str, [*prefix, *path])), fallback)
        while name.lower() in taken:
            name += f"_{len(names)}"
        names.append(name)
        taken.add(name.lower())
    return names


def action_names(policy: Policy) -> list[str]:
    """Of each part of the action. A plain action is just "action"."""
    return _named([part.path for part in parts_of(policy.actions)], ["action"], "action", set())


def other_inputs(policy: Policy) -> dict[str, int]:
    """The width of what it needs besides the observation: a mask that is not in there, and its state."""
    mask_width = policy.actions.mask_width
    needs_mask = policy.uses_masks and policy.observations.own_mask_width != mask_width
    widths = {"mask": mask_width if needs_mask else 0, "state": policy.state_size}
    return {name: width for name, width in widths.items() if width}


def fields_of(policy: Policy) -> dict[str, Leaf]:
    """The observation's arrays, in order, by name."""
    leaves = policy.observations.leaves
    taken = {"action", *map(str.lower, action_names(policy)), *other_inputs(policy)}
    if policy.has_memory:
        taken.add("next_state")
    names = _named([leaf.path for leaf in leaves], [], "observation", taken)
    return dict(zip(names, leaves, strict=True))


class Results(NamedTuple):
    actions: list[Tensor]  # each part
    state: list[Tensor]  # the next one, if there is any
    fault: Tensor  # 0, unless something is wrong


def act(policy: Policy, parts: Sequence[Tensor], others: Mapping[str, Tensor]) -> Results:
    """From one row of each field, and of each of the `other_inputs`."""
    root: dict[Any, Any] = {}
    for leaf, part in zip(policy.observations.leaves, parts, strict=True):
        *keys, last = "observation", *leaf.path
        branch = root
        for key in keys:
            branch = branch.setdefault(key, {})
        branch[last] = part
    vectors = policy.observations.encode_tensor(root["observation"], 1)
    fault = (0 * vectors).sum(axis=1)  # a category out of range is encoded as a NaN
    images = policy.observations.images
    pixels = images.encode_tensor(root["observation"], 1) if images else None
    if pixels is not None and pixels.dtype.kind == "f":
        fault = fault + (0 * pixels).sum(axis=1)
    mask = others.get("mask", ones((1, policy.actions.mask_width)))
    if policy.uses_masks and "mask" not in others:
        mask = policy.observations.own_mask_tensor(root["observation"], 1)
    if policy.uses_masks and policy.actions.choices:
        fault = fault + policy.actions.choices.is_empty(mask)
    encoded, *state = batching.run(policy.trace, *Inputs(vectors, pixels, mask, others.get("state")).filled())
    for values in (encoded, *state):
        fault = fault + (0 * values).sum(axis=1)
    actions = [part.actions.decode_tensor(encoded[:, part.columns]) for part in parts_of(policy.actions)]
    return Results(actions, state, fault)


def with_int8_weights(policy: Policy) -> Policy:
    """A policy that acts as its int8 export does."""
    rounded: Policy
    if isinstance(policy, TeamPolicy):
        roles = [(agents, with_int8_weights(shared)) for agents, shared in policy.roles]
        rounded = TeamPolicy(roles, policy.is_self_play)
    elif isinstance(policy, JoinedPolicy):
        vision = policy.vision
        vision = Vision(weights.rounded_to_int8(vision.trace), vision.keypoints, vision.camera)
        rounded = JoinedPolicy(vision, with_int8_weights(policy.controller))
    else:
        rounded = Policy(policy.observations, policy.actions, weights.rounded_to_int8(policy.trace))
    rounded.uses_masks = policy.uses_masks
    rounded.preprocessing = policy.preprocessing
    return rounded
