"""A network or a policy as one C99 header, which includes nothing, links to nothing and allocates nothing."""

from __future__ import annotations

import math
import re

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import FLOAT32
from minitensor.backends.memory import View, row_major_strides
from minitensor.functions import concat
from minitensor.policy.export import c_loops, standalone, weights
from minitensor.policy.export.c_loops import TYPES
from minitensor.policy.export.c_program import Program, template
from minitensor.policy.export.model import Model, Port
from minitensor.policy.policy import Policy
from minitensor.policy.trace import record
from minitensor.spaces.actions import parts_of
from minitensor.tensor import Tensor

_PARAMETERS = {"mask": "const float *mask", "state": "float *state"}
_REMARKS = {
    "mask": "`mask` has a 1 for each allowed action, and else a 0. If it allows none, the result is 1.",
    "state": "`state` is its memory, which each call updates. Set it to zeros as an episode begins.",
}


def _copying(program: Program, view: View, port: Port) -> list[str]:
    """The loops that copy a result to the caller's array."""
    indices = [f"i{axis}" for axis in range(len(view.shape))]
    target = c_loops.element(port.name, view._replace(strides=row_major_strides(view.shape)), indices)
    return c_loops.loops(view.shape, indices, f"{target} = {program.element(view, indices)};")


def render_network(model: Model, name: str) -> bytes:
    """`name` is an identifier, and starts every name in the header."""
    trace, inputs, outputs = model
    ports = [*inputs, *outputs]
    program = Program(trace, name, [port.name for port in inputs])
    parameters = [f"const {TYPES[port.dtype.name]} *{port.name}" for port in inputs]
    parameters += [f"{TYPES[port.dtype.name]} *{port.name}" for port in outputs]

    # The outputs are written last, so they may share memory with the inputs.
    used = {view.buffer for op in trace.ops for view in op.views()}
    results = []
    for port, view in zip(inputs, trace.inputs, strict=True):
        if view.buffer not in used:
            results.append(f"(void){port.name};")
    for port, view in zip(outputs, trace.outputs, strict=True):
        results += _copying(program, view, port)

    if any(port.batch_axis is not None for port in inputs):
        batch = "It computes a batch of one. Call it once for each row of a larger batch."
    else:
        batch = "It computes these shapes and no others."
    header = template("network.h.template").substitute(
        program.parts(),
        format=state.FORMAT_VERSION,
        parameters=", ".join(parameters),
        shapes="\n".join(f" *   {port.name}: {port.dtype} {port.shape}" for port in ports),
        batch=batch,
        sizes="\n".join(f"#define {name.upper()}_{port.name.upper()}_SIZE {port.size}" for port in ports),
        results="\n  ".join(results),
    )
    return header.encode("ascii")


def _places_in_action(policy: Policy, name: str) -> list[str]:
    """For a Dict or a Tuple, whose parts lie side by side."""
    lines = []
    place = 0
    for part_name, part in zip(standalone.action_names(policy), parts_of(policy.actions), strict=True):
        if part.path:
            lines.append(
                f"#define {name.upper()}_AT_{part_name.upper()} {place} /* {part.actions.width} x number */"
            )
        place += part.actions.width
    return lines


def render(policy: Policy, name: str, env_name: str, int8: bool = False) -> bytes:
    """A function from one array, with the observation's fields side by side, to the action."""
    weights.check_exportable(policy.trace, "policy")
    fields = standalone.fields_of(policy)
    places = {}
    size = 0
    layout = []
    for field, leaf in fields.items():
        count = math.prod(leaf.shape)
        kind = "category" if leaf.categories else "number"
        layout.append(f"#define {name.upper()}_AT_{field.upper()} {size} /* {count} x {kind} */")
        places[field] = slice(size, size + count)
        size += count

    others = standalone.other_inputs(policy)
    layout += [f"#define {name.upper()}_{other.upper()}_SIZE {width}" for other, width in others.items()]
    layout += _places_in_action(policy, name)

    def act(observation: Tensor, *given: Tensor) -> list[Tensor]:
        parts = []
        for field, leaf in fields.items():
            part = observation[:, places[field]].reshape(1, *leaf.shape)
            parts.append(part.astype("int64") if leaf.categories else part)
        actions, next_state, fault = standalone.act(policy, parts, dict(zip(others, given, strict=True)))
        flat = [action.reshape(1, -1) for action in actions]
        return [
            flat[0] if len(flat) == 1 else concat([x.astype("float32") for x in flat], axis=1),
            fault,
            *next_state,
        ]

    with selection.using(selection.named("numpy")):
        trace = record(act, *(((width,), FLOAT32) for width in (size, *others.values())))
    program = Program(trace, name, ["observation", *others], int8)
    action, fault, *next_state = trace.outputs
    parameters = ["const float *observation", *(_PARAMETERS[other] for other in others), "float *action"]
    keeping = "".join(
        f"\n  for (long i = 0; i < {view.size}; ++i) state[i] = {program.element(view, '_i')};"
        for view in next_state
    )
    header = template("policy.h.template").substitute(
        program.parts(),
        environment=re.sub(r"[^A-Za-z0-9_.:-]+", "_", env_name) or "an unnamed environment",
        format=state.FORMAT_VERSION,
        parameters=", ".join(parameters),
        remarks="".join(f"\n * {_REMARKS[other]}" for other in others),
        keeping=keeping,
        observations=size,
        actions=policy.actions.width,
        layout="\n".join(layout),
        fault=program.element(fault, "_"),
        action=program.element(action, "_i"),
    )
    return header.encode("ascii")
