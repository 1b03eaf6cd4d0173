"""The 6502's instruction set, and decoding an instruction into one integer."""

from __future__ import annotations

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.backends.portable import inlined, signed

# Operations. Those before STA read their operand.
_NAMES = """
    LDA LDX LDY ADC SBC AND ORA EOR CMP CPX CPY BIT PLP RTI ASL LSR ROL ROR INC DEC
    STA STX STY TAX TAY TXA TYA TSX TXS INX INY DEX DEY CLC SEC CLI SEI CLV CLD SED
    BPL BMI BVC BVS BCC BCS BNE BEQ JMP JSR RTS BRK PHA PHP NOP JAM
""".split()  # noqa: SIM905
LDA, LDX, LDY, ADC, SBC, AND, ORA, EOR, CMP, CPX, CPY, BIT, PLP, RTI, ASL, LSR, ROL, ROR, INC, DEC = range(20)
STA, STX, STY, TAX, TAY, TXA, TYA, TSX, TXS, INX, INY, DEX, DEY = range(20, 33)
CLC, SEC, CLI, SEI, CLV, CLD, SED, BPL, BMI, BVC, BVS, BCC, BCS, BNE, BEQ = range(33, 48)
JMP, JSR, RTS, BRK, PHA, PHP, NOP, JAM = range(48, 56)

# Addressing modes. With IMMEDIATE and TARGET, the operand is all that the operation needs: a value, or an
# address to store or jump to. RAM and TIMER_LOOP are special cases of ABSOLUTE.
TARGET, ACCUMULATOR, ABSOLUTE, TIMER_LOOP = range(4)
ZERO_PAGE_X, ZERO_PAGE_Y, ABSOLUTE_X, ABSOLUTE_Y, INDIRECT, INDIRECT_X, INDIRECT_Y, STACK = range(4, 12)
# The commonest have a bit each, and a fixed length.
IMPLIED = 0x10
IMMEDIATE = 0x20
RAM = 0x40

# Each way to write an operand: its mode, and the instruction's length in bytes.
_SYNTAX = {
    "": (IMPLIED, 1),
    "#": (IMMEDIATE, 2),
    "A": (ACCUMULATOR, 1),
    "stack": (STACK, 1),
    "zp": (ABSOLUTE, 2),
    "zp,x": (ZERO_PAGE_X, 2),
    "zp,y": (ZERO_PAGE_Y, 2),
    "abs": (ABSOLUTE, 3),
    "abs,x": (ABSOLUTE_X, 3),
    "abs,y": (ABSOLUTE_Y, 3),
    "(abs)": (INDIRECT, 3),
    "(zp,x)": (INDIRECT_X, 2),
    "(zp),y": (INDIRECT_Y, 2),
}
# The opcodes in hexadecimal, with their cycles in the first row of each table.
_TABLES = (
    """
    .    #   zp  zp,x zp,y abs abs,x abs,y (zp,x) (zp),y
    .    2   3   4    4    4   4     4     6      5
    LDA  A9  A5  B5   .    AD  BD    B9    A1     B1
    LDX  A2  A6  .    B6   AE  .     BE    .      .
    LDY  A0  A4  B4   .    AC  BC    .     .      .
    ADC  69  65  75   .    6D  7D    79    61     71
    SBC  E9  E5  F5   .    ED  FD    F9    E1     F1
    AND  29  25  35   .    2D  3D    39    21     31
    ORA  09  05  15   .    0D  1D    19    01     11
    EOR  49  45  55   .    4D  5D    59    41     51
    CMP  C9  C5  D5   .    CD  DD    D9    C1     D1
    CPX  E0  E4  .    .    EC  .     .     .      .
    CPY  C0  C4  .    .    CC  .     .     .      .
    BIT  .   24  .    .    2C  .     .     .      .
    """,
    """
    .    zp  zp,x zp,y abs abs,x abs,y (zp,x) (zp),y
    .    3   4    4    4   5     5     6      6
    STA  85  95   .    8D  9D    99    81     91
    STX  86  .    96   8E  .     .     .      .
    STY  84  94   .    8C  .     .     .      .
    """,
    """
    .    A   zp  zp,x abs abs,x
    .    2   5   6    6   7
    ASL  0A  06  16   0E  1E
    LSR  4A  46  56   4E  5E
    ROL  2A  26  36   2E  3E
    ROR  6A  66  76   6E  7E
    INC  .   E6  F6   EE  FE
    DEC  .   C6  D6   CE  DE
    """,
)
# The instructions with few forms: (operand, cycles) and their opcodes.
_OTHERS = {
    ("", 2): "TAX:AA TAY:A8 TXA:8A TYA:98 TSX:BA TXS:9A INX:E8 INY:C8 DEX:CA DEY:88 NOP:EA "
    "CLC:18 SEC:38 CLI:58 SEI:78 CLV:B8 CLD:D8 SED:F8",
    ("#", 2): "BPL:10 BMI:30 BVC:50 BVS:70 BCC:90 BCS:B0 BNE:D0 BEQ:F0",
    ("", 3): "PHA:48 PHP:08",
    ("stack", 4): "LDA:68 PLP:28",  # the first is PLA
    ("stack", 6): "RTI:40",
    ("", 6): "RTS:60",
    ("#", 7): "BRK:00",
    ("abs", 3): "JMP:4C",
    ("(abs)", 5): "JMP:6C",
    ("abs", 6): "JSR:20",
}


