"""Callback: the user's code, called as a run goes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Row = dict[str, float | None]
_HOOKS = ("on_start", "on_steps", "on_row", "on_end")


class Callback:
    """Subclass it, write any of these methods, and pass an instance as `callback=`.

    Each gets the `Trainer`, and through it the agent and the environments. One that returns True stops the
    run. Under mpiexec they run on rank 0 alone.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            if callable(member) and name.lstrip("_").startswith("on_") and name not in _HOOKS:
                warnings.warn(
                    f"a run never calls {cls.__name__}.{name}, only {', '.join(_HOOKS)}", stacklevel=2
                )

    def on_start(self, trainer: Any) -> bool | None:
        """Before the first step, and again when a run is resumed."""

    def on_steps(self, trainer: Any, infos: list[Mapping[str, Any]]) -> bool | None:
        """After each stretch of steps and any update that follows it, with the steps' infos in order.

        An episode's last info has its return and length, as `info["episode"]["r"]` and `["l"]`.
        """

    def on_row(self, trainer: Any, row: Row) -> bool | None:
        """With each row of metrics, before it is written. What `trainer.log` gets here joins the row."""

    def on_end(self, trainer: Any) -> None:
        """When the Trainer closes, after an error too."""


AnyCallback = Callback | Callable[[Row], object]


def asks_to_stop(answer: object) -> bool:
    return isinstance(answer, bool | np.bool_) and bool(answer)


class Callbacks:
    """All of a run's callbacks, in the order given. A plain function gets each row once it is written."""

    def __init__(self, given: AnyCallback | Sequence[AnyCallback] | None) -> None:
        members = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
        for member in members:
            if isinstance(member, type) and issubclass(member, Callback):
                raise TypeError(f"callback must be an instance, as in {member.__name__}(), and not the class")
            if not (isinstance(member, Callback) or callable(member)):
                raise TypeError(
                    f"callback must be a function of a row of metrics, or an rl.Callback; got {member!r}"
                )
        self.objects = [member for member in members if isinstance(member, Callback)]
        self.functions: list[Any] = [member for member in members if not isinstance(member, Callback)]
        self.want_infos = any(type(member).on_steps is not Callback.on_steps for member in self.objects)
