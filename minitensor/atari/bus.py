"""The address bus. The 6507 has 13 address lines, and three of them choose the chip."""

from __future__ import annotations

from minitensor.atari import cartridge as rom
from minitensor.atari import riot, tia
from minitensor.atari.opcodes import is_ram
from minitensor.backends.portable import Record, inlined, signed

CARTRIDGE_LINE = 0x1000
_RIOT_LINE = 0x0080


@inlined
def read(console: Record, game: Record, address: int, cycle: int, last_byte: int) -> int:
    """`last_byte` was on the data bus before. It lingers in the bits that the TIA does not drive."""
    if address & CARTRIDGE_LINE:
        return rom.access(console, game.cartridge, address)
    if is_ram(address):
        return signed(console.riot.ram[address & 0x7F])
    if address & _RIOT_LINE:
        return riot.read(console.riot, address, cycle)
    return tia.read(console.tia, address, cycle) | last_byte & 0x3F


@inlined
def write(console: Record, game: Record, address: int, value: int, cycle: int) -> int:
    """Returns the cycle at which the processor goes on."""
    if not address & (CARTRIDGE_LINE | _RIOT_LINE):
        return tia.write(console.tia, game, address, value, cycle)
    if is_ram(address):
        console.riot.ram[address & 0x7F] = value
    elif address & CARTRIDGE_LINE:
        rom.access(console, game.cartridge, address)
    else:
        riot.write(console.riot, address, value, cycle)
    return cycle


@inlined
def peek(console: Record, game: Record, address: int) -> int:
    """A byte of a pointer, a return address or an instruction. Those are only ever in RAM or ROM."""
    if address & CARTRIDGE_LINE:
        return signed(game.cartridge.rom[signed(console.bank_start) + (address & (rom.BANK_BYTES - 1))])
    return signed(console.riot.ram[address & 0x7F])
