"""Each chip against ALE, on cartridges of random instructions."""

import functools

import numpy as np
import pytest

from minitensor.atari import machine, tia
from minitensor.atari.opcodes import instruction_set
from tests.atari import cartridges
from tests.atari.cartridges import assemble, framed, store

PLAYERS = [tia.GRP0, tia.GRP1, tia.NUSIZ0, tia.REFP1, tia.VDELP0, tia.RESP0, tia.RESP1]
PROGRAMS = {
    "instructions": functools.partial(cartridges.cpu_program, decimal=False),
    "decimal arithmetic": functools.partial(cartridges.cpu_program, decimal=True),
    "timer": cartridges.timer_program,
    "data bus": cartridges.data_bus_program,
    "players": functools.partial(cartridges.tia_program, registers=PLAYERS),
    "picture": functools.partial(cartridges.tia_program, registers=cartridges.DRAWING),
}


def test_every_documented_opcode_is_known():
    assert len(instruction_set()) == 151


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_programs_leave_the_same_ram_and_pixels(ale, name, tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(3):
        assert cartridges.differences(PROGRAMS[name](rng), tmp_path, rng, frames=20) == (0, 0)


@pytest.mark.parametrize(("banks", "first_hotspot"), [(2, 0xFFF8), (4, 0xFFF6), (8, 0xFFF4)])
def test_a_hotspot_selects_its_bank(ale, banks, first_hotspot, tmp_path):
    def bank(number):
        visits = (
            assemble("LDA", "abs", first_hotspot + at) + store(0xC0 + at, number) for at in range(banks)
        )
        return framed(b"".join(visits))

    rom = b"".join(map(bank, range(banks)))
    for console in cartridges.both_consoles(rom, tmp_path):
        ram = console.ram if isinstance(console, machine.Machine) else console.getRAM()
        assert ram[0x40 : 0x40 + banks].tolist() == list(range(banks))


@pytest.mark.parametrize("seed", range(4))
def test_a_cartridge_of_noise_stays_inside_its_console(seed):
    """Nothing checks an index, so no program may lead to a bad one."""
    rng = np.random.default_rng(seed)
    rom = rng.choice(list(instruction_set()), 8192).astype(np.uint8).tobytes()
    loaded = machine.load(rom, cartridges.RULES)
    ours = machine.Machine(loaded, cartridges.RULES, shows=1, frameskip=4, in_colour=True)
    tables = ours.game_memory.copy()
    for buttons in range(20):
        ours.step(buttons)
    assert ours.screen(in_colour=True).shape == (210, 160, 3)
    assert (ours.game_memory == tables).all()


def test_a_cartridge_of_another_size_is_refused():
    with pytest.raises(ValueError, match="this one has 12,288 bytes"):
        machine.load(bytes(3 * 4096), cartridges.RULES)
