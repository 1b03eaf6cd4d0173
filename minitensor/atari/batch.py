"""Many consoles on a backend, as the rows of one tensor of bytes. Every method can be recorded."""

from __future__ import annotations

import numpy as np

from minitensor.atari import console, riot, stack
from minitensor.atari.machine import Machine
from minitensor.backends import dispatch, recording
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import View
from minitensor.functions import empty, where
from minitensor.random import rand, randint
from minitensor.tensor import Tensor


def _offset(*names: str) -> int:
    """Of a field in a console's row."""
    offset = 0
    record = console.CONSOLE
    for name in names:
        assert record.fields
        record, start, *_ = record.fields[name]
        offset += start
    return offset


def _shared(table: Array, consoles: Tensor) -> View:
    return recording.constant(consoles.view.buffer.backend, table.reshape(-1))


class Batch:
    """The tables that consoles of one game share. `consoles` is always (count, bytes), and changes in place.

    Every game begins from a copy of `machine` after 0 to `starts` − 1 frames with no button held.
    """

    def __init__(self, machine: Machine, buttons: list[int], stickiness: float, starts: int) -> None:
        self._game = machine.game_memory
        self._buttons = np.array(buttons)  # of each action
        # The chance that the old buttons are still held at each frame of a step.
        self._still_held = stickiness ** np.arange(1, machine.frameskip + 1, dtype=np.float32)
        self._starts = np.empty((starts, console.CONSOLE.itemsize), np.uint8)
        for start in self._starts:
            start[:] = machine.memory
            machine.run_frame()

    def start(self, count: int) -> Tensor:
        consoles = empty((count, console.CONSOLE.itemsize), "uint8")
        self._restart(consoles, randint(0, len(self._starts), (count,)))
        return consoles

    def restart(self, consoles: Tensor, ended: Tensor) -> None:
        """Begin a new game on the consoles that have `ended`."""
        self._restart(consoles, where(ended, randint(0, len(self._starts), ended.shape), -1))

    def _restart(self, consoles: Tensor, choices: Tensor) -> None:
        starts = _shared(self._starts, consoles)
        dispatch.run_rows(console.RESTART, consoles.view, choices.reshape(-1, 1).view, starts)

    def step(self, consoles: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards, and whether each game is over."""
        count = len(consoles)
        inputs = empty((count, 2), "int64")  # ACTION records
        inputs[:, 0] = Tensor(self._buttons)[actions]
        inputs[:, 1] = (rand(count, 1) < self._still_held).sum(axis=1)
        results = empty((count, 2), "int64")  # RESULT records
        game = _shared(self._game, consoles)
        dispatch.run_rows(console.STEP, consoles.view, results.view, inputs.view, game)
        return results[:, 0], results[:, 1] != 0


# Views of what a console's row holds.


def stacks_of(consoles: Tensor) -> Tensor:
    """(count, 4, 84, 84)"""
    start = _offset("stack", "pixels")
    pixels = consoles[:, start : start + stack.DEPTH * stack.SIDE**2]
    return pixels.reshape(len(consoles), stack.DEPTH, stack.SIDE, stack.SIDE)


def ram_of(consoles: Tensor) -> Tensor:
    """(count, 128)"""
    start = _offset("riot", "ram")
    return consoles[:, start : start + riot.RAM_BYTES]


def lives_of(consoles: Tensor) -> Tensor:
    """(count,). It is the low byte, which is enough for any game."""
    return consoles[:, _offset("standing", "lives")]
