"""What one call of a layer leaves for its backward pass, and the checks that it is still good."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType, SimpleNamespace
from typing import Any

from minitensor import flags, python_state
from minitensor.backends import recording
from minitensor.backends.memory import Buffer
from minitensor.nn.changes import STRUCTURE, is_layer
from minitensor.nn.mode import MODE_KEY
from minitensor.parameter import Parameter
from minitensor.python_state import MISSING
from minitensor.replay import refill
from minitensor.tensor import Tensor

# A buffer's `sources` map each layer's id to the number of the forward pass that its values come from.
# If they come from an earlier pass too, its number is under the negative of the id.
PREDICTED = 0  # in place of a pass's number
LOSS = 0  # in place of a layer's id: the values come from a loss's gradient

# The layer whose method is running, and its ForwardPass or BackwardPass. Under `predict` it is NO_PASS.
running: ContextVar[tuple[Any, Any]] = ContextVar("layer", default=(None, None))
NO_PASS = object()

# A buffer as a pass found it: with its version, and its count of writes.
Marked = tuple[Buffer, int, int]

_pass_numbers = itertools.count(1)
_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_SIMPLE = frozenset((int, float, bool, str, frozenset, type(None)))
_CONTAINERS = (tuple, list, dict)


class ForwardPass:
    """One call of a layer or a loss."""

    # One is made for every call, and most keep several of these defaults, so making one does not set them.
    layer_id = 0
    inputs: Sequence[tuple[int, Mapping[int, int]]] = ()  # each input tensor's id and sources
    input: Any = None  # the first, kept only for a listener
    inner: Any = _NOTHING  # by id, each layer that it called, and a list of those calls
    output: Any = None  # its shape and dtype, nested as the output is
    attributes: Mapping[str, Any] = _NOTHING  # all of the layer's, as the call left them
    kept_names: Collection[str] = ()  # of those that `forward` assigns
    contents: Sequence[tuple[Any, Any]] = ()  # each container among the attributes, and a copy of it
    kept: Sequence[Marked] = ()
    weights: Sequence[Marked] = ()
    state: Mapping[str, Marked] = _NOTHING
    has_had_backward = False
    latest_finished = 0  # the number of the layer's latest earlier call that has had a backward pass

    def __init__(self, sources: Mapping[int, int] = _NOTHING) -> None:
        self.number = next(_pass_numbers)
        self.sources = sources  # of a layer's output, or of a loss's prediction
        recorded = recording.active()
        self.recorded_in = recorded and recorded.identity

    def __deepcopy__(self, memo: dict[Any, Any]) -> None:
        """A layer's copy has had no forward pass."""

    def note_call(self, layer: Any, call: ForwardPass) -> None:
        """An inner layer has run."""
        if not self.inner:
            self.inner = {}
        if id(layer) in self.inner:
            self.inner[id(layer)][1].append(call)
        else:
            self.inner[id(layer)] = (layer, [call])

    def keep(self, layer: Any, before: dict[str, Any]) -> None:
        """Note what the backward pass may read, as it is now. `before` is the attributes before the call."""
        self.attributes = attributes = layer.__dict__.copy()
        previous = attributes.pop("latest_forward_pass", None)
        if flags.predicting.get():
            attributes[MODE_KEY] = False
        kept_names: Collection[str] = ()
        if previous:
            kept_names = previous.kept_names
            self.latest_finished = previous.number if previous.has_had_backward else previous.latest_finished
        self.kept = kept = []
        self.weights = weights = []
        for name, value in attributes.items():
            kind = type(value)
            if kind is Parameter:
                buffer = value.view.buffer
                weights.append((buffer, buffer.version, buffer.writes if buffer.replays else buffer.version))
                continue
            if name not in kept_names and (name not in before or before[name] is not value):
                kept_names = {*kept_names, name}
            if kind in _SIMPLE:
                continue
            for tensor in (value,) if kind is Tensor else self._search(value):
                buffer = tensor.view.buffer
                marked = (buffer, buffer.version, buffer.writes if buffer.replays else buffer.version)
                if kind is not Tensor and isinstance(tensor, Parameter):
                    weights.append(marked)
                elif name in kept_names:
                    kept.append(marked)
                elif name in layer.state_tensor_names:
                    self.state = {**self.state, name: marked}
        self.kept_names = kept_names

    def _search(self, value: Any) -> list[Tensor]:
        """The tensors in an attribute. Containers are copied, since a later call may refill them."""
        found: list[Tensor] = []
        contents = list(self.contents)
        waiting = [value]
        for item in waiting:  # it grows as the search goes
            if type(item) in _SIMPLE or is_layer(item):  # a layer keeps its own
                continue
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, _CONTAINERS):
                waiting += item.values() if isinstance(item, dict) else item
                if not isinstance(item, tuple):
                    contents.append((item, _copy_of(item)))
            elif isinstance(item, deque):
                contents.append((item, list(item)))
            elif _is_helper(item):
                contents.append((item.__dict__, item.__dict__.copy()))
        self.contents = contents
        return found

    def check(self, layer: Any) -> None:
        """Raise or warn if something that the backward pass needs has changed since."""
        name = type(layer).__name__
        recorded = recording.active()
        if self.recorded_in is not (recorded and recorded.identity):
            raise RuntimeError(
                f"{name}'s latest forward pass and this compute_gradient() are not in the same captured "
                "function: what a forward pass keeps cannot escape from one, or enter it"
            )
        if self.inner and self.attributes.get(STRUCTURE.key) != layer.__dict__.get(STRUCTURE.key):
            raise RuntimeError(f"the layers in {name} have changed since its forward pass: run it again")
        kept = self.kept
        if self.state and self is layer.latest_forward_pass:  # for an earlier pass, see `restored`
            kept = [*kept, *self.state.values()]
        is_stale = False
        for buffer, version, writes in kept:
            if buffer.version != version:
                raise RuntimeError(
                    f"a tensor that {name} kept for its backward pass has been changed in place since the "
                    "forward pass: write `y = y + z` instead of `y += z`, or pass a copy()"
                )
            if buffer.replays and buffer.writes != writes:
                is_stale = True
        for buffer, version, writes in self.weights:
            if buffer.version != version or (buffer.replays and buffer.writes != writes):
                is_stale = True
        if is_stale:
            warnings.warn(
                f"{name}'s weights, or a tensor that it kept, have changed since its forward pass, so this "
                "gradient mixes old values with new ones. Call compute_gradient() before optimizer.step(), "
                "or run the forward pass again",
                stacklevel=3,
            )

    def is_current(self, layer: Any) -> bool:
        """Whether the layer's attributes and mode are still this call's."""
        has_same_mode = self.attributes.get(MODE_KEY) is layer.__dict__.get(MODE_KEY)
        return has_same_mode and self is layer.latest_forward_pass

    @contextmanager
    def restored(self, layer: Any) -> Iterator[None]:
        """Within the block, the layer is as this call left it."""
        old = {MODE_KEY: self.attributes.get(MODE_KEY, MISSING)}
        refilled = []
        latest = layer.latest_forward_pass
        if self is not latest:
            for name, value in latest.attributes.items():
                then = self.attributes.get(name, MISSING)
                if name in latest.kept_names or then is not value:
                    old[name] = then
            for name, (buffer, _, writes) in self.state.items():
                if buffer.writes != writes:
                    old[name] = _Overwritten(f"{type(layer).__name__}.{name}")
            refilled = [(held, items) for held, items in self.contents if not _has_items(held, items)]

        newer = {name: layer.__dict__.get(name, MISSING) for name in old}
        newer_contents = [(held, _copy_of(held)) for held, _ in refilled]
        _install(layer, old, refilled)
        try:
            yield
        finally:
            _install(layer, newer, newer_contents)


