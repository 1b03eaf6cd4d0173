"""What every format needs: safe names, the way from raw fields to the action, and int8 weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.backends.memory import View
from minitensor.backends.ops import Op
from minitensor.policy import batching
from minitensor.policy.policy import Policy
from minitensor.policy.trace import constant, flat, is_variable, values
from minitensor.spaces.observations import Leaf
from minitensor.tensor import Tensor


def identifier(text: str, fallback: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter. No other text reaches a file."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40].rstrip("_")
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")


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
    (encoded,) = batching.run(policy.trace, vectors)
    fault = fault + (0 * encoded).sum(axis=1)
    return policy.actions.decode_tensor(encoded), fault


def check_exportable(policy: Policy) -> None:
    if any(op.kind == "random" for op in policy.trace.ops):
        raise ValueError(
            "the policy draws random numbers, and an export keeps no state to draw them from, "
            "so it cannot be exported"
        )
    constants = [values(flat(buffer)) for buffer in policy.trace.buffers() if buffer.owner is None]
    matrices = [values(matrix) for op in policy.trace.ops if (matrix := weight_of(op))]
    # Outside a weight matrix, an infinity may be a mask.
    if any(np.isnan(array).any() for array in constants) or any(np.isinf(array).any() for array in matrices):
        raise ValueError("one of the policy's weights is not finite, so it cannot be exported")


def weight_of(op: Op) -> View | None:
    """The constant in a matrix product, if it has one, as (outputs, inputs)."""
    if op.kind != "matmul":
        return None
    _, a, b = op.views()
    if not is_variable(b):
        return b.permuted((1, 0))
    return None if is_variable(a) else a


def in_int8(weight: View) -> tuple[Array, Array]:
    """Whole numbers (outputs, inputs), and for each row the scale that puts its largest weight at ±127."""
    matrix = values(weight)
    scales = np.abs(matrix).max(axis=1) / 127
    scales = np.where(scales > 0, scales, 1).astype(matrix.dtype)
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales


def with_int8_weights(policy: Policy) -> Policy:
    """A policy that acts as its int8 export does."""

    def rounded(op: Op) -> Op:
        if (weight := weight_of(op)) is None:
            return op
        whole, scales = in_int8(weight)
        matrix = constant(whole * scales[:, None])
        a, b = op.inputs
        return op._replace(inputs=(a, matrix.permuted((1, 0))) if is_variable(a) else (matrix, b))

    trace = policy.trace._replace(ops=list(map(rounded, policy.trace.ops)))
    return Policy(policy.observations, policy.actions, trace)


def weight_bytes(policy: Policy, int8: bool) -> int:
    """The size of the policy's constants in an export."""
    matrices = {weight for op in policy.trace.ops if (weight := weight_of(op))}
    others = {
        view.buffer
        for op in policy.trace.ops
        for view in op.views()
        if op.kind != "matmul" and not is_variable(view)
    }
    total = sum(buffer.nbytes for buffer in others)
    for matrix in matrices:
        width = matrix.dtype.itemsize
        total += matrix.size + matrix.shape[0] * width if int8 else matrix.size * width
    return total
