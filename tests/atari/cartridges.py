"""Cartridges of random instructions, to hold each chip to ALE where no game goes.

A program's values come from RAM, which a test fills with new random bytes before each frame.
"""

import numpy as np

from minitensor.atari import console, tia
from minitensor.atari.games import RESET, Game
from minitensor.atari.machine import Machine, load
from minitensor.atari.opcodes import instruction_set

OPCODES = {(name, operand): code for code, (name, operand, _) in instruction_set().items()}
RESULTS = range(0xC0, 0xF0)  # the RAM where programs leave what they read
CODE_BYTES = 3600
_ALIVE = 0xA3
RULES = Game(score={}, endings=[], start=[(RESET, 8)])
SOUND = range(tia.RESBL + 1, tia.GRP0)
DRAWING = [register for register in range(tia.NUSIZ0, tia.CXCLR) if register not in SOUND]


def assemble(name, operand="", value=0):
    length = 0 if operand in ("", "A", "stack") else 2 if "abs" in operand else 1
    return bytes([OPCODES[name, operand]]) + int(value).to_bytes(length, "little")


def store(register, value):
    return assemble("LDA", "#", value) + assemble("STA", "zp", register)


def wait(lines):
    loop = assemble("STA", "zp", tia.WSYNC) + assemble("DEY") + assemble("BNE", "#", 256 - 5)
    return assemble("LDY", "#", lines) + loop


def framed(body, lines_after=100):
    """A bank of ROM that runs `body` once a frame, from the top of the picture."""
    code = store(tia.VSYNC, 2) + wait(3) + store(tia.VSYNC, 0) + store(tia.VBLANK, 0) + wait(33) + body
    code += store(_ALIVE, 0) + wait(lines_after) + assemble("JMP", "abs", 0xF000)
    return code.ljust(0xFFC, b"\0") + b"\x00\xf0\x00\xf0"


def _random_value(rng):
    return assemble("LDA", "zp", rng.integers(0x80, RESULTS.start))


def _random_delay(rng):
    """A branch to the next instruction takes a cycle more if it is taken."""
    return assemble("NOP") * rng.integers(4) + assemble("BMI", "#", 0) * rng.integers(2)


def _keep(rng):
    """Mix A into a result."""
    address = rng.choice(RESULTS)
    return assemble("EOR", "zp", address) + assemble("STA", "zp", address)


def tia_program(rng, registers, first=b""):
    """Writes to these registers at any time in a line, and reads of the collisions."""
    body = first + b"".join(store(tia.COLUP0 + at, 0x24 + 0x32 * at) for at in range(4))
    body += b"".join(store(register, 0) for register in range(tia.RESP0, tia.RESBL + 1))
    while len(body) < CODE_BYTES:
        body += _random_value(rng) + _random_delay(rng) + assemble("STA", "zp", rng.choice(registers))
        if rng.random() < 0.1:
            body += assemble("LDA", "zp", rng.integers(8)) + _keep(rng) + assemble("STA", "zp", tia.CXCLR)
        if rng.random() < 0.15:
            body += assemble("STA", "zp", tia.WSYNC)
    return framed(body)


def random_drawing():
    """A loaded cartridge, for machines that have no games. The joystick changes what it draws."""
    rng = np.random.default_rng(0)
    stir = assemble("LDA", "abs", 0x280) + assemble("ADC", "zp,x", 0x80) + assemble("STA", "zp,x", 0x80)
    stir += assemble("DEX") + assemble("BPL", "#", 256 - 10)
    return load(tia_program(rng, DRAWING, first=assemble("LDX", "#", 63) + stir), RULES)


def timer_program(rng):
    """It sets the timer, waits for it, and reads it both before and after it expires."""
    body = b""
    while len(body) < CODE_BYTES // 4:
        body += (
            _random_value(rng) + assemble("AND", "#", 15) + assemble("STA", "abs", 0x294 + rng.integers(3))
        )
        if rng.random() < 0.3:
            body += assemble("ORA", "#", 2) + assemble("STA", "abs", 0x295) + assemble("LDX", "abs", 0x284)
            body += assemble(rng.choice(["BNE", "BPL"]), "#", 256 - 5)
        for _ in range(rng.integers(6)):
            body += _random_delay(rng) + assemble("LDA", "abs", 0x284 + rng.integers(2)) + _keep(rng)
    return framed(body)


