"""The TIA's picture and its collisions, worked out in spans.

The TIA makes one pixel at each colour clock. Here the beam lags behind the processor, and catches up only
when something that it shows is about to change. So a span is a run of pixels in which nothing changes.

A span is handled in chunks of 32 pixels. In a chunk each object is a bit mask, with the leftmost pixel in
bit 0. A collision is then an AND of two masks, and eight pixels are painted as one 64-bit word.
"""

from __future__ import annotations

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.backends.portable import Record, inlined, out_of_line, portable, signed, unsigned

WIDTH = 160
HEIGHT = 210
BLANK_CLOCKS = 68  # before the first pixel of each line
LINE_CLOCKS = BLANK_CLOCKS + WIDTH
_CHUNK = 32
_LINE_WORDS = WIDTH // 8
_SCREEN_WORDS = HEIGHT * _LINE_WORDS + 8  # a chunk may run past the last line
_NEVER = 2**62

PLAYER_0, PLAYER_1, MISSILE_0, MISSILE_1, BALL = range(5)
FIELD_COLOUR = 2  # after the players' colours
BACKGROUND_COLOUR = 3
SCORE_MODE = 2  # bits of CTRLPF
FIELD_IN_FRONT = 4

# Where an object's copies begin, from its position, for each value of NUSIZ.
COPIES = ((0,), (0, 16), (0, 32), (0, 16, 32), (0, 64), (0,), (0, 32, 64), (0,))

# Two screens, as bytes and as words. Frames are drawn on each in turn.
SCREENS = np.dtype(
    {
        "names": ["pixels", "words"],
        "formats": [(np.uint8, (2, 8 * _SCREEN_WORDS)), (np.int64, (2, _SCREEN_WORDS))],
        "offsets": [0, 0],
    },
    align=True,
)
PICTURE = np.dtype(
    [
        # For each moving object:
        ("shapes", np.uint64, 5),  # the pixels of one copy
        ("places", np.uint64, 5),  # its index in _COPY_STARTS, for a chunk at pixel 0
        ("next_places", np.uint64, 5),  # from the next line on
        ("playfield", np.int64),  # 40 bits, of 4 pixels each
        ("next_playfield", np.int64),
        ("is_mirrored", np.int64),  # the playfield's right half
        ("next_is_mirrored", np.int64),
        ("colours", np.int64, 4),  # each repeated in the 8 bytes of a word
        ("layering", np.int64),  # SCORE_MODE and FIELD_IN_FRONT
        ("is_blanked", np.int64),  # by VBLANK
        ("has_late_start", np.int64),  # HMOVE blanks the first 8 pixels of a line
        ("collisions", np.int64),  # two bits for each of the 8 registers
        # The beam:
        ("row", np.uint64),
        ("row_clock", np.int64),  # of the row's first pixel
        ("beam_clock", np.int64),  # of the first pixel that is not done
        ("is_drawn", np.int64),  # otherwise only collisions are found
        ("screen", np.uint64),  # the latest one
        ("screens", SCREENS),
    ],
    align=True,
)


def stretched(scale: int) -> Array:
    """For each byte, its bits with each one repeated `scale` times."""
    bits = np.arange(256, dtype=np.uint64)[:, None] >> np.arange(8, dtype=np.uint64) & 1
    table: Array = (bits.repeat(scale, axis=1) << np.arange(8 * scale, dtype=np.uint64)).sum(axis=1)
    return table


def _copy_starts() -> Array:
    """Which pixels begin a copy, among the 32 before a chunk and the 32 in it.

    The axes are NUSIZ's copies, whether the first copy is hidden, and 160 + chunk − position.
    """
    table = np.zeros((len(COPIES), 2, 2 * WIDTH), np.uint64)
    offsets = (np.arange(2 * WIDTH)[:, None] + np.arange(-_CHUNK, _CHUNK)) % WIDTH
    for number, copies in enumerate(COPIES):
        for hidden in (0, 1):
            begins = np.isin(offsets, copies[hidden:])
            table[number, hidden] = np.packbits(begins, axis=1, bitorder="little").view("<u8")[:, 0]
    return table.reshape(-1)


_COPY_STARTS = _copy_starts()
_FIELD_PIXELS = stretched(4).astype(np.uint32)
_BYTE_MASKS = stretched(8).view(np.int64)
_PLACES_PER_TABLE = 2 * WIDTH


@inlined
def place_of(position: int, copies: int, hides_first: bool) -> int:
    return (2 * copies + hides_first) * _PLACES_PER_TABLE + WIDTH - position


@inlined
def _mask(picture: Record, number: int, x: int) -> int:
    """An object's pixels in the chunk at `x`. The product puts its shape wherever a copy begins."""
    starts = _COPY_STARTS[picture.places[number] + unsigned(x)]
    return signed(starts * picture.shapes[number] >> unsigned(_CHUNK))


@inlined
def _field_mask(picture: Record, x: int) -> int:
    return signed(_FIELD_PIXELS[picture.playfield >> (x >> 2) & 0xFF])


@inlined
def _pixels_before(x: int) -> int:
    """The mask of a chunk's first `x` pixels."""
    return (1 << max(0, min(x, _CHUNK))) - 1


@inlined
def _register(high: int, low: int) -> int:
    return 2 * (high != 0) + (low != 0)


