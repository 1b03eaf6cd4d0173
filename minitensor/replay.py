"""One recording of a captured function, with the places for its arguments and its results."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor import flags, trees
from minitensor.backends import conversion, dispatch, dtypes, passes, recording
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import FLOAT32, FLOAT64, DType
from minitensor.backends.memory import RunCount, View, row_major_strides
from minitensor.backends.ops import Op
from minitensor.backends.program import Program
from minitensor.capture_checks import StateCheck, Trace
from minitensor.parameter import Parameter
from minitensor.tensor import ArrayArgument, Number, Tensor, as_tensor, wrap

_WIDE = (dtypes.FLOAT64, dtypes.INT64, dtypes.INT32)  # what float32 cannot hold exactly
_LEAST_RELOCATED_BYTES = 2**15  # a smaller tensor is quicker to copy


def is_array(value: Any) -> bool:
    """Whether it is an array of NumPy's, or of another library's such as PyTorch."""
    if isinstance(value, Tensor | np.generic):
        return False
    return hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")


def _exact_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype.kind == "f" and dtype.itemsize > 4 else dtypes.for_data(dtype)


def array_stand_in(view: View, arguments: Any) -> Tensor:
    """What a function sees in place of an array. Beside a wide array, NumPy widens the narrow ones too."""
    arrays = (conversion.to_numpy(node) for node in trees.nodes(arguments) if is_array(node))
    is_wide = any(_exact_dtype(array.dtype) in _WIDE for array in arrays)
    return wrap(view, ArrayArgument if is_wide else Tensor)


def upload_array(value: Any, backend: Backend) -> View:
    """An array argument's values, with none of their digits lost."""
    array = conversion.to_numpy(value)
    return dispatch.upload(backend, conversion.to_array(array, _exact_dtype(array.dtype)))


def as_result(value: Any) -> Any:
    """What was computed from array arguments alone is returned as an ordinary tensor."""
    return as_tensor(value) if isinstance(value, ArrayArgument) else value


def _trace(function: Callable[..., Any], backend: Backend, arguments: Any) -> Trace:
    """Run the function while recording, with a tensor that has no value yet for each input."""
    slots: list[View] = []

    def new_slot(shape: tuple[int, ...], dtype: DType) -> View:
        slots.append(recording.allocate(backend, shape, dtype))
        return slots[-1]

    def stand_in(value: Any) -> Any:
        if isinstance(value, Parameter):  # used where it lies, so that its gradient comes with it
            return value
        if isinstance(value, Tensor):
            return wrap(new_slot(value.shape, value.view.dtype))
        if isinstance(value, float | np.floating):
            return wrap(new_slot((), FLOAT64), Number)
        if is_array(value):
            array = conversion.to_numpy(value)
            return array_stand_in(new_slot(array.shape, _exact_dtype(array.dtype)), arguments)
        return value

    with recording.record(backend) as recorded, flags.noting_conditions() as conditions:
        args, kwargs = stand_ins = trees.map_leaves(stand_in, arguments)
        nodes = list(trees.nodes(stand_ins))
        contents = [copy.copy(node) if isinstance(node, list | dict) else None for node in nodes]
        result = trees.map_leaves(as_result, function(*args, **kwargs))
        for node in trees.nodes((result, stand_ins)):
            if isinstance(node, Tensor):
                recording.check_usable(node.view, backend)
    return Trace(recorded, slots, nodes, contents, result, conditions)


def _has_same_items(before: Any, after: Any) -> bool:
    if len(before) != len(after) or (isinstance(before, dict) and list(before) != list(after)):
        return False
    return all(old is new for old, new in zip(trees.children(before), trees.children(after), strict=True))


