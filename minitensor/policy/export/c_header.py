"""A policy as one C99 header, which includes nothing, links to nothing and allocates nothing."""

from __future__ import annotations

import math
import re
import textwrap
from importlib import resources
from string import Template

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.policy.export.blueprint import Blueprint, Dense, Norm
from minitensor.spaces.actions import BoxActions

_C_TYPES = {"float32": "float", "int8": "signed char", "int64": "long"}
# The ways from the network's output to action[i].
_WITHIN_BOUNDS = """\
    float value = ${name}_clip(${name}_centre[i] + ${name}_reach[i] * ${result}[i], ${name}_low[i], ${name}_high[i]);
"""  # noqa: E501
_AS_IT_IS = "    action[i] = value;"
_ROUNDED = "    action[i] = (float)(long)(value + (value < 0.0f ? -0.5f : 0.5f));"
_BEST_CHOICE = """\
    const float *scores = ${result} + i * (${outputs} / ${NAME}_ACTION_SIZE);
    long best = 0;
    for (long j = 1; j < ${name}_choices[i]; ++j) best = scores[j] > scores[best] ? j : best;
    action[i] = (float)(${name}_first_choice[i] + best);"""


def _number(value: float) -> str:
    """Nine digits bring a float32 back exactly. A denormal would draw a warning from some compilers."""
    limits = np.finfo(np.float32)
    return f"{0 if abs(value) < limits.tiny else min(max(value, float(limits.min)), float(limits.max)):.8e}f"


def _array(name: str, values: Array) -> str:
    items = map(_number if values.dtype.kind == "f" else str, values.ravel().tolist())
    rows = textwrap.fill(
        ", ".join(items), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
    return f"static const {_C_TYPES[values.dtype.name]} {name}[{values.size}] = {{\n{rows}\n}};"


def render(policy: Blueprint, name: str, env_name: str) -> bytes:
    """`name` is an identifier, and starts every name in the header."""
    layout, counts, starts = [], list[int](), list[int]()
    for field, leaf in policy.fields.items():
        size = math.prod(leaf.shape)
        kind = "category" if leaf.categories else "number"
        layout.append(f"#define {name.upper()}_AT_{field.upper()} {len(counts)} /* {size} x {kind} */")
        counts, starts = counts + (leaf.categories or [0] * size), starts + (leaf.starts or [0] * size)
    arrays = {"categories": np.array(counts), "first_category": np.array(starts), "shifts": policy.shifts}
    arrays |= {"plus": policy.plus, "minus": policy.minus, "scales": policy.scales}
    actions = policy.actions
    if isinstance(actions, BoxActions):
        bounds = (part.astype(np.float32) for part in actions.bounds())
        arrays |= dict(zip(("low", "high", "centre", "reach"), bounds, strict=True))
        ending = _WITHIN_BOUNDS + (_AS_IT_IS if actions.dtype.kind == "f" else _ROUNDED)
    else:
        arrays, ending = arrays | {"choices": actions.counts, "first_choice": actions.starts}, _BEST_CHOICE

    calls, widths, x, y = [], [len(policy.plus)], "a", "b"
    for at, stage in enumerate(policy.stages):
        if isinstance(stage, str):
            calls.append(f"{name}_{stage}({x}, {widths[-1]});")
            continue
        arrays |= {f"weight{at}": stage.weight, f"bias{at}": stage.bias}
        weight, bias = f"{name}_weight{at}", f"{name}_bias{at}"
        if isinstance(stage, Norm):
            calls.append(f"{name}_norm({x}, {widths[-1]}, {weight}, {bias}, {_number(stage.eps)});")
            continue
        scales = "0"
        if stage.row_scales is not None:
            arrays[f"row_scales{at}"], scales = stage.row_scales, f"{name}_row_scales{at}"
        calls.append(f"{name}_dense({y}, {len(stage.bias)}, {x}, {widths[-1]}, {weight}, {scales}, {bias});")
        widths, x, y = [*widths, len(stage.bias)], y, x

    encoded = sum(leaf.width for leaf in policy.fields.values())
    is_int8 = any(isinstance(stage, Dense) and stage.row_scales is not None for stage in policy.stages)
    template = (resources.files(__package__) / "policy.h.template").read_text(encoding="ascii")
    return (
        Template(template.replace("${ending}", ending))
        .substitute(
            name=name,
            NAME=name.upper(),
            environment=re.sub(r"[^A-Za-z0-9_.:-]+", "_", env_name) or "an unnamed environment",
            format=state.FORMAT_VERSION,
            observations=len(counts),
            actions=actions.width,
            layout="\n".join(layout),
            arrays="\n".join(_array(f"{name}_{key}", values) for key, values in arrays.items()),
            weight_type="signed char" if is_int8 else "float",
            shifts=len(policy.shifts),
            inputs=widths[0],
            widest=max(*widths, encoded + len(policy.shifts)),
            clip=_number(policy.clip),
            calls="\n  ".join(calls),
            result=x,
            outputs=actions.outputs,
        )
        .encode("ascii")
    )