def cpu_program(rng, decimal):
    """Every instruction that does not jump. After each, its flags and its duration are kept."""
    skipped = {"JMP", "JSR", "RTS", "RTI", "BRK", "TXS", "PHA", "PHP", "PLP", "SED"}
    choices = [key for key in OPCODES if key[0] not in skipped and key[1] != "stack"]
    if decimal:
        choices = [key for key in choices if key[0] in ("ADC", "SBC", "SEC", "CLC")]
    body = assemble("LDX", "#", 0xFF) + assemble("TXS") + assemble("SED" if decimal else "CLD")
    while len(body) < CODE_BYTES:
        name, operand = choices[rng.integers(len(choices))]
        is_branch = name.startswith("B") and name != "BIT"
        value = {"#": 0 if is_branch else rng.integers(256), "(zp,x)": 0xEC, "(zp),y": 0xF0}.get(operand)
        if value is None:
            reads_rom = "abs" in operand and name[:2] in ("LD", "CM", "AD")
            value = rng.integers(0xF0F0, 0xF100) if reads_rom else rng.integers(0x80, 0xB0)
        body += store(0xF0, 0x90) + store(0xF1, 0) + assemble("LDX", "#", 4)
        body += assemble("LDY", "#", rng.integers(16))
        body += assemble("LDA", "#", 200) + assemble("STA", "abs", 0x294) + _random_value(rng)
        body += assemble(name, operand, value if operand not in ("", "A") else 0)
        body += assemble("PHP") + _keep(rng) + assemble("LDA", "stack") + _keep(rng)
        for fetch in (assemble("TXA"), assemble("TYA"), assemble("LDA", "abs", 0x284)):
            body += fetch + _keep(rng)
    return framed(body)


def data_bus_program(rng):
    """It reads the TIA in each addressing mode, and by pulling from a stack that points at it."""
    body = b""
    while len(body) < CODE_BYTES // 4:
        register = rng.integers(14)
        body += assemble("LDX", "#", 0) + assemble("LDY", "#", 0) + store(0xF0, register) + store(0xF1, 0x21)
        operands = {"zp": 0x30, "zp,x": 0x10, "abs": 0x2100, "abs,y": 0x100}
        for operand, mirror in operands.items():
            body += assemble("LDA", operand, mirror + register) + _keep(rng)
        for operand in ("(zp,x)", "(zp),y"):
            body += assemble("LDA", operand, 0xF0) + _keep(rng)
        body += assemble("LDX", "#", rng.choice([0xFF, register])) + assemble("TXS")
        body += assemble("LDA", "stack") + _keep(rng)
    return framed(body)


def both_consoles(rom, folder):
    """ALE's and ours. ALE takes any file under a game's name. Seaquest goes on while `_ALIVE` is 0."""
    import ale_py

    path = folder / "seaquest.bin"
    path.write_bytes(rom)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(str(path))
    return ale, Machine(load(rom, RULES), RULES, console.SHOWS_SCREEN, frameskip=1, in_colour=True)


def differences(rom, folder, rng, frames):
    """The frames with other RAM, and the pixels that differ."""
    ale, ours = both_consoles(rom, folder)
    bad_frames = bad_pixels = 0
    for _ in range(frames):
        ours.ram[:] = rng.integers(256, size=128)
        ours.ram[_ALIVE - 0x80] = 0
        for address, byte in enumerate(ours.ram.tolist()):
            ale.setRAM(address, byte)
        ale.act(0)
        ours.step(0)
        bad_frames += bool((ale.getRAM() != ours.ram).any())
        bad_pixels += np.count_nonzero((ale.getScreenRGB() != ours.screen(in_colour=True)).any(axis=2))
    return bad_frames, bad_pixels
