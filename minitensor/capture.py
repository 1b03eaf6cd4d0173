"""`capture`: record a function's ops once, then replay them with no Python in between."""

from __future__ import annotations

import copy
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import numpy as np

from minitensor import flags, python_state, trees
from minitensor.backends import conversion, recording, selection
from minitensor.backends.base import Backend
from minitensor.backends.memory import View
from minitensor.checks import whole_number
from minitensor.parameter import Parameter
from minitensor.replay import Replay, array_stand_in, as_result, is_array, refill, upload_array
from minitensor.tensor import Tensor

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")

MAX_RECORDINGS = 16  # a function; the least recently used goes first
_EVICTIONS_BEFORE_WARNING = 50


def _key_of(value: Any, inputs: list[Any]) -> Hashable:
    """What a recording depends on in `value`. Its inputs are added to `inputs`, depth first."""
    kind: Any = type(value)
    if kind is Tensor:
        view = value.view
        inputs.append(view)
        return view.shape, view.buffer.dtype
    if kind is np.ndarray and value.dtype.kind == "f":  # the usual observation, kept quick
        inputs.append(value)
        return kind, value.shape, value.dtype
    if kind is bool or kind is int or value is None:
        return kind, value
    if isinstance(value, (float, np.floating)):
        inputs.append(value)
        return float
    if isinstance(value, (tuple, list)):
        return kind, *[_key_of(item, inputs) for item in value]
    if isinstance(value, dict):
        return dict, *[(name, _key_of(item, inputs)) for name, item in value.items()]
    if isinstance(value, Parameter):
        return value.view
    if isinstance(value, Tensor):
        inputs.append(value.view)
        return value.shape, value.view.dtype
    if is_array(value):
        array = conversion.to_numpy(value)
        conversion.to_array(array)  # raises if no tensor can hold it
        inputs.append(array)
        return np.ndarray, array.shape, array.dtype
    if kind.__hash__ is None:
        raise TypeError(
            f"a captured function cannot take a {kind.__name__}: "
            "pass tensors, arrays, floats, hashable values, or tuples, lists and dicts of them"
        )
    return _key_of_object(value)


def _key_of_object(value: Any) -> Hashable:
    """An object's own `==` may ignore an attribute, or compare tensors by value, so it is not asked."""
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__:
        return kind, value
    if isinstance(value, Tensor):
        return value.view
    if isinstance(value, tuple):
        return kind, *map(_key_of_object, value)
    if kind.__hash__ is None or is_array(value):
        return kind, id(value)  # the recording keeps it alive, and watches its contents
    if isinstance(value, python_state.PLAIN) or not python_state.is_users(kind.__module__):
        return kind, value
    attributes = python_state.attributes_of(value)
    return kind, *[(name, _key_of_object(item)) for name, item in attributes.items()]


