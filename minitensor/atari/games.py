"""The games that are verified against ALE: their actions, and where they keep the score and the lives.

To add a game, give it an entry and run `python benchmarks/emulator.py verify --games NAME`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

Meaning = Callable[[int], int]
Bytes = Mapping[int, Meaning]
"""For each address in RAM, from 0x80 to 0xFF, what its byte stands for."""

# Buttons. The directions have the joystick's own bits.
FIRE = 0x01
RESET = 0x02
SELECT = 0x04
UP = 0x10
DOWN = 0x20
LEFT = 0x40
RIGHT = 0x80
JOYSTICK = -1  # in place of a paddle's number

_MOVES = "UP RIGHT LEFT DOWN UPRIGHT UPLEFT DOWNRIGHT DOWNLEFT"
ALL_ACTIONS = " ".join(["NOOP FIRE", _MOVES, *(f"{move}FIRE" for move in _MOVES.split())])
_SIDEWAYS = "NOOP FIRE RIGHT LEFT RIGHTFIRE LEFTFIRE"
_FOUR_WAYS = "NOOP FIRE UP RIGHT LEFT DOWN UPFIRE RIGHTFIRE LEFTFIRE DOWNFIRE"
_NO_FIRE = f"NOOP {_MOVES}"


def buttons_of(action: str) -> int:
    """From ALE's name for an action, such as UPLEFTFIRE."""
    buttons = {"FIRE": FIRE, "UP": UP, "DOWN": DOWN, "LEFT": LEFT, "RIGHT": RIGHT}
    return sum(bit for name, bit in buttons.items() if name in action)


class Game(NamedTuple):
    score: Bytes  # added up
    endings: Sequence[Bytes]  # the game is over when all the conditions of any one of these hold
    lives: Bytes = MappingProxyType({})  # added up
    actions: str = ALL_ACTIONS
    paddle: int = JOYSTICK
    start: Sequence[tuple[int, int]] = ((RESET, 12),)  # buttons and frames, after a second with none
    top_line: int = 34  # the first that is shown, counted from the end of VSYNC
    shows_late_starts: bool = True  # the black bars that HMOVE leaves at the left edge
    score_wraps_at: int = 0
    ignores_falls: bool = False  # of the score
    ignores_last_frame: bool = False  # the game spoils its score as it ends
    counts_only_losses: int = 0  # if not 0, the lives at the start. A life that is won does not count


def rom_name(game: str) -> str:
    """ale-py's name for the cartridge: ms_pacman for MsPacman."""
    return re.sub(r"(?<=.)(?=[A-Z])", "_", game).lower()


def _decimal(byte: int) -> int:
    """A byte holds two decimal digits."""
    return 10 * (byte >> 4) + (byte & 0x0F)


def _scaled(meaning: Meaning, scale: int) -> Meaning:
    return lambda byte: scale * meaning(byte)


def _number(*addresses: int, unit: int = 1, base: int = 100, digit: Meaning = _decimal) -> dict[int, Meaning]:
    """A number in these bytes, the least significant first."""
    return {address: _scaled(digit, unit * base**place) for place, address in enumerate(addresses)}


def _lead(own: int, other: int, digit: Meaning = _decimal) -> Bytes:
    return {own: digit, other: _scaled(digit, -1)}


def _bits(mask: int = 0xFF, plus: int = 0) -> Meaning:
    lowest = mask & -mask
    return lambda byte: (byte & mask) // lowest + plus


def _is(value: int, mask: int = 0xFF) -> Meaning:
    return lambda byte: byte & mask == value


def _is_not(value: int, mask: int = 0xFF) -> Meaning:
    return lambda byte: byte & mask != value


def _before(address: int) -> int:
    """Stands for that byte as it was a frame earlier."""
    return address - 0x80


def _sprite_digit(byte: int) -> int:
    """Some games keep only the offset of each digit's picture."""
    return byte // 8 if byte % 8 == 0 and byte < 80 else 0


def _boxing_points(byte: int) -> int:
    return 100 if byte == 0xC0 else _decimal(byte)


