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

# Addressing modes. With IMMEDIATE, the operation needs nothing but the operand itself.
IMMEDIATE, ACCUMULATOR, ABSOLUTE, ZERO_PAGE_X, ZERO_PAGE_Y, ABSOLUTE_X, ABSOLUTE_Y = range(7)
INDIRECT, INDIRECT_X, INDIRECT_Y, STACK = range(7, 11)
# Faster cases of ABSOLUTE: an address in RAM, a write to WSYNC, and a loop that waits for the timer.
RAM, WAIT_FOR_LINE, WAIT_FOR_TIMER = range(11, 14)

# Each way to write an operand: its mode, and the instruction's length in bytes.
_SYNTAX = {
    "": (IMMEDIATE, 1),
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


def _faster_modes(name: str, operand: str) -> list[int]:
    """The cases of ABSOLUTE that this instruction can have."""
    if operand == "zp":
        return [RAM, WAIT_FOR_LINE] if name in ("STA", "STX", "STY") else [RAM]
    return [WAIT_FOR_TIMER] if operand == "abs" and name in ("LDA", "LDX", "LDY") else []


def _forms() -> tuple[list[int], Array]:
    """A form packs an instruction's length, cycles, mode and operation, a byte for each.

    Returns every form, and a table of their numbers, (opcode, mode). Any other mode gives the opcode's usual
    form. An undocumented opcode has form 0, which jams the processor.
    """
    forms = [[0, 2, IMMEDIATE, JAM]]
    numbers = np.zeros((256, WAIT_FOR_TIMER + 1), np.uint8)
    for code, (name, operand, cycles) in instruction_set().items():
        usual_mode, length = _SYNTAX[operand]
        numbers[code] = len(forms)
        for mode in [usual_mode, *_faster_modes(name, operand)]:
            numbers[code, mode] = len(forms)
            forms.append([length, cycles, mode, _NAMES.index(name)])
    return [int.from_bytes(form, "little") for form in forms], numbers


FORMS, _FORM_NUMBERS = _forms()
_BNE_OPCODE = 0xD0
_BPL_OPCODE = 0x10
_BACK_5_BYTES = 0xFB
_WSYNC_ADDRESS = 0x02
_TIMER_ADDRESS = 0x284


@inlined
def fields(form: int) -> tuple[int, int, int, int]:
    """The length, cycles, mode and operation."""
    return form & 0xFF, form >> 8 & 0xFF, form >> 16 & 0xFF, form >> 24


@inlined
def is_ram(address: int) -> bool:
    return address & 0x1280 == 0x0080


@inlined
def decode(opcode: int, word: int, following: int) -> int:
    """The number of an instruction's form, and above that the `word` after its opcode.

    `following` is the word after that, which shows whether the instruction begins a loop.
    """
    branch = following & 0xFF
    repeats = following >> 8 == _BACK_5_BYTES and (branch == _BNE_OPCODE or branch == _BPL_OPCODE)  # noqa: SIM109
    mode = ABSOLUTE
    if word == _TIMER_ADDRESS and repeats:
        mode = WAIT_FOR_TIMER
    elif word & 0xFF == _WSYNC_ADDRESS:
        mode = WAIT_FOR_LINE
    elif is_ram(word & 0xFF):
        mode = RAM
    return signed(_FORM_NUMBERS[opcode, mode]) | word << 8
