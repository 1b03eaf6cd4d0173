"""Layer: the base class of everything with a forward and a backward pass."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minitensor import state, trees
from minitensor.backends import conversion, dtypes, recording
from minitensor.nn import bookkeeping, changes, prediction
from minitensor.nn.forward_pass import ForwardPass, running, tensors_in
from minitensor.nn.mode import Mode
from minitensor.parameter import Parameter
from minitensor.tensor import COPY_FLOATS_AS, Tensor

Self = TypeVar("Self", bound="Layer")


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(..., strict=False)` left out."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Layer:
    """Subclass it, assign `Parameter`s and other layers to attributes, and write two methods.

    `forward(x)` keeps whatever the backward pass needs in attributes. `compute_gradient(dy)` adds to each
    parameter's `grad` and returns the input's gradient. `predict` and `parameters=False` then just work.
    """

    training = Mode()
    """True at first, and False after `eval()` or inside `predict`."""
    latest_forward_pass: ForwardPass | None = None
    """Keep it after a call, to go back through that call later: `compute_gradient(dy, forward_pass=...)`."""
    state_tensor_names: tuple[str, ...] = ()  # of the plain tensors that it was built with

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = inspect.getattr_static(cls, "training")
        if isinstance(declared, bool):
            cls.training = Mode(declared)
        managers = {"forward": bookkeeping.managed_forward, "compute_gradient": bookkeeping.managed_backward}
        for name, manage in managers.items():
            author = next(base for base in cls.__mro__ if name in vars(base))
            if author is cls or not issubclass(author, Layer):  # another Layer's is managed already
                setattr(cls, name, manage(vars(author)[name]))

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the output, and keep what the backward pass needs in attributes."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x)")

    def compute_gradient(self, dy: Any, parameters: Any = True, *args: Any, **kwargs: Any) -> Tensor:
        """Given d(loss)/d(output) for the latest forward pass, return d(loss)/d(input).

        Adds to the parameters' gradients, unless `parameters=False`. `forward_pass=` names an earlier pass.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_gradient(dy)")

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run `forward`."""
        return self.forward(x, *args, **kwargs) if args or kwargs else self.forward(x)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The output in evaluation mode. It keeps nothing, changes no state and disturbs no backward pass."""
        output: Tensor = prediction.predict(self, x, args, kwargs)
        return output

    def train(self: Self, mode: bool = True) -> Self:
        """Put this layer and every layer inside it in training mode, or with False in evaluation mode."""
        if not isinstance(mode, bool):
            raise TypeError(f"train(mode) takes True or False, got {type(mode).__name__}")
        _set_mode(self, mode, {id(self)})
        return self

    def eval(self: Self) -> Self:
        """Put this layer and every layer inside it in evaluation mode."""
        if _overrides_train(self):
            self.train(False)
        else:
            Layer.train(self, False)
        return self

    def named_members(self) -> Mapping[str, Any]:
        """Where to look for parameters, by the names that they get in a state dict."""
        return vars(self)

    def named_tensors(self) -> dict[str, Tensor]:
        """Parameters, and the tensors that layers were built with, in order; a shared one comes once."""
        seen: set[int] = set()

        def search(name: str, value: Any, is_state: bool) -> Iterator[tuple[str, Tensor]]:
            if id(value) in seen:
                return
            if isinstance(value, Parameter) or (is_state and isinstance(value, Tensor)):
                seen.add(id(value))
                yield name[1:], value
            elif isinstance(value, Layer):
                seen.add(id(value))
                for key, member in value.named_members().items():
                    yield from search(f"{name}.{key}", member, key in value.state_tensor_names)
            elif isinstance(value, list | tuple | dict):
                for place, member in value.items() if isinstance(value, dict) else enumerate(value):
                    yield from search(f"{name}.{place}", member, False)

        return dict(search("", self, False))

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, with its key in the state dict."""
        return [
            (name, tensor) for name, tensor in self.named_tensors().items() if isinstance(tensor, Parameter)
        ]

    def parameters(self) -> list[Parameter]:
        """Each parameter once, those of inner layers included."""
        return [parameter for _, parameter in self.named_parameters()]

    def zero_grad(self) -> None:
        """Discard the parameters' gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        """Freeze every parameter with False, or unfreeze them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def state_dict(self) -> state.StateDict:
        """Copies of the parameters and of the other state, as NumPy arrays."""
        return state.snapshot(self.named_tensors())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Take what `state_dict()` gave, here or in PyTorch. A state that does not fit changes nothing.

        With `strict=False`, keys that only one side has are skipped, and returned. Shapes must still match.
        """
        tensors = self.named_tensors()
        skipped = IncompatibleKeys([], [])
        if isinstance(state_dict, Mapping):
            state_dict = {name: _as_array(value) for name, value in state_dict.items()}
            if not state_dict.keys() <= tensors.keys():
                state_dict = _without_aliases(self, tensors, state_dict)
            if not strict:
                skipped.missing_keys.extend(name for name in tensors if name not in state_dict)
                skipped.unexpected_keys.extend(name for name in state_dict if name not in tensors)
                tensors = {name: tensor for name, tensor in tensors.items() if name in state_dict}
                state_dict = {name: state_dict[name] for name in tensors}
        state.restore(tensors, state_dict)
        return skipped

    def copy(self: Self, dtype: Any = None) -> Self:
        """The same layer in its own memory, with no gradients and no forward pass: a target network."""
        memo: dict[Any, Any] = {} if dtype is None else {COPY_FLOATS_AS: dtypes.parse_float(dtype)}
        return copy.deepcopy(self, memo)

    def __deepcopy__(self: Self, memo: dict[Any, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        for tensor in tensors_in(vars(self)):
            if tensor.view.buffer.owner is not None:  # kept from a recording, so it has no value
                memo[id(tensor)] = tensor
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        current, _ = running.get()
        if current is self and not isinstance(old, Parameter):  # `forward` is keeping something
            object.__setattr__(self, name, value)
            return
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and replacing it would stop its training: "
                f"assign into it with `layer.{name}[...] = value`"
            )
        if name == "requires_grad" and name not in changes.names_in_passes(self):
            warnings.warn(
                f"setting {type(self).__name__}.requires_grad does not freeze or unfreeze its parameters: "
                f"call layer.requires_grad_({value})",
                stacklevel=2,
            )
        if current is None and not recording.active():
            changes.note_assignment(self, name, value)
        is_being_built = self.latest_forward_pass is None
        if type(value) is Tensor and is_being_built and name not in self.state_tensor_names:
            super().__setattr__("state_tensor_names", (*self.state_tensor_names, name))
        super().__setattr__(name, value)


def _as_array(value: Any) -> Any:
    """PyTorch gives NumPy no tensor that needs a gradient."""
    return conversion.to_numpy(value.detach() if hasattr(value, "detach") else value)


def _member_at(value: Any, path: str) -> Any:
    """What a key such as "encoder.0.weight" leads to, or None."""
    for name in path.split("."):
        if isinstance(value, Layer):
            value = value.named_members()
        elif isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            return None
        value = next((member for key, member in value.items() if str(key) == name), None)
    return value


def _without_aliases(layer: Layer, tensors: dict[str, Tensor], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch lists a shared tensor under each of its names. Only the first is needed."""
    first_names = {id(tensor): name for name, tensor in tensors.items()}
    arrays = dict(arrays)
    for alias in [key for key in arrays if key not in tensors]:
        name = first_names.get(id(_member_at(layer, str(alias))))
        if name is None or name not in arrays:
            continue
        if not np.array_equal(arrays.pop(alias), arrays[name], equal_nan=True):
            raise ValueError(f"{name!r} and {alias!r} are one tensor here, but differ in the state dict")
    return arrays


