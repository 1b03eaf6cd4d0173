"""The agent's view: the brighter of the last two frames, grey and 84×84, on a stack of four."""

from __future__ import annotations

import numpy as np

from minitensor.atari.palette import GREYS
from minitensor.atari.picture import WIDTH
from minitensor.backends.dtypes import Array
from minitensor.backends.portable import Record, inlined, out_of_line, portable, signed, unsigned

Screens = tuple[Array, Array]

DEPTH = 4
SIDE = 84
_FRAME_WORDS = SIDE * SIDE // 8

STACK = np.dtype(
    {
        "names": ["pixels", "words", "sums"],
        "formats": [
            (np.uint8, (DEPTH, SIDE, SIDE)),
            (np.int64, DEPTH * _FRAME_WORDS),
            (np.uint32, WIDTH + 2),
        ],
        "offsets": [0, 0, DEPTH * SIDE * SIDE],
    },
    align=True,
)

# A new pixel is the mean of the area that it covers: 5/2 rows, and 40/21 columns. The weights are whole
# numbers, in halves of a row and in 21sts of a column.
_TOTAL_WEIGHT = 5 * 40


def _column_weights() -> Array:
    """For each new column: the first old one that it covers, and the weights of three from there."""
    table = np.zeros((SIDE, 4), np.uint8)
    for column, entry in enumerate(table):
        entry[0] = first = 40 * column // 21
        edges = np.clip(21 * np.arange(first, first + 4), 40 * column, 40 * (column + 1))
        entry[1:] = np.diff(edges)
    return table


_COLUMNS = _column_weights()


@inlined
def _brighter(screens: Screens, at: int, in_colour: bool) -> int:
    first = screens[0][unsigned(at)]
    second = screens[1][unsigned(at)]
    return signed(max(GREYS[first], GREYS[second]) if in_colour else max(first, second))


@inlined
def _sum_rows(stack: Record, screens: Screens, pair: int, in_colour: bool) -> None:
    """Five old rows make a pair of new ones. Each sum holds both, in its low and high 16 bits."""
    for x in range(WIDTH):
        at = 5 * WIDTH * pair + x
        middle = _brighter(screens, at + 2 * WIDTH, in_colour)
        upper = _brighter(screens, at, in_colour) + _brighter(screens, at + WIDTH, in_colour)
        lower = _brighter(screens, at + 3 * WIDTH, in_colour) + _brighter(screens, at + 4 * WIDTH, in_colour)
        stack.sums[x] = 2 * upper + middle | 2 * lower + middle << 16


@inlined
def _mean(total: int) -> int:
    return ((total & 0xFFFF) + _TOTAL_WEIGHT // 2) // _TOTAL_WEIGHT


@portable
def push(stack: Record, screens: Screens, in_colour: bool) -> None:
    """Add the newest frame. The screens hold grey levels, or with `in_colour` the numbers of colours."""
    out_of_line()
    for at in range((DEPTH - 1) * _FRAME_WORDS):
        stack.words[at] = stack.words[at + _FRAME_WORDS]
    frame = stack.pixels[DEPTH - 1]
    for pair in range(SIDE // 2):
        if in_colour:
            _sum_rows(stack, screens, pair, True)
        else:
            _sum_rows(stack, screens, pair, False)
        for column in range(SIDE):
            total = 0
            for tap in range(3):
                total += signed(_COLUMNS[column, 1 + tap]) * signed(stack.sums[_COLUMNS[column, 0] + tap])
            frame[2 * pair, column] = _mean(total)
            frame[2 * pair + 1, column] = _mean(total >> 16)
