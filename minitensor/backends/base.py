"""What a backend provides: memory, a way to run one op, and a way to run a list of them."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from minitensor.backends.dtypes import FLOAT32, Array
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op

Executable = Callable[[int], None]  # runs its ops that many times


class Backend(ABC):
    name: str
    executors: tuple[str, ...] = ()  # the ways in which it can run a Program, where there is a choice
    reuses_intermediates = True
    is_host = False  # whether its tensors are plain NumPy memory

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Flat, uninitialised bytes."""

    @abstractmethod
    def host_view(self, view: View) -> AbstractContextManager[Array]:
        """A NumPy array over the view's own memory, with every earlier op finished."""

    @abstractmethod
    def native_array(self, view: View) -> Any:
        """An array over the view's own memory, for DLPack."""

    @abstractmethod
    def read(self, view: View) -> Array: ...

    def read_later(self, view: View) -> Callable[[], Array]:
        """Start copying the values that the view has after the work so far. The function waits for them."""
        values = self.read(view)
        return lambda: values

    @abstractmethod
    def write(self, view: View, values: Array | float) -> None: ...

    @abstractmethod
    def copy(self, target: View, source: View) -> None:
        """Between two views of one shape and dtype that do not overlap."""

    # A replay passes its arguments and results through the same views each time. These two return
    # functions, so that a backend can do its preparation once.

    def writer(self, view: View) -> Callable[[Array | float], None]:
        return functools.partial(self.write, view)

    def cloner(self, view: View) -> Callable[[], View]:
        """A function that gives the view's values at the time, in a buffer of their own."""

        def clone() -> View:
            result = View.new(self, view.shape, view.dtype)
            self.copy(result, view)
            return result

        return clone

    @abstractmethod
    def execute(self, op: Op) -> None:
        """Run one op, outside any recording."""

    @abstractmethod
    def build(self, ops: Sequence[Op], results: Collection[Buffer]) -> Executable:
        """Prepare ops whose buffers all have memory. The caller keeps them alive.

        Of the intermediates, only the `results` must have their values after a run.
        """

    def load_kernels(self) -> None:
        """Compile or load the kernels now, so that the first Program does not wait for them."""
        scalar = View.new(self, (), FLOAT32)
        self.build([Op("map", "copy", FLOAT32, (scalar,), (0.0,))], ())(1)

    def describe(self) -> str:
        """The hardware that it runs on."""
        return self.name

    def options(self) -> dict[str, Any]:
        """How it runs Programs. None of these changes a result by more than rounding."""
        return {}

    def configure(self, **changes: Any) -> None:
        """Change the options that are not None."""
        changes = {name: value for name, value in changes.items() if value is not None}
        options = self.options()
        for name in changes.keys() - options.keys():
            owner = "the 'cpu' backend" if name == "threads" else "the CUDA backends"
            raise ValueError(f"{name} is for {owner}, not for {self.name!r}")
        self._apply(options | changes)

    def _apply(self, options: dict[str, Any]) -> None:  # noqa: B027
        """Set all of `options`. If one is invalid, raise and change nothing."""

    # For backends that work while the host goes on.

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all the work so far."""

    def close(self, finish: bool = True) -> None:  # noqa: B027
        """Stop whatever runs in the background: after the work so far, or else as soon as it can."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Backend:
        return self
