"""A network or a policy as an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import FLOAT32, INT64
from minitensor.backends.memory import View
from minitensor.checks import needs_extra
from minitensor.policy.export import standalone, weights
from minitensor.policy.export.model import Model, Port
from minitensor.policy.export.onnx_graph import Graph, integers
from minitensor.policy.export.onnx_ops import Translator
from minitensor.policy.export.onnx_variables import Variables
from minitensor.policy.policy import Policy
from minitensor.policy.trace import record
from minitensor.tensor import Tensor

OPSET, IR_VERSION = 17, 8  # old enough for the runtimes that robots have


def _feed(graph: Graph, variables: Variables, port: Port, view: View) -> None:
    """Inside the graph, the batch is always the first axis."""
    axis = port.batch_axis
    if axis is None:
        variables.write(view, graph.expanded(port.name, port.shape), port.shape)
        return
    others = [other for other in range(len(port.shape)) if other != axis]
    x = graph.add("Transpose", port.name, perm=[axis, *others]) if axis else port.name
    variables.write(view, x, tuple(port.shape[other] for other in others))


def _result(graph: Graph, variables: Variables, port: Port, view: View) -> str:
    axis = port.batch_axis
    if axis is None:  # every row has the same
        return graph.add("Gather", variables.read(view, port.shape), np.int64(0), axis=0)
    before, (length, *after) = port.shape[:axis], port.shape[axis:]
    row = port.shape if length > 1 else (*before, *after)
    y = variables.read(view, row)
    if axis:
        y = graph.add("Transpose", y, perm=[*range(1, axis + 1), 0, *range(axis + 1, len(row) + 1)])
    if length > 1:  # each row of the batch has several places along the axis
        y = graph.add("Reshape", y, integers([*before, -1, *after]))
    return y


def _declared(onnx: Any, graph: Graph, port: Port) -> Any:
    shape: list[int | str] = list(port.shape)
    if port.batch_axis is not None:
        length = port.shape[port.batch_axis]
        shape[port.batch_axis] = "batch" if length == 1 else f"{length}*batch"
    return onnx.helper.make_tensor_value_info(port.name, graph.type_code(port.dtype), shape)


def _serialised(model: Model, name: str, properties: Mapping[str, str], int8: bool) -> bytes:
    onnx = needs_extra("onnx", "onnx", "exporting to ONNX")
    trace = model.trace
    graph = Graph(onnx)
    variables = Variables(graph)
    for port in model.inputs:
        if port.batch_axis is not None:
            graph.batch = graph.add("Shape", port.name, start=port.batch_axis, end=port.batch_axis + 1)
            break
    for port, view in zip(model.inputs, trace.inputs, strict=True):
        _feed(graph, variables, port, view)

    translator = Translator(graph, variables, int8)
    for op, finished in zip(trace.ops, trace.finished_buffers(), strict=True):
        translator.apply(op)
        for buffer in finished:
            variables.release(buffer)
    for port, view in zip(model.outputs, trace.outputs, strict=True):
        graph.add("Identity", _result(graph, variables, port, view), name=port.name)

    nodes, constants = graph.leading_to([port.name for port in model.outputs])
    inputs = [_declared(onnx, graph, port) for port in model.inputs]
    outputs = [_declared(onnx, graph, port) for port in model.outputs]
    result = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, name, inputs, outputs, constants),
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="minitensor",
    )
    onnx.helper.set_model_props(result, {"format": str(state.FORMAT_VERSION), **properties})
    onnx.checker.check_model(result, full_check=True)
    return bytes(result.SerializeToString())


def render_network(model: Model, name: str) -> bytes:
    return _serialised(model, name, {}, int8=False)


def render(policy: Policy, name: str, env_name: str, int8: bool = False) -> bytes:
    """A batched input for each field of the observation, and the output `action`.

    There may also be an input `mask`, and an input `state` with the output `next_state`.
    """
    weights.check_exportable(policy.trace, "policy")
    fields = standalone.fields_of(policy)
    others = standalone.other_inputs(policy)
    rows = [(tuple(leaf.shape), INT64 if leaf.categories else FLOAT32) for leaf in fields.values()]
    rows += [((width,), FLOAT32) for width in others.values()]

    def act(*given: Tensor) -> list[Tensor]:
        results = standalone.act(
            policy, given[: len(fields)], dict(zip(others, given[len(fields) :], strict=True))
        )
        return [*results.actions, *results.state]

    with selection.using(selection.named("numpy")):
        trace = record(act, *rows)
    input_names = [*fields, *others]
    output_names = standalone.action_names(policy) + (["next_state"] if policy.has_memory else [])
    inputs = [Port(port, x.shape, x.dtype, 0) for port, x in zip(input_names, trace.inputs, strict=True)]
    outputs = [Port(port, y.shape, y.dtype, 0) for port, y in zip(output_names, trace.outputs, strict=True)]
    return _serialised(Model(trace, inputs, outputs), name, {"environment": env_name}, int8)
