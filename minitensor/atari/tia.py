"""The TIA's registers: what each write does to the picture and when, and what each read gives. No sound."""

from __future__ import annotations

import numpy as np

from minitensor.atari.picture import (
    BALL,
    BLANK_CLOCKS,
    COPIES,
    FIELD_IN_FRONT,
    LINE_CLOCKS,
    MISSILE_0,
    MISSILE_1,
    PICTURE,
    PLAYER_0,
    PLAYER_1,
    SCORE_MODE,
    WIDTH,
    catch_up,
    place_of,
    stretched,
)
from minitensor.backends.dtypes import Array
from minitensor.backends.portable import Record, inlined, out_of_line, portable, signed, specialised, unsigned

CLOCKS_PER_CYCLE = 3
LINE_CYCLES = LINE_CLOCKS // CLOCKS_PER_CYCLE

# The addresses to write.
VSYNC, VBLANK, WSYNC, RSYNC, NUSIZ0, NUSIZ1, COLUP0, COLUP1, COLUPF, COLUBK, CTRLPF = range(0x0B)
REFP0, REFP1, PF0, PF1, PF2, RESP0, RESP1, RESM0, RESM1, RESBL = range(0x0B, 0x15)
GRP0, GRP1, ENAM0, ENAM1, ENABL, HMP0, HMP1, HMM0, HMM1, HMBL = range(0x1B, 0x25)
VDELP0, VDELP1, VDELBL, RESMP0, RESMP1, HMOVE, HMCLR, CXCLR = range(0x25, 0x2D)
# The addresses to read. The 8 collision registers come first.
INPT0 = 8
INPT4 = 12

NEVER = 2**62
_DUMPS_PADDLES = 0x80  # a bit of VBLANK

TIA = np.dtype(
    [
        ("registers", np.uint8, 64),  # the latest value of each
        ("delayed", np.uint8, 8),  # for each object, its graphics as the vertical delay holds them
        ("positions", np.int64, 5),
        ("moved_at", np.int64),  # the cycle of the latest HMOVE
        ("sync_ends_at", np.int64),  # the first clock at which turning VSYNC off ends the frame
        ("overrun_at", np.int64),  # the clock at which a frame ends without VSYNC
        ("is_in_frame", np.int64),
        ("buttons", np.int64, 2),  # INPT4 and INPT5. 0 is pressed
        ("charge_cycles", np.int64, 4),  # how long each paddle takes to charge its capacitor
        ("charging_since", np.int64),  # a cycle
        ("picture", PICTURE),
    ],
    align=True,
)

_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
_PLAYER_WIDTHS = np.array([8, 8, 8, 8, 8, 16, 8, 32])  # for each value of NUSIZ
_STRETCHED = np.stack([stretched(1), stretched(2), stretched(4)]).astype(np.uint32)
_PLAYFIELD_DELAYS = np.array([4, 5, 2, 3])  # a write waits for the next block of 4 pixels
_START_DELAY = 4  # clocks from a copy's start signal to its first pixel
# HMOVE's extra clocks can disturb a reset that follows it. ALE allows for that in just these cases.
# The columns are the object, HMOVE's cycle in the line, the cycles from there to the reset, and the position.
_DISTURBED_RESETS = np.array(
    [
        [MISSILE_0, 3, 20, 8],
        [MISSILE_1, 3, 3, 3],
        [BALL, 2, 18, 10],
        [BALL, 3, 3, 3],
        [BALL, 3, 6, 5],
        [BALL, 3, 7, 6],
        [BALL, 5, 18, 10],
    ]
)
_NOT_NEAR, _STARTING, _SHOWING = range(3)


def _hmove_shifts() -> Array:
    """(cycle in the line, motion register's high nibble): how many pixels HMOVE moves an object right.

    HMOVE sends each object up to 15 extra clocks, 4 colour clocks apart, and each moves it a pixel left.
    Only those in the horizontal blank count. Early in a line, it also makes that blank 8 pixels longer.
    """
    table = np.zeros((LINE_CYCLES, 16), np.int8)
    for cycle in range(LINE_CYCLES):
        extension = 8 if _extends_blank(cycle) else 0
        for nibble in range(16):
            clocks = CLOCKS_PER_CYCLE * cycle + 9 + 4 * np.arange(nibble ^ 8)
            is_in_blank = (clocks >= LINE_CLOCKS) | (clocks < BLANK_CLOCKS + extension)
            table[cycle, nibble] = extension - is_in_blank.sum()
    return table