def _riverraid_lives(byte: int) -> int:
    return {0x58: 4, 0x59: 1}.get(byte, byte // 8 + 1)


def _digit_or_blank(byte: int) -> int:
    return 0 if byte & 0x0F == 0xA else byte & 0x0F


GAMES = {
    "Alien": Game(
        _number(0x8B, 0x89, 0x87, 0x85, 0x83, unit=10, base=10, digit=lambda b: 0 if b == 0x80 else b >> 3),
        endings=[{0xC0: _is(0, 0x0F)}],
        lives={0xC0: _bits(0x0F)},
    ),
    "Amidar": Game(
        _number(0xD9, 0xDA, 0xDB),
        endings=[{0xD6: _is(0x80)}],
        lives={0xD6: _bits(0x0F)},
        actions=_FOUR_WAYS,
        start=[(RESET, 8)],
    ),
    "Assault": Game(
        _number(0x82, 0x81, 0x80),
        endings=[{0xE5: _is(0)}],
        lives={0xE5: _bits()},
        actions="NOOP FIRE UP RIGHT LEFT RIGHTFIRE LEFTFIRE",
        start=[(RESET, 8)],
    ),
    "Asterix": Game(
        _number(0xE0, 0xDF, 0xDE),
        endings=[{0xD3: _is(1, 0x0F), 0xC7: _is(1)}],
        lives={0xD3: _bits(0x0F)},
        actions=_NO_FIRE,
        start=[(RESET, 8), (FIRE, 1)],
    ),
    "Atlantis": Game(
        _number(0xA2, 0xA3, 0xA1, unit=100),
        endings=[{0xF1: _is(0xFF)}],
        lives={0xF1: _bits()},
        actions="NOOP FIRE RIGHTFIRE LEFTFIRE",
        ignores_last_frame=True,
    ),
    "BankHeist": Game(
        _number(0xDA, 0xD9, 0xD8), endings=[{0xD5: _is(0), 0xCE: _is(1)}], lives={0xD5: _bits()}
    ),
    "Bowling": Game(
        _number(0xA1, 0xA6),
        endings=[{0xA4: lambda frame: frame > 0x10}],
        actions="NOOP FIRE UP DOWN UPFIRE DOWNFIRE",
    ),
    "Boxing": Game(
        _lead(0x92, 0x93, _boxing_points),
        endings=[{0x92: _is(0xC0)}, {0x93: _is(0xC0)}, {0x90: _is(0, 0xF0), 0x91: _is(0)}],
        start=[(RESET, 8)],
    ),
    "Breakout": Game(
        {0xCD: _decimal, 0xCC: _scaled(_bits(0x0F), 100)},
        endings=[{0xB9: _is(0), _before(0xB9): _is_not(0)}],
        lives={0xB9: _bits()},
        actions="NOOP FIRE RIGHT LEFT",
        paddle=0,
        start=[(RESET, 8)],
    ),
    "Centipede": Game(
        _number(0xF6, 0xF5, 0xF4),
        endings=[{0xA6: _is_not(0, 0x40)}],
        lives={0xED: _bits(0x70, plus=1)},
        ignores_falls=True,
    ),
    "ChopperCommand": Game(
        _number(0xEE, 0xEC, unit=100), endings=[{0xE4: _is(0, 0x0F)}], lives={0xE4: _bits(0x0F)}
    ),
    "CrazyClimber": Game(
        _number(0x82, 0x83, 0x84, 0x85, unit=100, base=10, digit=_bits()),
        endings=[{0xAA: _is(0)}],
        lives={0xAA: _bits()},
        actions=_NO_FIRE,
        ignores_falls=True,
    ),
    "FishingDerby": Game(
        _lead(0xBD, 0xBE), endings=[{0xBD: _is(0x99)}, {0xBE: _is(0x99)}], start=[(RESET, 8)]
    ),
    "Freeway": Game(_number(0xE7), endings=[{0x96: _is(1)}], actions="NOOP UP DOWN", ignores_falls=True),
    "Frostbite": Game(
        _number(0xCA, 0xC9, 0xC8),
        endings=[{0xCC: _is(0, 0x0F), 0xF1: _is_not(0, 0x80)}],
        lives={0xCC: _bits(0x0F, plus=1)},
    ),
    "Gopher": Game(
        _number(0xB2, 0xB1, 0xB0),
        endings=[{0xB4: _is(0, 0x07)}],
        lives={0xB4: lambda carrots: (carrots & 0x07).bit_count()},
        actions="NOOP FIRE UP RIGHT LEFT UPFIRE RIGHTFIRE LEFTFIRE",
        start=[(RESET, 16), (FIRE, 1)],
    ),
    "Hero": Game(_number(0xB9, 0xB8, 0xB7), endings=[{0xB3: _is(0)}], lives={0xB3: _bits()}),
    "IceHockey": Game(_lead(0x8A, 0x8B), endings=[{0x86: _is(0), 0x87: _is(0)}]),
    "Kangaroo": Game(
        _number(0xA8, 0xA7, unit=100),
        endings=[{0xAD: _is(0xFF)}],
        lives={0xAD: _bits(0x07, plus=1)},
        start=[(RESET, 8)],
    ),
    "Krull": Game(
        _number(0x9E, 0x9D, 0x9C),
        endings=[{0x9F: _is(0), 0xA2: _is(3), 0x80: _is(0x80)}],
        lives={0x9F: _bits(0x07, plus=1)},
        start=[(RESET, 8)],
    ),
    "KungFuMaster": Game(
        _number(0x9A, 0x99, 0x98),
        endings=[{0x9D: _is(0xFF)}],
        lives={0x9D: _bits(0x07, plus=1)},
        actions="NOOP UP RIGHT LEFT DOWN DOWNRIGHT DOWNLEFT RIGHTFIRE LEFTFIRE DOWNFIRE "
        "UPRIGHTFIRE UPLEFTFIRE DOWNRIGHTFIRE DOWNLEFTFIRE",
        start=[(RESET, 8)],
    ),
    "MsPacman": Game(
        _number(0xF8, 0xF9, 0xFA),
        endings=[{0xFB: _is(0, 0x0F), 0xA7: _is(0x53)}],
        lives={0xFB: _bits(0x07, plus=1)},
        shows_late_starts=False,
        actions=_NO_FIRE,
    ),
    "Phoenix": Game(
        {0xC7: _scaled(_bits(0xF0), 10), **_number(0xC8, 0xC9, unit=100)},
        endings=[{0xCC: _is(0x80)}],
        lives={0xCB: _bits(0x07)},
        actions="NOOP FIRE RIGHT LEFT DOWN RIGHTFIRE LEFTFIRE DOWNFIRE",
        start=[(RESET, 8)],
    ),
    "Pong": Game(
        _lead(0x8E, 0x8D, _bits()), endings=[{0x8D: _is(21)}, {0x8E: _is(21)}], actions=_SIDEWAYS, paddle=1
    ),
    "Qbert": Game(
        _number(0xDB, 0xDA, 0xD9),
        endings=[{0x88: _is(0xFE)}, {0x88: _is(2), _before(0x88): _is(0xFF)}],
        lives={0x88: lambda byte: (byte ^ 0x80) - 0x80},  # a signed byte
        actions="NOOP FIRE UP RIGHT LEFT DOWN",
        ignores_last_frame=True,
        counts_only_losses=4,
        start=[(RESET, 8)],
        top_line=40,
    ),
    "Riverraid": Game(
        _number(0xD7, 0xD5, 0xD3, 0xD1, 0xCF, 0xCD, base=10, digit=_sprite_digit),
        endings=[{0xC0: _is(0x58), _before(0xC0): _is(0x59)}],
        lives={0xC0: _riverraid_lives},
        start=[(RESET, 8)],
    ),
    "RoadRunner": Game(
        _number(0xC9, 0xCA, 0xCB, 0xCC, unit=100, base=10, digit=_digit_or_blank),
        endings=[{0xC4: _is(0, 0x07), 0xB9: _is_not(0)}, {0xC4: _is(0, 0x07), 0xBD: _is_not(0)}],
        lives={0xC4: _bits(0x07, plus=1)},
        start=[(RESET, 8)],
    ),
    "Seaquest": Game(
        _number(0xBA, 0xB9, 0xB8),
        endings=[{0xA3: _is_not(0)}],
        lives={0xBB: _bits(plus=1)},
        start=[(RESET, 8)],
    ),
    "SpaceInvaders": Game(
        _number(0xE8, 0xE6),
        endings=[{0x98: _is_not(0, 0x80)}, {0xC9: _is(0)}],
        lives={0xC9: _bits()},
        actions=_SIDEWAYS,
        score_wraps_at=10_000,
    ),
    "UpNDown": Game(
        _number(0x82, 0x81, 0x80),
        endings=[{0x86: _is(0, 0x0F), 0x94: lambda timer: timer > 0x40}],
        lives={0x86: _bits(0x0F, plus=1)},
        actions="NOOP FIRE UP DOWN UPFIRE DOWNFIRE",
        start=[(RESET, 8), (FIRE, 1)],
        top_line=30,
    ),
    "VideoPinball": Game(
        _number(0xB0, 0xB2, 0xB4),
        endings=[{0xAF: _is(1, 0x01)}],
        lives={0xA8: _bits(0x01, plus=4), 0x99: _scaled(_bits(0x07), -1)},
        actions="NOOP FIRE UP RIGHT LEFT DOWN UPFIRE RIGHTFIRE LEFTFIRE",
    ),
    "Zaxxon": Game(_number(0xE9, 0xE8, unit=100), endings=[{0xEA: _is(0, 0x07)}], lives={0xEA: _bits(0x07)}),
}