def _narrowed(slot: View, ops: list[Op], results: list[View]) -> View:
    """A float64 input that is only ever used as float32 arrives as float32. This rewrites `ops`."""
    users = [op for op in ops if any(view.buffer is slot.buffer for view in op.views())]
    returned = {view.buffer for view in results}

    def only_narrows(op: Op) -> bool:
        out = op.outputs[0]
        is_cast = op.function == "copy" and out.dtype == FLOAT32
        return op.kind == "map" and out.buffer is not slot.buffer and (is_cast or op.dtype == FLOAT32)

    if slot.dtype != FLOAT64 or slot.buffer in returned or not all(map(only_narrows, users)):
        return slot
    slot.buffer.dtype = FLOAT32  # it has no memory yet
    ops[:] = [op._replace(dtype=FLOAT32) if op in users else op for op in ops]
    if len(users) != 1 or users[0].function != "copy":
        return slot

    # Where one copy is its only use, it arrives in that copy's place.
    (out,), (source,) = users[0].outputs, users[0].inputs
    assert isinstance(source, View)
    writers = [op for op in ops if any(view.buffer is out.buffer for view in op.outputs)]
    is_whole = (
        source.contiguous and out.contiguous and source.size == slot.size == out.buffer.size == out.size
    )
    if not is_whole or len(writers) != 1 or out.buffer.owner is None:
        return slot
    ops.remove(writers[0])
    return slot._replace(buffer=out.buffer)