@inlined
def _extends_blank(cycle: int) -> bool:
    return cycle <= 20 or cycle == LINE_CYCLES - 1


def _copy_phases() -> Array:
    """(NUSIZ's copies, pixels to the right of a player): what its copies are doing there."""
    table = np.full((len(COPIES), WIDTH), _NOT_NEAR, np.uint8)
    for phases, copies, width in zip(table, COPIES, _PLAYER_WIDTHS, strict=True):
        for start in copies:
            phases[start : start + _START_DELAY] = _STARTING
            phases[start + _START_DELAY :][:width] = _SHOWING
    return table


_HMOVE_SHIFTS = _hmove_shifts()
_COPY_PHASES = _copy_phases()


@inlined
def _get(tia: Record, register: int) -> int:
    return signed(tia.registers[unsigned(register)])


@inlined
def _remainder(number: int, divisor: int) -> int:
    """For a number that is not negative, which needs less arithmetic than Python's %."""
    return signed(unsigned(number) % unsigned(divisor))


# Shapes


@inlined
def _show(tia: Record, number: int, shape: int, clock: int) -> None:
    """Many writes change nothing, and then the beam can stay behind."""
    if signed(tia.picture.shapes[number]) != shape:
        catch_up(tia.picture, clock)
        tia.picture.shapes[number] = shape


@inlined
def _update_player(tia: Record, player: int, clock: int) -> None:
    is_delayed = _get(tia, VDELP0 + player) & 1
    graphics = signed(tia.delayed[player]) if is_delayed else _get(tia, GRP0 + player)
    is_reflected = _get(tia, REFP0 + player) & 8
    left_first = graphics if is_reflected else signed(_REVERSED[graphics])
    doublings = unsigned(_PLAYER_WIDTHS[_get(tia, NUSIZ0 + player) & 7] >> 4)
    _show(tia, player, signed(_STRETCHED[doublings, left_first]), clock)


@inlined
def _bar(size: int) -> int:
    """The shape of a missile or the ball, whose width is in bits 4 and 5 of `size`."""
    return (1 << (1 << (size >> 4 & 3))) - 1


@inlined
def _update_missile(tia: Record, player: int, clock: int) -> None:
    is_shown = _get(tia, ENAM0 + player) & ~_get(tia, RESMP0 + player) & 2
    _show(tia, MISSILE_0 + player, _bar(_get(tia, NUSIZ0 + player)) if is_shown else 0, clock)


@inlined
def _update_ball(tia: Record, clock: int) -> None:
    enable = signed(tia.delayed[BALL]) if _get(tia, VDELBL) & 1 else _get(tia, ENABL)
    _show(tia, BALL, _bar(_get(tia, CTRLPF)) if enable & 2 else 0, clock)


@inlined
def _update_playfield(tia: Record, clock: int, can_mirror_now: bool) -> None:
    """A change of mirroring in the right half of a line waits for the next line."""
    pf0 = _get(tia, PF0)
    pf1 = _get(tia, PF1)
    pf2 = _get(tia, PF2)
    half = pf0 >> 4 | signed(_REVERSED[pf1]) << 4 | pf2 << 12
    mirrored = signed(_REVERSED[pf2]) | pf1 << 8 | (signed(_REVERSED[pf0]) & 0x0F) << 16
    picture = tia.picture
    catch_up(picture, clock)
    picture.next_is_mirrored = _get(tia, CTRLPF) & 1
    if can_mirror_now:
        picture.is_mirrored = picture.next_is_mirrored
    picture.playfield = half | (mirrored if picture.is_mirrored else half) << 20
    picture.next_playfield = half | (mirrored if picture.next_is_mirrored else half) << 20


# Positions


@inlined
def _place(tia: Record, number: int, position: int, hides_first: bool) -> None:
    """Put an object at `position`. The caller has caught the beam up."""
    tia.positions[number] = position
    copies = 0 if number == BALL else _get(tia, NUSIZ0 + (number & 1)) & 7
    if number <= PLAYER_1 and _PLAYER_WIDTHS[copies] > 8:
        position += 1  # a stretched player begins a pixel late
    tia.picture.places[number] = place_of(position, copies, hides_first)
    tia.picture.next_places[number] = place_of(position, copies, False)