class Captured(Generic[P, R]):
    """A function under `capture`. With a `backend`, it ignores which one is current."""

    def __init__(self, function: Callable[P, R], backend: Backend | None = None) -> None:
        if not callable(function):
            raise TypeError(f"capture takes a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._backend = backend
        self._replays: dict[tuple[Hashable, flags.Conditions], Replay] = {}
        self._latest: tuple[Hashable, Replay | None] = (None, None)  # comparing is quicker than hashing
        self._evictions = 0
        self._lock = threading.RLock()  # a recording's memory serves one call at a time

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Replay the recording for arguments like these, making it first if there is none."""
        return self._call(1, args, kwargs)

    def repeat(self, count: int, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `count` times without coming back to Python, and return the last result."""
        return self._call(whole_number("count", count), args, kwargs)

    def _call(self, repeats: int, args: Any, kwargs: Any) -> R:
        if recording.active() is not None:  # inside another capture, whose recording this joins
            return self._call_plainly(repeats, args, kwargs)
        inputs: list[Any] = []
        signature = []
        for arg in args:
            signature.append(_key_of(arg, inputs))
        if kwargs:
            signature += [None, _key_of(kwargs, inputs)]  # no argument's own key is None
        tensor_backend = None
        for given in inputs:
            if type(given) is View:
                tensor_backend = given.buffer.backend
                break
        backend = self._backend or tensor_backend or selection.current()
        key = backend, flags.predicting.get(), *signature
        with self._lock:
            latest_key, replay = self._latest
            if (
                replay is None
                or key != latest_key
                or replay.has_stale_arguments
                or not replay.conditions.hold()
            ):
                replay = self._replay_for(key, backend, args, kwargs)
            if replay.has_effects:
                # Under `predict` every write must be seen, so that it can be undone.
                may_alias = tensor_backend or replay.changed
                if recording.undo_log() or (may_alias and replay.is_aliased(inputs)):
                    with selection.using(backend):
                        return self._call_plainly(repeats, args, kwargs)
                if replay.changes_python_state:
                    return self._call_one_by_one(replay, inputs, repeats, args, kwargs)
            result: R = replay.run(inputs, repeats)
            return result

    def _replay_for(self, key: Hashable, backend: Backend, args: Any, kwargs: Any) -> Replay:
        fitting = (entry for entry in reversed(self._replays) if entry[0] == key and entry[1].hold())
        entry = next(fitting, None)
        replay = None if entry is None else self._replays.pop(entry)
        if replay and replay.has_stale_arguments and replay.has_stale_arguments():
            replay = None
            self._count_eviction()
        if replay is None:
            self._latest = (None, None)
            replay = Replay(self._function, backend, args, kwargs)
        self._replays[key, replay.conditions] = replay
        self._latest = (key, replay)
        if len(self._replays) > MAX_RECORDINGS:
            del self._replays[next(iter(self._replays))]
            self._count_eviction()
        return replay

    def _count_eviction(self) -> None:
        self._evictions += 1
        if self._evictions == _EVICTIONS_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'a function')} keeps being recorded afresh, which is slower "
                "than eager code: a shape, an int or an object's attribute changes too often. Pass a counter "
                "as a float or a tensor, and tensors as arguments of their own",
                stacklevel=5,
            )

    def _call_one_by_one(self, replay: Replay, inputs: list[Any], repeats: int, args: Any, kwargs: Any) -> R:
        """Each call changes a mode, or a list or a dict among the arguments, and the next must see that."""
        result: R = replay.run(inputs, 1)
        replay.update_containers(args, kwargs)
        replay.conditions.apply_changes()
        for _ in range(repeats - 1):
            result = self._call(1, args, kwargs)
        return result

    def _call_plainly(self, repeats: int, args: Any, kwargs: Any) -> R:
        """Run the function itself. It sees arrays as tensors, as it does when recorded."""
        arrays: dict[int, tuple[Any, Tensor]] = {}

        def stand_in(value: Any) -> Any:
            if isinstance(value, tuple | list | dict):
                has_array = any(map(is_array, trees.nodes(value)))
                if not has_array:
                    return value
                twin = trees.map_children(stand_in, value)
                if not isinstance(value, tuple):
                    containers.append((value, twin))
                return twin
            if is_array(value) and id(value) not in arrays:
                view = upload_array(value, selection.current())
                arrays[id(value)] = (value, array_stand_in(view, (args, kwargs)))
            return arrays[id(value)][1] if is_array(value) else value

        containers: list[tuple[Any, Any]] = []
        given_args, given_kwargs = stand_in((args, kwargs))
        for _ in range(repeats):
            result = self._function(*given_args, **given_kwargs)

        # What the function changed, it changes for the caller.
        originals = {id(twin): original for original, twin in (*arrays.values(), *containers)}
        for container, twin in containers:
            refill(container, trees.map_children(lambda item: originals.get(id(item), item), twin))
        for array, tensor in arrays.values():
            if tensor.view.buffer.version and recording.active() is None:
                conversion.to_numpy(array)[...] = tensor.numpy()
        plain: R = trees.map_leaves(as_result, result) if arrays else result
        return plain

    @overload
    def __get__(self, instance: None, owner: type) -> Captured[P, R]: ...

    @overload
    def __get__(
        self: Captured[Concatenate[Any, Rest], R], instance: object, owner: type
    ) -> Captured[Rest, R]: ...

    def __get__(self, instance: object, owner: type) -> Captured[Any, R]:
        """As a method: each instance has its own recordings."""
        if instance is None:
            return self
        bound: dict[int, Captured[Any, R]] = vars(instance).setdefault("_captured_methods", {})
        method = bound.get(id(self))
        if method is None or method.__wrapped__.__self__ is not instance:  # type: ignore[attr-defined]
            method = bound[id(self)] = Captured(self._function.__get__(instance, owner))
        return method

    def __deepcopy__(self, memo: dict[int, Any]) -> Captured[P, R]:
        return Captured(copy.deepcopy(self._function, memo), self._backend)


def capture(function: Callable[P, R]) -> Captured[P, R]:
    """Record `function` on first use and replay it from then on: the same result, faster.

    Tensor, array and float arguments are inputs. Their shapes, and all other arguments, choose the
    recording, as the layers' modes do. Tensors that the function reaches in any other way are read and
    written where they lie; Python values, and the branches taken on them, are frozen when it is recorded.
    A function that carries state from call to call in a Python variable gets an error or a warning.
    """
    return Captured(function)