class Replay:
    """Records `function` for arguments like these. `run` then repeats its work on new ones."""

    def __init__(self, function: Callable[..., Any], backend: Backend, args: Any, kwargs: Any) -> None:
        arguments = (args, kwargs)
        check = StateCheck(function, _objects_among(args, kwargs))
        trace_once = functools.partial(_trace, function, backend, arguments)
        trace = trace_once()
        check.verify(trace, trace_once)
        self.has_stale_arguments = check.watch_arguments()
        self.conditions = trace.conditions

        # A list or a dict that the function changed is one more result.
        self._result = trace.result
        self._stand_ins = trace.arguments
        self.changed_containers = [
            at
            for at, before in enumerate(trace.contents)
            if before is not None and not _has_same_items(before, trace.arguments[at])
        ]
        outputs = [trace.result]
        for at in self.changed_containers:
            nodes = trees.nodes(trace.arguments[at])
            outputs += [node for node in nodes if isinstance(node, Tensor) and self._position(node) is None]
        results = [node.view for node in trees.nodes(outputs) if isinstance(node, Tensor)]

        recorded = trace.recording
        recorded.ops = passes.drop_unused(recorded.ops, {view.buffer for view in trace.slots + results})
        arrays = {node.view for node in trace.arguments if isinstance(node, ArrayArgument)}
        self.slots = [
            _narrowed(slot, recorded.ops, results) if slot in arrays else slot for slot in trace.slots
        ]
        self.program = Program(recorded, self.slots + results)
        self.changed = [at for at, slot in enumerate(self.slots) if slot.buffer in self.program.written]
        self.changes_python_state = bool(self.changed_containers or self.conditions.changes)
        self.has_effects = bool(self.changed or self.changes_python_state) or any(
            buffer.owner is None for buffer in self.program.written
        )
        self._writers = [backend.writer(slot) for slot in self.slots]
        self._cloners = {view: backend.cloner(view) for view in results}
        self._choose_relocated(results)
        self._clone_result = self._cloners[self._result.view] if type(self._result) is Tensor else None
        self._count = RunCount()
        for buffer in recorded.assigned:
            buffer.replays = (*buffer.replays, self._count)

    def _choose_relocated(self, results: list[View]) -> None:
        """Large arguments are read where they lie, and large results are written where they will stay."""
        uses = Counter(view.buffer for view in self.slots + results)

        def can_relocate(view: View) -> bool:
            buffer = view.buffer
            is_whole = view.size == buffer.size and view.strides == row_major_strides(view.shape)
            is_own = buffer.owner is not None and uses[buffer] == 1
            is_large = buffer.nbytes >= _LEAST_RELOCATED_BYTES
            return self.program.relocate is not None and is_whole and is_own and is_large

        written = self.program.written
        self._relocates_slot = [can_relocate(slot) and slot.buffer not in written for slot in self.slots]
        returned = [node.view for node in trees.nodes(self._result) if isinstance(node, Tensor)]
        self._relocated_results = [view for view in returned if can_relocate(view) and view.buffer in written]
        self._new_results: dict[View, View] = {}  # of the present run
        for view in self._relocated_results:
            self._cloners[view] = functools.partial(self._new_results.pop, view)

    def is_aliased(self, inputs: list[Any]) -> bool:
        """Whether copying the inputs in and out would hide a write that eager code would see."""
        for at in self.changed:
            if type(inputs[at]) is not View and sum(given is inputs[at] for given in inputs) > 1:
                return True
        buffers = [given.buffer if type(given) is View else None for given in inputs]
        if not self.program.written.isdisjoint(buffers):
            return True
        changed = (buffers[at] for at in self.changed if buffers[at] is not None)
        return any(buffer in self.program.touched or buffers.count(buffer) > 1 for buffer in changed)

    def run(self, inputs: list[Any], repeats: int) -> Any:
        """Pass the inputs in, run the ops, and copy out the result and any input that they changed."""
        for at, given in enumerate(inputs):
            if type(given) is View:
                self._pass_tensor(at, given)
            else:
                self._writers[at](given)
        for view in self._relocated_results:
            self._new_results[view] = View.new(self.program.backend, view.shape, view.dtype)
            self._relocate(view, self._new_results[view])
        self.program.run(repeats)
        self._count.runs += 1
        if self.changed:
            self._copy_back(inputs)
        if self._clone_result:
            return wrap(self._clone_result())
        return None if self._result is None else trees.map_leaves(self._fresh, self._result)

    def _pass_tensor(self, at: int, given: View) -> None:
        backend = self.program.backend
        slot = self.slots[at]
        recording.check_usable(given, backend)
        if self._relocates_slot[at]:
            if given.strides == slot.strides:
                self._relocate(slot, given)
                return
            self._relocate(slot, slot)
        backend.copy(slot, given)

    def _relocate(self, view: View, place: View) -> None:
        assert self.program.relocate
        self.program.relocate(view.buffer, place)

    def _copy_back(self, inputs: list[Any]) -> None:
        backend = self.program.backend
        for at in self.changed:
            given = inputs[at]
            if type(given) is View:
                backend.copy(given, self.slots[at])
                dispatch.note_assignment(given)
            else:
                given[...] = backend.read(self.slots[at])

    def update_containers(self, args: Any, kwargs: Any) -> None:
        """After a run, change the caller's lists and dicts as the function changed their stand-ins."""
        given = list(trees.nodes((args, kwargs)))

        def actual(value: Any) -> Any:
            position = self._position(value)
            if position is not None:
                return given[position]
            if isinstance(value, tuple | list | dict):
                return trees.map_children(actual, value)
            if isinstance(value, ArrayArgument):
                return self.program.backend.read(value.view)
            return self._fresh(value)

        for at in self.changed_containers:
            refill(given[at], trees.map_children(actual, self._stand_ins[at]))

    def _position(self, value: Any) -> int | None:
        """Which node of the arguments `value` stands in for, if any."""
        if not isinstance(value, Tensor | tuple | list | dict):
            return None
        return next((at for at, stand_in in enumerate(self._stand_ins) if stand_in is value), None)

    def _fresh(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, Number):
            return self.program.backend.read(value.view).item()
        return wrap(self._cloners[value.view]())


def refill(container: Any, contents: Any) -> None:
    """Give a list or a dict new contents, in place."""
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)


def _objects_among(args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """The arguments that are neither inputs nor containers of them, each with a name for messages."""
    named = {f"args[{at}]": arg for at, arg in enumerate(args)} | kwargs
    return [
        (name, node)
        for name, argument in named.items()
        for node in trees.nodes(argument)
        if not isinstance(node, Tensor | tuple | list | dict | int | float | str | None)
        and not is_array(node)
    ]