@inlined
def _position_at(clock: int, in_blank: int, delay: int) -> int:
    x = _remainder(clock, LINE_CLOCKS) - BLANK_CLOCKS
    return in_blank if x < 0 else _remainder(x + delay, WIDTH)


@portable
def _reset_player(tia: Record, player: int, clock: int) -> None:
    """Its first copy shows from the next line on, unless a copy was just starting."""
    out_of_line()
    position = _position_at(clock, 3, 5)
    distance = _remainder(position - tia.positions[player] + WIDTH, WIDTH)
    phase = _COPY_PHASES[_get(tia, NUSIZ0 + player) & 7, distance]
    catch_up(tia.picture, clock + 11 if phase == _SHOWING else clock)  # a copy that is showing goes on
    _place(tia, player, position, phase != _STARTING)


@portable
def _reset_bar(tia: Record, number: int, cycle: int) -> None:
    """A missile or the ball."""
    out_of_line()
    clock = CLOCKS_PER_CYCLE * cycle
    catch_up(tia.picture, clock if number == BALL else clock + 8)
    position = _position_at(clock, 2, 4)
    case = number, _remainder(tia.moved_at, LINE_CYCLES), cycle - tia.moved_at
    for at in range(len(_DISTURBED_RESETS)):
        if case == (_DISTURBED_RESETS[at, 0], _DISTURBED_RESETS[at, 1], _DISTURBED_RESETS[at, 2]):
            position = _DISTURBED_RESETS[at, 3]
    _place(tia, number, position, False)


@portable
def _release_missile(tia: Record, player: int, clock: int) -> None:
    """It was held at the middle of its player."""
    out_of_line()
    catch_up(tia.picture, clock)
    middle = _PLAYER_WIDTHS[_get(tia, NUSIZ0 + player) & 7] >> 1
    _place(tia, MISSILE_0 + player, _remainder(tia.positions[player] + middle, WIDTH), False)


@portable
def _move_objects(tia: Record, game: Record, cycle: int) -> None:
    out_of_line()
    picture = tia.picture
    catch_up(picture, CLOCKS_PER_CYCLE * cycle)
    tia.moved_at = cycle
    cycle_in_line = _remainder(cycle, LINE_CYCLES)
    if _extends_blank(cycle_in_line) and game.shows_late_starts:
        picture.has_late_start = True
    for number in range(5):
        shift = _HMOVE_SHIFTS[cycle_in_line, _get(tia, HMP0 + number) >> 4]
        if shift or picture.places[number] != picture.next_places[number]:
            _place(tia, number, _remainder(tia.positions[number] + shift + WIDTH, WIDTH), False)


@portable
def _resize(tia: Record, player: int, clock: int) -> None:
    out_of_line()
    catch_up(tia.picture, clock)
    _update_player(tia, player, clock)
    _update_missile(tia, player, clock)
    _place(tia, player, tia.positions[player], False)
    _place(tia, MISSILE_0 + player, tia.positions[MISSILE_0 + player], False)


# The bus


@inlined
def _end_frame(tia: Record, clock: int) -> None:
    catch_up(tia.picture, clock)
    tia.is_in_frame = False


@inlined
def _sync(tia: Record, value: int, clock: int) -> None:
    """A frame ends when VSYNC goes off, after at least a line."""
    if value & 2:
        tia.sync_ends_at = clock + LINE_CLOCKS
    elif clock >= tia.sync_ends_at:
        tia.sync_ends_at = NEVER
        _end_frame(tia, clock)


@inlined
def write(tia: Record, game: Record, address: int, value: int, cycle: int) -> int:
    """Returns the cycle at which the processor goes on."""
    register = address & 0x3F
    if CLOCKS_PER_CYCLE * cycle >= tia.overrun_at:
        _end_frame(tia, CLOCKS_PER_CYCLE * cycle)
    if register == WSYNC:
        return cycle + LINE_CYCLES - 1 - _remainder(cycle + LINE_CYCLES - 1, LINE_CYCLES)
    _write_register(tia, game, register, value, cycle)
    return cycle