class _Overwritten(Tensor):
    """Stands for state that a later call has changed. A backward pass that does not read it is right."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def view(self) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{self.name} has been changed in place since the call that this gradient is for. "
            "In forward(), keep a copy() of it in another attribute for compute_gradient() to read"
        )


def _is_helper(value: Any) -> bool:
    """Whether it is a loss, or an object of the user's, in whose attributes a layer might keep something."""
    kind = type(value)
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    is_loss = hasattr(kind, "latest_forward_pass")
    return has_attributes and (is_loss or kind is SimpleNamespace or python_state.is_users(kind.__module__))


def _copy_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _has_items(container: Any, items: Any) -> bool:
    def identities(held: Any) -> Any:
        if isinstance(held, dict):
            return {key: id(item) for key, item in held.items()}
        return list(map(id, held))

    return bool(identities(container) == identities(items))


def _install(layer: Any, attributes: dict[str, Any], contents: list[tuple[Any, Any]]) -> None:
    for name, value in attributes.items():
        if value is MISSING:
            layer.__dict__.pop(name, None)
        else:
            layer.__dict__[name] = value
    for container, items in contents:
        refill(container, items)
    flags.note_change()


def latest_pass(owner: Any) -> ForwardPass:
    """The latest call of a layer or a loss."""
    forward: ForwardPass | None = owner.latest_forward_pass
    if forward is None:
        raise RuntimeError(
            f"{type(owner).__name__}.compute_gradient() has no forward pass to go back through: "
            "call it on an input first (predict() keeps nothing)"
        )
    return forward


def tensors_in(value: Any) -> Sequence[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return (value,)
    found: list[Tensor] = []
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, _CONTAINERS):
                found += tensors_in(item)
    return found


def sources_of(value: Any) -> Mapping[int, int]:
    """The sources of all the tensors in nested tuples, lists and dicts."""
    sources = _NOTHING
    for tensor in tensors_in(value):
        sources = recording.merged_sources(sources, tensor.view.buffer.sources)
    return sources


def note_source(buffer: Buffer, layer: Any, number: int) -> None:
    """Mark an output as coming from the layer's pass of this number."""
    key = id(layer)
    sources = {**buffer.sources, key: number}
    if key in buffer.sources:
        sources[-key] = buffer.sources[key]
    buffer.sources = sources
