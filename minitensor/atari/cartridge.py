"""The cartridge: 2 to 32 KB of ROM, of which the processor sees one bank of 4 KB at a time.

A larger cartridge has a hotspot for each bank, near the top of its addresses. Any access to a hotspot
selects that bank. These are Atari's schemes F8, F6 and F4.
"""

from __future__ import annotations

import struct

import numpy as np

from minitensor.atari.opcodes import decode
from minitensor.backends.portable import Record, inlined, signed

BANK_BYTES = 4096
_MOST_BYTES = 8 * BANK_BYTES
# For each count of banks: the first hotspot, and the bank at power-on. One bank needs no hotspot.
_SCHEMES = {1: (BANK_BYTES, 0), 2: (0xFF8, 1), 4: (0xFF6, 0), 8: (0xFF4, 0)}

CARTRIDGE = np.dtype(
    [
        ("banks", np.int64),
        ("first_hotspot", np.int64),
        ("first_bank", np.int64),
        ("rom", np.uint8, _MOST_BYTES),
        ("instructions", np.uint32, _MOST_BYTES),  # what is decoded at each byte, which saves doing it again
    ],
    align=True,
)


def insert(cartridge: Record, rom: bytes) -> None:
    """Fill in a blank cartridge, on the host."""
    if len(rom) == BANK_BYTES // 2:  # it ignores the top address line
        rom *= 2
    banks, remainder = divmod(len(rom), BANK_BYTES)
    if remainder or banks not in _SCHEMES:
        raise ValueError(f"a cartridge has 2, 4, 8, 16 or 32 KB, and this one has {len(rom):,} bytes")
    cartridge.banks = banks
    cartridge.first_hotspot, cartridge.first_bank = _SCHEMES[banks]
    cartridge.rom[: len(rom)] = np.frombuffer(rom, np.uint8)
    padded = rom + bytes(4)
    for at in range(len(rom)):
        opcode, word, following = struct.unpack_from("<BHH", padded, at)
        cartridge.instructions[at] = decode(opcode, word, following)


@inlined
def access(console: Record, cartridge: Record, address: int) -> int:
    """Switch banks if the address is a hotspot, and give the byte that is there."""
    offset = address & (BANK_BYTES - 1)
    bank = offset - cartridge.first_hotspot
    if 0 <= bank < cartridge.banks:
        console.bank_start = bank * BANK_BYTES
    return signed(cartridge.rom[signed(console.bank_start) + offset])