@portable
def _write_register(tia: Record, game: Record, register: int, value: int, cycle: int) -> None:
    out_of_line()
    _set_one(register, (tia, game, value, cycle))


@inlined
def _set(register: int, tia: Record, game: Record, value: int, cycle: int) -> None:
    """Some writes show a few clocks late."""
    clock = CLOCKS_PER_CYCLE * cycle
    picture = tia.picture
    changed = value ^ _get(tia, register)
    tia.registers[register] = value
    if register == GRP0:  # writing one player's graphics moves the other's through the vertical delay
        tia.delayed[PLAYER_1] = _get(tia, GRP1)
        _update_player(tia, PLAYER_0, clock + 1)
        _update_player(tia, PLAYER_1, clock + 1)
    elif register == GRP1:
        tia.delayed[PLAYER_0] = _get(tia, GRP0)
        tia.delayed[BALL] = _get(tia, ENABL)
        _update_player(tia, PLAYER_0, clock + 1)
        _update_player(tia, PLAYER_1, clock + 1)
        _update_ball(tia, clock + 1)
    elif register == HMOVE:
        _move_objects(tia, game, cycle)
    elif register == HMCLR:
        for number in range(5):
            tia.registers[HMP0 + number] = 0
    elif register == CXCLR:
        catch_up(picture, clock)
        picture.collisions = 0
    elif RESP0 <= register <= RESP1:
        _reset_player(tia, register - RESP0, clock)
    elif RESM0 <= register <= RESBL:
        _reset_bar(tia, register - RESP0, cycle)
    elif NUSIZ0 <= register <= NUSIZ1:
        _resize(tia, register - NUSIZ0, clock + 8)
    elif register == VSYNC:
        _sync(tia, value, clock)
    elif changed:
        _change(tia, game, register, changed, cycle)


_set_one = specialised(_set, range(64))


@inlined
def _change(tia: Record, game: Record, register: int, changed: int, cycle: int) -> None:
    """For the registers whose writes matter only if the value is new. `changed` has the bits that differ."""
    value = _get(tia, register)
    clock = CLOCKS_PER_CYCLE * cycle
    picture = tia.picture
    if COLUP0 <= register <= COLUBK:
        if picture.is_drawn:
            catch_up(picture, clock)
        picture.colours[register - COLUP0] = game.palette[value >> 1]
    elif PF0 <= register <= PF2:
        _update_playfield(tia, clock + _PLAYFIELD_DELAYS[cycle & 3], False)
    elif ENAM0 <= register <= ENAM1:
        _update_missile(tia, register - ENAM0, clock)
    elif register == ENABL or register == VDELBL:  # noqa: SIM109
        _update_ball(tia, clock)
    elif REFP0 <= register <= REFP1:
        _update_player(tia, register - REFP0, clock + 1)
    elif VDELP0 <= register <= VDELP1:
        _update_player(tia, register - VDELP0, clock)
    elif register == CTRLPF:
        _update_playfield(tia, clock, _remainder(clock, LINE_CLOCKS) < BLANK_CLOCKS + WIDTH // 2 - 1)
        _update_ball(tia, clock)
        picture.layering = value & (SCORE_MODE | FIELD_IN_FRONT)
    elif RESMP0 <= register <= RESMP1:
        if changed & ~value & 2:
            _release_missile(tia, register - RESMP0, clock)
        _update_missile(tia, register - RESMP0, clock)
    elif register == VBLANK:
        catch_up(picture, clock + 1)
        picture.is_blanked = value & 2
        if changed & ~value & _DUMPS_PADDLES:
            tia.charging_since = cycle


@portable
def read(tia: Record, address: int, cycle: int) -> int:
    """The top two bits. The TIA does not drive the others."""
    out_of_line()
    register = address & 0x0F
    if register < INPT0:
        catch_up(tia.picture, CLOCKS_PER_CYCLE * cycle)
        return (tia.picture.collisions >> 2 * register & 3) << 6
    if register < INPT4:
        is_dumped = _get(tia, VBLANK) & _DUMPS_PADDLES
        is_charged = cycle - tia.charging_since > tia.charge_cycles[register - INPT0]
        return 0x80 if is_charged and not is_dumped else 0
    return tia.buttons[register - INPT4] if register < INPT4 + 2 else 0
