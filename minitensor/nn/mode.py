"""What a captured function must notice of a layer: its mode, and which layers it holds."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor import flags
from minitensor.backends import recording

MODE_KEY = flags.Flag("training", True).key
STRUCTURE = flags.Flag("structure", 0)  # counts the changes to which layers a layer holds


def note_new_structure(layer: Any) -> None:
    """Call it before changing which layers `layer` holds. Recordings that used it are then made afresh."""
    recording.refuse("change a network's layers", "a replay would not repeat that. Change them outside")
    STRUCTURE.set(layer, STRUCTURE.get(layer) + 1)


class Mode:
    """The `training` attribute of a class of layers.

    A subclass may keep something other than True or False under that name. It is then an ordinary attribute.
    """

    def __init__(self, default: bool = True) -> None:
        self.flag = flags.Flag("training", default)

    def __get__(self, layer: Any, kind: type | None = None) -> bool:
        mode: bool
        if layer is None:
            mode = self.flag.default
        elif "training" in layer.__dict__:
            mode = layer.__dict__["training"]
        else:
            mode = False if flags.predicting.get() else self.flag.get(layer)
        return mode

    def __set__(self, layer: Any, mode: bool) -> None:
        if not isinstance(mode, bool | np.bool_):
            layer.__dict__["training"] = mode
        elif not flags.predicting.get():  # `predict` changes no state
            layer.__dict__.pop("training", None)
            self.flag.set(layer, bool(mode))
