"""A layer's mode, training or evaluation, which a captured function must notice."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor import flags

MODE_KEY = flags.Flag("training", True).key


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
