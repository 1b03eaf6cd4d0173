"""The whole console as one record, and the kernels that step and restart a batch of them."""

from __future__ import annotations

import numpy as np

from minitensor.atari import controls, cpu, picture, scoring, stack
from minitensor.atari.cartridge import CARTRIDGE
from minitensor.atari.riot import RIOT
from minitensor.atari.tia import CLOCKS_PER_CYCLE, LINE_CYCLES, TIA
from minitensor.backends.portable import Record, inlined, unsigned
from minitensor.backends.row_kernel import RowKernel

SHOWS_NOTHING, SHOWS_SCREEN, SHOWS_STACK = range(3)
MOST_STARTS = 1000
_OVERRUN_LINES = 291  # ALE ends a frame here, if VSYNC has not

CONSOLE = np.dtype(
    [
        ("cpu", cpu.CPU),
        ("bank_start", np.uint32),  # in the cartridge's ROM
        ("resistance", np.int64),  # of the paddle
        ("buttons", np.int64),  # those held at the last frame
        ("standing", scoring.STANDING),
        ("riot", RIOT),
        ("tia", TIA),
        ("stack", stack.STACK),
    ],
    align=True,
)
# What all the consoles of a batch share.
GAME = np.dtype(
    [
        ("frameskip", np.int64),
        ("shows", np.int64),
        ("in_colour", np.int64),  # the screens hold the numbers of colours, and not grey levels
        ("paddle", np.int64),
        ("top_line", np.int64),
        ("shows_late_starts", np.int64),
        ("palette", np.int64, 128),  # the byte to draw for each colour, repeated through a word
        ("rules", scoring.RULES),
        ("cartridge", CARTRIDGE),
    ],
    align=True,
)
# With sticky actions, the old buttons stay for the first `delay` frames of a step.
ACTION = np.dtype([("buttons", np.int64), ("delay", np.int64)], align=True)
RESULT = np.dtype([("reward", np.int64), ("is_over", np.int64)], align=True)


@inlined
def _run_frame(console: Record, game: Record, is_drawn: bool) -> None:
    tia = console.tia
    if not tia.is_in_frame:  # otherwise the last one was only paused
        tia.is_in_frame = True
        first_clock = CLOCKS_PER_CYCLE * (console.cpu.cycle - console.cpu.cycle % LINE_CYCLES)
        tia.overrun_at = first_clock + _OVERRUN_LINES * picture.LINE_CLOCKS
        picture.begin_frame(tia.picture, first_clock + game.top_line * picture.LINE_CLOCKS, is_drawn)
    cpu.run(console, game)


def _step(console: Record, result: Record, action: Record, game: Record) -> None:
    """One step of the agent. Only the frames that it will see are drawn."""
    result.reward = 0
    for frame in range(game.frameskip):
        if console.standing.is_over:
            break
        if frame >= action.delay:
            console.buttons = action.buttons
        controls.press(console, game, console.buttons)
        is_pooled = game.shows == SHOWS_STACK and frame >= game.frameskip - 2
        _run_frame(console, game, is_pooled or game.shows == SHOWS_SCREEN)
        result.reward += scoring.update(console, game.rules)
    result.is_over = console.standing.is_over
    if game.shows == SHOWS_STACK:
        screens = console.tia.picture.screens.pixels
        latest = console.tia.picture.screen
        earlier = latest ^ unsigned(game.frameskip > 1)  # a step of one frame has nothing to pool
        stack.push(console.stack, (screens[latest], screens[earlier]), game.in_colour)


STEP = RowKernel(_step, changes=(CONSOLE, RESULT), reads=(ACTION, GAME), cost=2**22)

_WORDS = CONSOLE.itemsize // 8
_RAW_CONSOLE = np.dtype([("words", np.int64, _WORDS)], align=True)
_CHOICE = np.dtype([("start", np.int64)], align=True)  # which start to take, or −1 to play on
_STARTS = np.dtype([("words", np.int64, (MOST_STARTS, _WORDS))], align=True)  # a table may have fewer


def _restart(console: Record, choice: Record, starts: Record) -> None:
    if choice.start >= 0:
        for at in range(_WORDS):
            console.words[at] = starts.words[choice.start, at]


RESTART = RowKernel(_restart, changes=(_RAW_CONSOLE,), reads=(_CHOICE, _STARTS), cost=2**6)
