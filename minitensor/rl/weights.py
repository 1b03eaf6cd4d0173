"""Finding an object's tensors, and moving them between processes or backends as one vector."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.functions import zeros
from minitensor.nn.layer import Layer
from minitensor.optim.lr_scheduler import LRScheduler
from minitensor.optim.optimizer import Optimizer
from minitensor.tensor import COPY_TO_BACKEND, Tensor

Copied = TypeVar("Copied")


def tensors_of(attributes: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of the networks, optimisers and schedules among an object's public attributes.

    Plain tensors count too, and lists and dicts are searched. A part with two names comes once.
    """
    seen: set[int] = set()

    def search(name: str, part: Any) -> dict[str, Tensor]:
        if id(part) in seen:
            return {}
        seen.add(id(part))
        if isinstance(part, Tensor):
            return {name: part}
        if isinstance(part, Layer | Optimizer | LRScheduler):
            return state.prefixed(name, part.named_tensors())
        found: dict[str, Tensor] = {}
        if isinstance(part, dict | list | tuple):
            for key, member in part.items() if isinstance(part, dict) else enumerate(part):
                found |= search(f"{name}.{key}", member)
        return found

    tensors: dict[str, Tensor] = {}
    for name, part in attributes.items():
        if not name.startswith("_"):
            tensors |= search(name, part)
    return tensors


def is_running_statistic(name: str) -> bool:
    """Whether a key of a state dict names a BatchNorm's running mean or variance."""
    return name.endswith((".running_mean", ".running_var"))


def copied_to(backend: Backend, value: Copied) -> Copied:
    """A deep copy whose tensors are on `backend`."""
    return copy.deepcopy(value, {COPY_TO_BACKEND: backend})  # type: ignore[dict-item]


def host_backend(backend: Backend) -> Backend:
    """The backend for a forked process, which cannot use a GPU."""
    backend = backend if backend.is_host else selection.named("cpu")
    backend.load_kernels()  # once, and not in each fork
    return backend


def views_into(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive parts of a vector, with the tensors' shapes."""
    views = []
    start = 0
    for tensor in tensors:
        views.append(flat[start : start + tensor.size].reshape(tensor.shape))
        start += tensor.size
    return views


class FlatWeights:
    """Some tensors as one vector. It is how weights reach every actor and worker."""

    def __init__(self, tensors: Sequence[Tensor], backend: Backend, dtype: str = "float32") -> None:
        self.tensors = tensors
        self.size = sum(tensor.size for tensor in tensors)
        with selection.using(backend):
            self.vector = zeros(self.size, dtype)
        self._recorded_pack = Captured(self._pack, backend)
        self._recorded_unpack = Captured(self._unpack, backend)

    def pack(self) -> Tensor:
        """Copy the tensors into `vector`, and return it."""
        self._recorded_pack()
        return self.vector

    def unpack(self, values: Array) -> None:
        """Copy values into `vector`, and from there into the tensors."""
        self.vector[...] = values
        self._recorded_unpack()

    def _pack(self) -> None:
        for part, tensor in zip(views_into(self.vector, self.tensors), self.tensors, strict=True):
            part[...] = tensor

    def _unpack(self) -> None:
        for part, tensor in zip(views_into(self.vector, self.tensors), self.tensors, strict=True):
            tensor[...] = part