def _overrides_train(layer: Layer) -> bool:
    """Whether it has its own `train(mode)`. A `train` with other arguments is for something else."""
    train = type(layer).train
    if train is Layer.train or not inspect.isfunction(train):
        return False
    return list(inspect.signature(train).parameters)[1:] == ["mode"]


def _set_mode(layer: Layer, mode: bool, seen: set[int]) -> None:
    if isinstance(inspect.getattr_static(layer, "training"), Mode) and "training" not in vars(layer):
        layer.training = mode
    for inner in trees.nodes(dict(layer.named_members())):
        if isinstance(inner, Layer) and id(inner) not in seen:
            seen.add(id(inner))
            if _overrides_train(inner):
                inner.train(mode)
            else:
                _set_mode(inner, mode, seen)


def refuse_tuple(layer: object, x: object) -> None:
    """Raise if `x` is the several outputs of another layer."""
    if isinstance(x, tuple) and tensors_in(x):
        raise TypeError(
            f"{layer} takes one Tensor, got a tuple of {len(x)}. If a GRU or an LSTM comes before it, "
            "give that returns='output' or returns='last'"
        )


def check_tensor(layer: Layer, x: object) -> None:
    """Raise unless `x` is a tensor."""
    refuse_tuple(layer, x)
    if not isinstance(x, Tensor):
        raise TypeError(f"{layer} takes a Tensor, got {type(x).__name__}: wrap it in Tensor(...)")


def check_input(layer: Layer, x: Tensor, features: int, like: Tensor) -> None:
    """Raise unless `x` is a tensor of shape (..., features) and of `like`'s dtype."""
    if type(x) is not Tensor:
        check_tensor(layer, x)
    if x.view.shape[-1:] != (features,):
        raise ValueError(f"{layer} takes inputs of shape (..., {features}), got shape {x.shape}")
    if x.dtype != like.dtype:
        raise TypeError(f"{layer} takes {like.dtype} inputs, got {x.dtype}: use x.astype('{like.dtype}')")
