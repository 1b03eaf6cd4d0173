"""A console behind the methods of ALE's interface that look at a game, under their own names."""

from __future__ import annotations

import numpy as np

from minitensor.atari.machine import Machine
from minitensor.backends.dtypes import Array


def _given(values: Array, out: Array | None) -> Array:
    if out is None:
        return values
    out[...] = values.reshape(out.shape)
    return out


class AleView:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def lives(self) -> int:
        return self._machine.lives

    def game_over(self) -> bool:
        return self._machine.is_over

    def getRAM(self, out: Array | None = None) -> Array:
        return _given(np.array(self._machine.ram), out)

    def getScreenRGB(self, out: Array | None = None) -> Array:
        return _given(self._machine.screen(in_colour=True), out)

    def getScreenGrayscale(self, out: Array | None = None) -> Array:
        return _given(self._machine.screen(in_colour=False), out)