@portable
def _collide(picture: Record, x: int, span: int) -> None:
    """Latch the collisions among the pixels `span` of a chunk."""
    out_of_line()
    player_0 = _mask(picture, PLAYER_0, x) & span
    player_1 = _mask(picture, PLAYER_1, x) & span
    missile_0 = _mask(picture, MISSILE_0, x) & span
    missile_1 = _mask(picture, MISSILE_1, x) & span
    ball = _mask(picture, BALL, x) & span
    field = _field_mask(picture, x)
    picture.collisions |= (
        _register(missile_0 & player_1, missile_0 & player_0)
        | _register(missile_1 & player_0, missile_1 & player_1) << 2
        | _register(player_0 & field, player_0 & ball) << 4
        | _register(player_1 & field, player_1 & ball) << 6
        | _register(missile_0 & field, missile_0 & ball) << 8
        | _register(missile_1 & field, missile_1 & ball) << 10
        | _register(ball & field, 0) << 12
        | _register(player_0 & player_1, missile_0 & missile_1) << 14
    )


@inlined
def _shown_objects(picture: Record) -> int:
    count = 0
    for number in range(5):
        count += picture.shapes[number] != 0
    return count


@inlined
def _keeps_score_colours(picture: Record) -> bool:
    """A playfield in front has its own colour. But in ALE, not while it is alone."""
    return bool(picture.layering & SCORE_MODE) and _shown_objects(picture) == 0


@inlined
def _layers(picture: Record, x: int, start: int, stop: int) -> tuple[int, int, int]:
    """The pixels of a chunk that take each player's colour, and the playfield's. It also finds collisions."""
    player_0 = _mask(picture, PLAYER_0, x)
    player_1 = _mask(picture, PLAYER_1, x)
    missile_0 = _mask(picture, MISSILE_0, x)
    missile_1 = _mask(picture, MISSILE_1, x)
    ball = _mask(picture, BALL, x)
    field = _field_mask(picture, x)
    first = player_0 | missile_0
    second = player_1 | missile_1
    third = field | ball
    overlap = player_0 & missile_0 | player_1 & missile_1 | field & ball
    overlap |= first & second | (first | second) & third
    if overlap:
        _collide(picture, x, _pixels_before(stop - x) & ~_pixels_before(start - x))

    if picture.layering & FIELD_IN_FRONT and not _keeps_score_colours(picture):
        return first & ~third, second & ~third, third
    if picture.layering & SCORE_MODE:  # each half of the playfield has a player's colour
        left = _pixels_before(WIDTH // 2 - x)
        return first | field & left, second | field & ~left, ball
    return first, second, third


@inlined
def _painted(under: int, colour: int, mask: int) -> int:
    """Eight pixels, with `colour` at those in the low byte of `mask`."""
    return under ^ (under ^ colour) & _BYTE_MASKS[mask & 0xFF]


@inlined
def _draw_span(picture: Record, start: int, stop: int) -> None:
    """It paints whole chunks, and so past `stop`. The next span paints those pixels again."""
    words = picture.screens.words[picture.screen]
    row_start = signed(picture.row) * _LINE_WORDS
    first_word = unsigned(row_start + (start >> 3))
    earlier = words[first_word]
    colour_0 = picture.colours[PLAYER_0]
    colour_1 = picture.colours[PLAYER_1]
    field_colour = picture.colours[FIELD_COLOUR]
    background = picture.colours[BACKGROUND_COLOUR]

    x = start & ~7
    while x < stop:
        at = row_start + (x >> 3)
        if picture.is_blanked:
            for word in range(4):
                words[unsigned(at + word)] = 0
        else:
            first, second, third = _layers(picture, x, start, stop)
            if first | second:
                for word in range(4):
                    pixels = _painted(background, field_colour, third >> 8 * word)
                    pixels = _painted(pixels, colour_1, second >> 8 * word)
                    words[unsigned(at + word)] = _painted(pixels, colour_0, first >> 8 * word)
            else:
                for word in range(4):
                    words[unsigned(at + word)] = _painted(background, field_colour, third >> 8 * word)
        x += _CHUNK

    words[first_word] = _painted(words[first_word], earlier, (1 << (start & 7)) - 1)
    if picture.has_late_start and start < 8:
        words[first_word] = _painted(words[first_word], 0, 0xFF << start)


@inlined
def _can_collide(picture: Record) -> bool:
    return _shown_objects(picture) + (picture.playfield != 0) > 1 and not picture.is_blanked


@inlined
def _collide_span(picture: Record, start: int, stop: int) -> None:
    x = start & ~3
    while x < stop:
        _layers(picture, x, start, stop)
        x += _CHUNK


@inlined
def _next_row(picture: Record) -> None:
    picture.row += unsigned(1)
    picture.row_clock += LINE_CLOCKS
    picture.beam_clock = picture.row_clock if picture.row < HEIGHT else _NEVER
    picture.playfield = picture.next_playfield
    picture.is_mirrored = picture.next_is_mirrored
    for player in (PLAYER_0, PLAYER_1):
        picture.places[player] = picture.next_places[player]


@portable
def _move_beam(picture: Record, clock: int) -> None:
    out_of_line()
    while picture.beam_clock < clock:
        start = picture.beam_clock - picture.row_clock
        stop = min(clock - picture.row_clock, WIDTH)
        if picture.is_drawn:
            _draw_span(picture, start, stop)
        elif _can_collide(picture):
            _collide_span(picture, start, stop)
        if start < 8 <= stop:
            picture.has_late_start = False
        if clock > picture.row_clock + WIDTH:
            _next_row(picture)
        else:
            picture.beam_clock = clock


@inlined
def catch_up(picture: Record, clock: int) -> None:
    """Finish every pixel before `clock`."""
    if picture.beam_clock < clock:
        _move_beam(picture, clock)


@inlined
def begin_frame(picture: Record, top_clock: int, is_drawn: bool) -> None:
    """`top_clock` begins the first line that is shown. Above it, ALE finds no collisions either."""
    picture.row = 0
    picture.row_clock = top_clock + BLANK_CLOCKS
    picture.beam_clock = picture.row_clock
    picture.is_drawn = is_drawn
    if is_drawn:
        picture.screen ^= unsigned(1)
