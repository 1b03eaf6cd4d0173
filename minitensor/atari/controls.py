"""One player's joystick or paddle, and the console's switches."""

from __future__ import annotations

from minitensor.atari.games import FIRE, JOYSTICK, LEFT, RESET, RIGHT, SELECT
from minitensor.atari.tia import NEVER
from minitensor.backends.portable import Record, inlined

_DIRECTIONS = 0xF0
_SWITCHES_AT_REST = 0x3F  # colour, and both difficulties at B
_RELEASED = 0x80

# ALE turns a paddle by a fixed resistance at each frame, between two limits. These are in ohms.
_TURN = 23_000
_LEAST = 27_450
_MOST = 790_196
_MIDDLE = (_LEAST + _MOST) // 2


@inlined
def _charge_cycles(resistance: int) -> int:
    """1.6 RC, for a capacitor of 0.01 µF and a processor at 1.19 MHz."""
    return resistance * 1904 // 100_000


def plug_in(console: Record, game: Record) -> None:
    """On the host, after a reset."""
    console.resistance = _MIDDLE
    console.tia.buttons = _RELEASED
    console.tia.charge_cycles = NEVER
    if game.paddle != JOYSTICK:
        console.tia.charge_cycles[:2] = _charge_cycles(_MIDDLE)
        console.tia.charge_cycles[2:] = -1  # the second pair is always charged


@inlined
def press(console: Record, game: Record, buttons: int) -> None:
    """Hold these buttons for a frame. On the ports, a pressed button is a 0."""
    console.riot.ports[1] = _SWITCHES_AT_REST ^ (buttons & RESET != 0) ^ (buttons & SELECT != 0) << 1
    if game.paddle == JOYSTICK:
        console.riot.ports[0] = 0xFF ^ buttons & _DIRECTIONS
        console.tia.buttons[0] = 0 if buttons & FIRE else _RELEASED
        return
    turn = _TURN if buttons & LEFT else -_TURN if buttons & RIGHT else 0
    console.resistance = max(_LEAST, min(console.resistance + turn, _MOST))
    console.tia.charge_cycles[game.paddle] = _charge_cycles(console.resistance)
    console.riot.ports[0] = 0xFF ^ (0x80 >> game.paddle if buttons & FIRE else 0)
