"""A policy as an ONNX model: a batched input for each field of the observation, and the output `action`."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra
from minitensor.policy.export.blueprint import Blueprint, Dense, Norm
from minitensor.spaces.actions import Actions, ChoiceActions
from minitensor.spaces.observations import Leaf

OPSET, IR_VERSION = 17, 8  # the first with LayerNormalization, so that old runtimes can load it


class _Graph:
    """Its own names start with a slash, which no field's does."""

    def __init__(self, onnx: Any) -> None:
        self.onnx, self.nodes, self.constants = onnx, list[Any](), list[Any]()

    def _name(self, value: str | Array) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(
            self.onnx.numpy_helper.from_array(np.asarray(value), f"/constant{len(self.constants)}")
        )
        return str(self.constants[-1].name)

    def __call__(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        name = name or f"/{kind}{len(self.nodes)}"
        self.nodes.append(
            self.onnx.helper.make_node(kind, list(map(self._name, inputs)), [name], **attributes)
        )
        return name

    def code(self, dtype: Any) -> int:
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def port(self, name: str, dtype: Any, shape: Any) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.code(dtype), ["batch", *shape])


def _encoded(add: _Graph, name: str, leaf: Leaf) -> str:
    flat = add("Reshape", name, np.array([0, int(np.prod(leaf.shape))]))
    if not leaf.categories:
        return flat
    elements = np.repeat(np.arange(len(leaf.categories)), leaf.categories)
    values = np.concatenate(
        [start + np.arange(n) for start, n in zip(leaf.starts, leaf.categories, strict=True)]
    )
    return add("Cast", add("Equal", add("Gather", flat, elements, axis=1), values), to=add.code(np.float32))


def _decoded(add: _Graph, x: str, actions: Actions) -> str:
    if isinstance(actions, ChoiceActions):
        scores = add("Add", add("Reshape", x, np.array([0, actions.width, actions.most])), actions.handicaps)
        return add("Add", add("ArgMax", scores, axis=2, keepdims=0), actions.starts)
    low, high, centre, reach = (np.ravel(part).astype(np.float32) for part in actions.bounds())
    x = add("Min", add("Max", add("Add", add("Mul", x, reach), centre), low), high)
    return x if actions.dtype.kind == "f" else add("Cast", add("Round", x), to=add.code(np.int64))


def render(policy: Blueprint, name: str, env_name: str) -> bytes:
    add = _Graph(onnx := needs_extra("onnx", "onnx", "exporting to ONNX"))
    vector = add("Concat", *(_encoded(add, *field) for field in policy.fields.items()), axis=1)
    count = len(policy.shifts)
    x = add("Sub", add("Gather", vector, policy.plus[:count], axis=1), policy.shifts)
    if len(policy.plus) > count:
        ends = (add("Gather", vector, picks[count:], axis=1) for picks in (policy.plus, policy.minus))
        x = add("Concat", x, add("Sub", *ends), axis=1)
    x = add("Clip", add("Mul", x, policy.scales), np.float32(-policy.clip), np.float32(policy.clip))
    for stage in policy.stages:
        if isinstance(stage, Dense):
            weight = (
                stage.weight
                if stage.row_scales is None
                else add("Mul", add("Cast", stage.weight, to=add.code(np.float32)), stage.row_scales[:, None])
            )
            x = add("Gemm", x, weight, stage.bias, transB=1)
        elif isinstance(stage, Norm):
            x = add("LayerNormalization", x, stage.weight, stage.bias, epsilon=float(stage.eps))
        else:
            x = add(stage.capitalize(), x)

    actions, whole = policy.actions, policy.actions.dtype.kind != "f"
    add("Reshape", _decoded(add, x, actions), np.array([-1, *actions.shape]), name="action")

    inputs = [
        add.port(field, np.int64 if leaf.categories else np.float32, leaf.shape)
        for field, leaf in policy.fields.items()
    ]
    output = add.port("action", np.int64 if whole else np.float32, actions.shape)
    graph = onnx.helper.make_graph(add.nodes, name, inputs, [output], add.constants)
    model = onnx.helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="minitensor",
    )
    onnx.helper.set_model_props(model, {"format": str(state.FORMAT_VERSION), "environment": env_name})
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())
