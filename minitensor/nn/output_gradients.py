"""The arguments of `compute_gradient`: a gradient for each output, of its shape and dtype."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minitensor import trees
from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import DType
from minitensor.backends.memory import Shape
from minitensor.functions import zeros
from minitensor.tensor import Tensor


class Like(NamedTuple):
    """What a tensor was like. It holds none of its memory."""

    shape: Shape
    dtype: DType
    backend: Backend

    def fits(self, tensor: Tensor) -> bool:
        view = tensor.view
        return view.shape == self.shape and view.buffer.dtype == self.dtype


def describe(output: Any) -> Any:
    """A `Like` for each tensor, in nested lists and dicts as in the output."""
    if isinstance(output, Tensor):
        return Like(output.shape, output.dtype, output.view.buffer.backend)
    if isinstance(output, dict):
        return {name: describe(item) for name, item in output.items()}
    return [describe(item) for item in output] if isinstance(output, tuple | list) else None


class Signature(NamedTuple):
    """How one `compute_gradient` takes its gradients."""

    names: list[str]  # of its positional arguments, but for `parameters`
    required: int  # how many of those have no default
    most: int  # how many are required, or None by default
    takes_flag: bool  # whether it has a `parameters` argument
    takes_any_number: bool
    handles_none: bool  # the built-in layers skip the work for an unused output

    @staticmethod
    def of(backward: Callable[..., Any]) -> Signature:
        _, *arguments = inspect.signature(backward).parameters.values()
        own = [one for one in arguments if one.name != "parameters"]
        positional = [one for one in own if one.kind <= one.POSITIONAL_OR_KEYWORD]
        required = max(sum(one.default is one.empty for one in positional), 1)
        return Signature(
            names=[one.name for one in positional],
            required=required,
            most=required + sum(one.default is None for one in positional[required:]),
            takes_flag=len(own) < len(arguments),
            takes_any_number=any(one.kind == one.VAR_POSITIONAL for one in own),
            handles_none=str(backward.__module__).startswith("minitensor."),
        )

    def in_order(self, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """`given`, followed by the gradients that came by name. Those are removed from `named`."""
        if not given and "dy" in named and "dy" not in self.names:  # the base class's name for the first
            given = (named.pop("dy"),)
        names = self.names[len(given) : self.most]
        while names and names[-1] not in named:
            names.pop()
        return (*given, *[named.pop(name, None) for name in names])

    def ends_in_flag(self, given: tuple[Any, ...]) -> bool:
        """Whether the last of the positional arguments is `parameters`."""
        return len(given) > self.required and isinstance(given[-1], int | np.bool_)

    def fitted(self, layer: Any, given: tuple[Any, ...], output: Any) -> tuple[Any, ...]:
        """The arguments to pass on. Several gradients may come as one tuple, or as an argument each."""
        if not given:
            if not self.names:  # a loss written as a layer
                return given
            raise TypeError(f"{_method(layer)} needs the gradient of the output")
        if isinstance(output, Like):
            _check(layer, given[0], output, "the latest output's")
            return given
        if not isinstance(output, list):
            return (self._checked(layer, given[0], output, "output"), *given[1:])

        if len(given) == 1 and isinstance(given[0], Tensor):
            self._check_alone(layer, given[0], output)
            return given
        is_packed = len(given) == 1 and isinstance(given[0], tuple | list)
        gradients = given[0] if is_packed else given
        if len(gradients) != len(output):  # some outputs may have no gradient, and which is not known
            return given
        gradients = self._checked(layer, gradients, output, "output")
        if is_packed:
            is_spread = self.most >= len(output) > 1
        else:
            is_spread = len(given) == 1 or len(self.names) > 1 or self.takes_any_number
        return tuple(gradients) if is_spread else (gradients,)

    def _check_alone(self, layer: Any, gradient: Tensor, outputs: list[Any]) -> None:
        """One gradient for several outputs is the first's, or that of whichever alone has one."""
        candidates = outputs[:1] if self.most > 1 else trees.nodes(outputs)
        likes = [like for like in candidates if isinstance(like, Like)]
        if likes:
            like = next((like for like in likes if like.shape == gradient.shape), likes[0])
            if like.dtype.kind == "f":
                _check(layer, gradient, like, "the latest output's")

    def _checked(self, layer: Any, gradient: Any, like: Any, name: str) -> Any:
        """The gradient of a part of a nested output. None stands for zeros."""
        if gradient is None:
            return None if self.handles_none else _zeros_like(like)
        if isinstance(like, Like):
            if like.dtype.kind == "f":
                gradient = Tensor(gradient) if isinstance(gradient, np.ndarray) else gradient
                _check(layer, gradient, like, f"{name}'s")
            return gradient
        if isinstance(like, dict) and isinstance(gradient, dict):
            return {
                key: self._checked(layer, item, like.get(key), f"{name}[{key!r}]")
                for key, item in gradient.items()
            }
        if isinstance(like, list) and isinstance(gradient, tuple | list) and len(like) == len(gradient):
            parts = enumerate(zip(gradient, like, strict=True))
            checked = iter([self._checked(layer, *part, f"{name}[{at}]") for at, part in parts])
            return trees.map_children(lambda _: next(checked), gradient)
        return gradient


def _method(layer: Any) -> str:
    return f"{type(layer).__name__}.compute_gradient()"


def _zeros_like(like: Any) -> Any:
    if isinstance(like, list | dict):
        return trees.map_children(_zeros_like, like)
    if like is None or like.dtype.kind != "f":
        return None
    with selection.using(like.backend):
        return zeros(like.shape, like.dtype)


def _check(layer: Any, gradient: Any, like: Like, whose: str) -> None:
    if not isinstance(gradient, Tensor) or gradient.dtype != like.dtype:
        given = gradient.dtype if isinstance(gradient, Tensor) else type(gradient).__name__
        raise TypeError(f"{_method(layer)} needs a {like.dtype} tensor, like the output, got {given}")
    if gradient.shape != like.shape:
        raise ValueError(f"{_method(layer)} needs {whose} shape, {like.shape}, got {gradient.shape}")
