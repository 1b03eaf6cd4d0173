"""A policy as one function, from the raw fields of an observation to the action."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.policy import batching
from minitensor.policy.export import weights
from minitensor.policy.export.model import identifier
from minitensor.policy.policy import Policy, trace_inputs
from minitensor.spaces.leaves import Leaf
from minitensor.tensor import Tensor


def fields_of(policy: Policy) -> dict[str, Leaf]:
    """The observation's arrays, in order, under names that are safe in any format."""
    fields: dict[str, Leaf] = {}
    taken = {"action"}
    for leaf in policy.observations.leaves:
        name = identifier("_".join(map(str, leaf.path)), "observation")
        while name.lower() in taken:
            name += f"_{len(fields)}"
        fields[name] = leaf
        taken.add(name.lower())
    return fields


def act(policy: Policy, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """From one row of each field to the action, and to a number that is 0 unless something is wrong."""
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
    (encoded,) = batching.run(policy.trace, *trace_inputs(vectors, pixels))
    fault = fault + (0 * encoded).sum(axis=1)
    return policy.actions.decode_tensor(encoded), fault


def with_int8_weights(policy: Policy) -> Policy:
    """A policy that acts as its int8 export does."""
    return Policy(policy.observations, policy.actions, weights.rounded_to_int8(policy.trace))
