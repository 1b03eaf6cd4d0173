"""One console on the host: loading a game, starting it as ALE does, and looking at it."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from minitensor.atari import cartridge, console, controls, cpu, palette, picture, riot, scoring, tia
from minitensor.atari.games import GAMES, Game, rom_name
from minitensor.backends.cpu.row_kernels import host_function
from minitensor.backends.dtypes import Array
from minitensor.backends.portable import Record
from minitensor.checks import needs_extra

_WARM_UP_FRAMES = 60
# ALE fills the RAM at power-on, and the timer at each reset, from a Mersenne Twister with this seed.
# Some games take their own random seed from them.
_ALE_SEED = 4753849
_UNUSED_DRAWS = 3


def _blank(dtype: np.dtype[Any]) -> tuple[Array, Record]:
    """Zeroed bytes, and the record that they hold."""
    memory = np.zeros(dtype.itemsize // 8, np.int64).view(np.uint8)
    return memory, memory.view(dtype).view(np.recarray)[0]


def load(rom: bytes, game: Game) -> Array:
    """The bytes of a `GAME` record, with this cartridge and these rules."""
    memory, record = _blank(console.GAME)
    cartridge.insert(record.cartridge, rom)
    scoring.tabulate(record.rules, game)
    record.paddle = game.paddle
    record.top_line = game.top_line
    record.shows_late_starts = game.shows_late_starts
    return memory


@functools.cache
def load_named(name: str) -> Array:
    roms = needs_extra("ale_py.roms", "atari", f"the cartridge of {name}")
    return load(roms.get_rom_path(rom_name(name)).read_bytes(), GAMES[name])


class Machine:
    """`memory` is the console's row of a state tensor, and `game_memory` the table that a batch shares."""

    def __init__(self, loaded: Array, game: Game, shows: int, frameskip: int, in_colour: bool) -> None:
        self._start = game.start
        self.frameskip = frameskip
        self._first_lives = game.counts_only_losses
        self.game_memory, self._game = _blank(console.GAME)
        self.game_memory[:] = loaded
        self._game.shows = shows
        self._game.frameskip = frameskip
        self._game.in_colour = in_colour
        levels = np.arange(128, dtype=np.uint8) if in_colour else palette.GREYS
        self._game.palette = levels.repeat(8).view(np.int64)

        self.memory, self._console = _blank(console.CONSOLE)
        self._action = np.zeros(2, np.int64)
        self._result = np.zeros(2, np.int64)
        operands = (self.memory, self._result, self._action, self.game_memory)
        addresses = [ctypes.c_void_p(array.ctypes.data) for array in operands]
        self._step = functools.partial(host_function(console.STEP), *addresses)

        self.ram: Array = self._console.riot.ram
        self.stack: Array = self._console.stack.pixels
        self._standing = self._console.standing
        self._picture = self._console.tia.picture
        self._noise = np.random.RandomState()
        self.power_on()

    def _draw(self, count: int) -> Array:
        return self._noise.randint(2**32, size=count, dtype=np.uint32)

    def power_on(self) -> None:
        """As when ALE loads a cartridge."""
        self.memory[:] = 0
        self._noise.seed(_ALE_SEED)
        self.ram[:] = self._draw(riot.RAM_BYTES) % 256
        self._draw(_UNUSED_DRAWS)
        self.reset()

    def _reset_chips(self) -> None:
        """The RAM keeps its contents."""
        record = self._console
        record.tia = np.zeros((), tia.TIA)
        record.tia.sync_ends_at = tia.NEVER
        record.tia.picture.places = picture.place_of(0, 0, False)
        record.tia.picture.next_places = record.tia.picture.places
        record.riot.directions = 0
        riot.set_timer(record.riot, ticks=25 + int(self._draw(1)[0]) % 75, shift=6, cycle=0)
        record.bank_start = self._game.cartridge.first_bank * cartridge.BANK_BYTES
        controls.plug_in(record, self._game)
        vector = int(record.bank_start) + cpu.RESET_VECTOR % cartridge.BANK_BYTES
        cpu.reset(record.cpu, pc=int.from_bytes(self._game.cartridge.rom[vector : vector + 2], "little"))

    def reset(self) -> None:
        """Begin a game, as ALE's `reset_game` does."""
        self._reset_chips()
        for buttons, frames in [(0, _WARM_UP_FRAMES), *self._start]:
            for _ in range(frames):
                self._standing.is_over = False
                self.run_frame(buttons)
        self._standing.is_over = False
        self._standing.lives = self._first_lives or self._standing.lives
        self._console.buttons = 0

    def run_frame(self, buttons: int = 0) -> None:
        """One frame before a game is under way. Its picture fills the stack."""
        self._game.frameskip = 1
        self.step(buttons)
        self._game.frameskip = self.frameskip
        self.stack[:-1] = self.stack[-1]

    def step(self, buttons: int, delay: int = 0) -> tuple[int, bool]:
        """The reward, and whether the game is over."""
        self._action[0] = buttons
        self._action[1] = delay
        self._step()
        reward, is_over = self._result.tolist()
        return reward, bool(is_over)

    @property
    def lives(self) -> int:
        return int(self._standing.lives)

    @property
    def is_over(self) -> bool:
        return bool(self._standing.is_over)

    def screen(self, in_colour: bool) -> Array:
        """A copy of the latest frame: (210, 160, 3), or (210, 160) in grey."""
        if self._game.shows == console.SHOWS_NOTHING or (in_colour and not self._game.in_colour):
            raise ValueError('this console draws no such screen: make it with render_mode="rgb_array"')
        pixels = self._picture.screens.pixels[self._picture.screen, : picture.HEIGHT * picture.WIDTH]
        pixels = pixels.reshape(picture.HEIGHT, picture.WIDTH)
        if not self._game.in_colour:
            return np.array(pixels)
        return (palette.RGB if in_colour else palette.GREYS).take(pixels, axis=0)
