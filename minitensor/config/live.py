"""Settings that can change during a run, although the steps that read them are recorded."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from minitensor.backends import recording
from minitensor.config.settings import Settings
from minitensor.tensor import Number, Tensor, wrap


def tunable_names(settings: Settings) -> list[str]:
    return [field.name for field in dataclasses.fields(settings) if field.metadata.get("tunable")]


def changed(before: Settings, after: Settings) -> dict[str, Any]:
    """The values in `after` that differ from those in `before`."""
    return {name: value for name, value in vars(after).items() if value != getattr(before, name)}


class LiveSettings:
    """Keeps each tunable setting in a tensor too, so that a replay reads its latest value."""

    def __init__(self, settings: Settings, dtype: str = "float64") -> None:
        self._settings = settings
        self.tensors = {name: Tensor(getattr(settings, name), dtype) for name in tunable_names(settings)}

    def update(self, settings: Settings) -> None:
        for name, tensor in self.tensors.items():
            if getattr(settings, name) != getattr(self._settings, name):
                tensor[...] = getattr(settings, name)
        self._settings = settings

    def current(self) -> Any:
        """The settings. While a step is being recorded, the tunable ones are scalar tensors."""
        if recording.active() is None:
            return self._settings
        live = copy.copy(self._settings)
        for name, tensor in self.tensors.items():
            # A Number mixes with float32 as a Python float does.
            scalar = wrap(tensor.view, Number) if tensor.dtype == "float64" else tensor
            object.__setattr__(live, name, scalar)
        return live