def instruction_set() -> dict[int, tuple[str, str, int]]:
    """The name, operand and cycles of each documented opcode."""
    opcodes = {}
    for table in _TABLES:
        (_, *operands), (_, *cycles), *rows = map(str.split, table.strip().splitlines())
        for name, *codes in rows:
            for code, operand, count in zip(codes, operands, cycles, strict=True):
                if code != ".":
                    opcodes[int(code, 16)] = name, operand, int(count)
    for (operand, duration), entries in _OTHERS.items():
        for entry in entries.split():
            name, code = entry.split(":")
            opcodes[int(code, 16)] = name, operand, duration
    return opcodes


def _opcode_table() -> Array:
    """(256, 4): length, cycles, mode and operation. An undocumented opcode jams the processor."""
    table = np.tile(np.array([0, 2, TARGET, JAM], np.uint8), (256, 1))
    for code, (name, operand, cycles) in instruction_set().items():
        mode, length = _SYNTAX[operand]
        table[code] = length, cycles, mode, _NAMES.index(name)
    return table


_OPCODES = _opcode_table()
_BNE_OPCODE = 0xD0
_BPL_OPCODE = 0x10
_BACK_5_BYTES = 0xFB
_TIMER_ADDRESS = 0x284


@inlined
def is_ram(address: int) -> bool:
    return address & 0x1280 == 0x0080


@inlined
def decode(opcode: int, low: int, high: int, following: int) -> int:
    """The instruction that begins with these three bytes. `following` holds the next two, low byte first."""
    length = signed(_OPCODES[opcode, 0])
    cycles = signed(_OPCODES[opcode, 1])
    mode = signed(_OPCODES[opcode, 2])
    operation = signed(_OPCODES[opcode, 3])
    operand = low | high << 8 if length == 3 else low
    if mode == ABSOLUTE:
        branch = following & 0xFF
        repeats = following >> 8 == _BACK_5_BYTES and (branch == _BNE_OPCODE or branch == _BPL_OPCODE)  # noqa: SIM109
        if operation >= STA:
            mode = signed(IMMEDIATE if length == 2 else TARGET)
        elif is_ram(operand) and length == 2:
            mode = signed(RAM)
        elif operand == _TIMER_ADDRESS and operation <= LDY and repeats:
            mode = signed(TIMER_LOOP)
    return int(length | cycles << 8 | mode << 16 | operation << 24 | operand << 32)


@inlined
def fields(instruction: int) -> tuple[int, int, int, int, int]:
    """The length, cycles, mode, operation and operand of a decoded instruction."""
    return (
        instruction & 0xFF,
        instruction >> 8 & 0xFF,
        instruction >> 16 & 0xFF,
        instruction >> 24 & 0xFF,
        instruction >> 32 & 0xFFFF,
    )
