"""What Python, NumPy and other libraries can read from a tensor. `tensor.py` adds what it computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minitensor.backends import dispatch, recording
from minitensor.backends.dtypes import Array, DType
from minitensor.backends.memory import Shape, View

# The tensor's method for `array <ufunc> tensor`.
_REFLECTED = {
    "add": "radd",
    "subtract": "rsub",
    "multiply": "rmul",
    "divide": "rtruediv",
    "matmul": "rmatmul",
    "floor_divide": "rfloordiv",
    "remainder": "rmod",
    "power": "rpow",
    "equal": "eq",
    "not_equal": "ne",
    "less": "gt",
    "less_equal": "ge",
    "greater": "lt",
    "greater_equal": "le",
    "bitwise_and": "rand",
    "bitwise_or": "ror",
    "bitwise_xor": "rxor",
}


class TensorBase:
    """A view's description, and its values on the host."""

    __slots__ = ("__weakref__", "view")
    view: View

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.view.shape

    @property
    def dtype(self) -> DType:
        """The element type, as a NumPy dtype."""
        return self.view.buffer.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.view.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.view.size

    @property
    def backend(self) -> str:
        """The name of the backend that holds it."""
        return self.view.buffer.backend.name

    def numpy(self) -> Array:
        """Always a copy."""
        return recording.read(self.view)

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one value: reduce it, or call numpy()")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Its elements, as nested Python lists."""
        return self.numpy().tolist()

    @contextmanager
    def host_view(self) -> Iterator[Array]:
        """The tensor's own memory as a NumPy array, to read and write within the block."""
        recording.check_readable(self.view)
        view = self.view
        if log := recording.undo_log():
            log.save(view)
        with view.buffer.backend.host_view(view) as array:
            # Looking at a gradient must not count as giving it one.
            before = None if view.buffer.write_flag is None else array.tobytes()
            try:
                yield array
            finally:
                if before is not None and before != array.tobytes():
                    dispatch.note_assignment(view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("converting a Tensor always copies; `with t.host_view() as a` does not")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NumPy's functions get read-only copies, so one that means to write fails aloud."""
        return function(*_as_arrays(args), **{name: _as_arrays(value) for name, value in kwargs.items()})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """`array + tensor` is a Tensor; `array += tensor` and `np.exp(tensor)` are NumPy's."""
        reflected = _REFLECTED.get(ufunc.__name__)
        if reflected and method == "__call__" and not kwargs and inputs[0] is not self:
            return getattr(self, f"__{reflected}__")(inputs[0])
        return self.__array_function__(getattr(ufunc, method), None, inputs, kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        recording.check_readable(self.view)
        if log := recording.undo_log():
            log.save(self.view)
        return self.view.buffer.backend.native_array(self.view).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.view.buffer.backend.native_array(self.view).__dlpack_device__()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"a tensor of shape {self.shape} is not one value: use any() or all(), or branch with where()"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        if self.view.buffer.owner is not None or recording.identity() is not None:
            return f"{name}(<recorded>, shape={self.shape}, dtype={self.dtype})"
        return (
            f"{name}({np.array2string(self.numpy(), separator=', ', prefix=name + '(')}, dtype={self.dtype})"
        )


def _as_arrays(value: Any) -> Any:
    if isinstance(value, TensorBase):
        array = value.numpy()
        array.flags.writeable = False
        return array
    return type(value)(map(_as_arrays, value)) if type(value) in (list, tuple) else value
