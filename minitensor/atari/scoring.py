"""Reading a game's score, lives and ending from its RAM, by its entry in games.py.

Each function of a byte in that entry becomes a table of 256 values, so all games share this code.
"""

from __future__ import annotations

import numpy as np

from minitensor.atari.games import Bytes, Game
from minitensor.atari.riot import RAM_BYTES
from minitensor.backends.portable import Record, inlined, signed

_MOST_TERMS = 6
_SCORE, _LIVES, _FIRST_ENDING = range(3)
_MOST_SUMS = _FIRST_ENDING + 3

# The score, the lives and each ending are sums, with a term for each of a few bytes.
RULES = np.dtype(
    [
        ("sums", np.int64),
        ("terms", np.int64, _MOST_SUMS),
        ("addresses", np.uint8, (_MOST_SUMS, _MOST_TERMS)),
        ("values", np.int32, (_MOST_SUMS, _MOST_TERMS, 256)),
        ("score_wraps_at", np.int64),
        ("ignores_falls", np.int64),
        ("ignores_last_frame", np.int64),
        ("counts_only_losses", np.int64),
    ],
    align=True,
)
STANDING = np.dtype(
    [
        ("score", np.int64),
        ("lives", np.int64),
        ("shown_lives", np.int64),  # differs from `lives` only with `counts_only_losses`
        ("is_over", np.int64),
        ("earlier_ram", np.uint8, RAM_BYTES),  # after the frame before
    ],
    align=True,
)


def tabulate(rules: Record, game: Game) -> None:
    """Fill in blank rules, on the host. An ending's sum counts its conditions that fail."""
    sums: list[Bytes] = [game.score, game.lives, *game.endings]
    rules.sums = len(sums)
    for number, terms in enumerate(sums):
        rules.terms[number] = len(terms)
        for term, (address, meaning) in enumerate(terms.items()):
            values = np.array([meaning(byte) for byte in range(256)])
            rules.addresses[number, term] = address
            rules.values[number, term] = values if number < _FIRST_ENDING else ~values
    rules.score_wraps_at = game.score_wraps_at
    rules.ignores_falls = game.ignores_falls
    rules.ignores_last_frame = game.ignores_last_frame
    rules.counts_only_losses = game.counts_only_losses


@inlined
def _sum(console: Record, rules: Record, number: int) -> int:
    total = 0
    for term in range(rules.terms[number]):
        address = signed(rules.addresses[number, term])
        ram = console.riot.ram if address >= RAM_BYTES else console.standing.earlier_ram
        total += rules.values[number, term, ram[address & (RAM_BYTES - 1)]]
    return total


@inlined
def update(console: Record, rules: Record) -> int:
    """After a frame. Returns its reward."""
    standing = console.standing
    standing.is_over = False
    for ending in range(_FIRST_ENDING, rules.sums):
        standing.is_over |= _sum(console, rules, ending) == 0

    lives = _sum(console, rules, _LIVES)
    if not rules.counts_only_losses:
        standing.lives = lives
    elif lives == standing.shown_lives - 1:
        standing.lives -= 1
    standing.shown_lives = lives
    if standing.is_over:
        standing.lives = 0

    score = _sum(console, rules, _SCORE)
    reward = score - standing.score
    standing.score = score
    for at in range(RAM_BYTES):
        standing.earlier_ram[at] = console.riot.ram[at]
    if reward < 0:
        reward = 0 if rules.ignores_falls else reward + rules.score_wraps_at
    return 0 if standing.is_over and rules.ignores_last_frame else reward
