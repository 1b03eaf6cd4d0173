"""The 6507, which is a 6502 with fewer pins and no interrupts.

An instruction's reads and writes all happen at its last cycle, and it makes no dummy accesses.
"""

from __future__ import annotations

import numpy as np

from minitensor.atari import bus, riot
from minitensor.atari import opcodes as op
from minitensor.atari.cartridge import BANK_BYTES
from minitensor.atari.tia import WSYNC
from minitensor.backends.portable import Record, inlined, out_of_line, portable, signed, specialised

RESET_VECTOR = 0xFFFC
_BREAK_VECTOR = 0xFFFE
_STACK_PAGE = 0x100
_PULL_OPCODE = 0x28  # the low six bits of PLA and of PLP
_MOST_INSTRUCTIONS = 25_000  # ALE pauses a frame there, if the program has not ended it

CPU = np.dtype(
    [
        ("cycle", np.int64),  # since the last reset
        ("pc", np.int64),
        ("a", np.int64),
        ("x", np.int64),
        ("y", np.int64),
        ("sp", np.int64),
        ("negative", np.int64),  # the flag is bit 7
        ("nonzero", np.int64),  # the flag Z is set when this is 0
        ("carry", np.int64),  # this flag and the rest are 0 or 1
        ("overflow", np.int64),
        ("decimal", np.int64),
        ("interrupt", np.int64),
    ],
    align=True,
)


# Flags and arithmetic


@inlined
def _result(cpu: Record, value: int) -> int:
    """The value's low byte, which also sets the flags N and Z."""
    value &= 0xFF
    cpu.negative = value
    cpu.nonzero = value
    return value


@inlined
def _status(cpu: Record) -> int:
    """The flags as a byte. Bits 4 and 5 are always set."""
    high = cpu.negative & 0x80 | cpu.overflow << 6 | 0x30
    return high | cpu.decimal << 3 | cpu.interrupt << 2 | (cpu.nonzero == 0) << 1 | cpu.carry


@inlined
def _set_status(cpu: Record, status: int) -> None:
    cpu.negative = status
    cpu.overflow = status >> 6 & 1
    cpu.decimal = status >> 3 & 1
    cpu.interrupt = status >> 2 & 1
    cpu.nonzero = ~status & 2
    cpu.carry = status & 1


@inlined
def _add(cpu: Record, value: int) -> None:
    total = cpu.a + value + cpu.carry
    cpu.overflow = ((cpu.a ^ total) & (value ^ total)) >> 7 & 1
    cpu.carry = total >> 8
    cpu.a = _result(cpu, total)


@inlined
def _from_decimal(byte: int) -> int:
    return 10 * (byte >> 4) + (byte & 0x0F)


@inlined
def _to_decimal(number: int) -> int:
    return number // 10 % 10 << 4 | number % 10


@inlined
def _decimal_result(cpu: Record, byte: int, operand: int) -> None:
    """As in ALE, the flags follow the decimal result. The real chip sets N, V and Z before it."""
    cpu.overflow = ((cpu.a ^ byte) & (operand ^ byte)) >> 7 & 1
    cpu.a = _result(cpu, byte)


@portable
def _add_decimal(cpu: Record, value: int) -> None:
    out_of_line()
    total = _from_decimal(cpu.a) + _from_decimal(value) + cpu.carry
    cpu.carry = total > 99
    _decimal_result(cpu, _to_decimal(total & 0xFF), value)


@portable
def _subtract_decimal(cpu: Record, value: int) -> None:
    out_of_line()
    borrow = 1 - cpu.carry
    difference = _from_decimal(cpu.a) - _from_decimal(value) - borrow
    cpu.carry = cpu.a >= value + borrow
    difference += 100 if difference < 0 else 0
    # It is still negative only if the operand had a digit above 9. This is what ALE gives then.
    _decimal_result(
        cpu, _to_decimal(difference) if difference >= 0 else _from_decimal(difference & 0xFF), value
    )


@inlined
def _compare(cpu: Record, register: int, value: int) -> None:
    cpu.carry = register >= value
    _result(cpu, register - value)


# Memory


@inlined
def _word(console: Record, game: Record, address: int) -> int:
    return bus.peek(console, game, address) | bus.peek(console, game, address + 1) << 8


@inlined
def _push(cpu: Record, count: int) -> tuple[int, int]:
    """Make room for `count` bytes on the stack. Returns the address of the first, and the count."""
    address = _STACK_PAGE | cpu.sp
    cpu.sp = (cpu.sp - count) & 0xFF
    return address, count


@inlined
def _high_byte_first(word: int) -> int:
    return word >> 8 & 0xFF | (word & 0xFF) << 8


@inlined
def _pull(cpu: Record) -> int:
    """The address of the byte on top of the stack, which it takes off."""
    cpu.sp = (cpu.sp + 1) & 0xFF
    return _STACK_PAGE | cpu.sp


@inlined
def _pull_word(console: Record, game: Record) -> int:
    low = bus.peek(console, game, _pull(console.cpu))
    return low | bus.peek(console, game, _pull(console.cpu)) << 8


@inlined
def _modified(cpu: Record, mode: int, value: int) -> tuple[int, int]:
    """The result of a shift or an increment, and how many bytes go back to memory."""
    value = _result(cpu, value)
    if mode == op.ACCUMULATOR:
        cpu.a = value
        return value, 0
    return value, 1


@portable
def _fetch_from_ram(console: Record, game: Record, pc: int) -> int:
    out_of_line()
    return op.decode(bus.peek(console, game, pc), _word(console, game, pc + 1), 0)


@inlined
def _fetch(console: Record, game: Record, pc: int) -> int:
    if pc & bus.CARTRIDGE_LINE:
        return signed(game.cartridge.instructions[signed(console.bank_start) + (pc & (BANK_BYTES - 1))])
    return _fetch_from_ram(console, game, pc)


@inlined
def _crosses_page(first: int, second: int) -> bool:
    return (first ^ second) & 0xFF00 != 0


@inlined
def _branch(is_taken: bool, pc: int, offset: int, cycle: int) -> tuple[int, int]:
    if not is_taken:
        return pc, cycle
    target = pc + signed(np.int8(offset))
    return target, cycle + 1 + _crosses_page(pc, target)


@inlined
def _address(console: Record, game: Record, mode: int, operand: int) -> tuple[int, int]:
    """The address before the index is added, and after."""
    cpu = console.cpu
    if mode == op.RAM:  # the compiler can then tell which chip it is
        return operand, operand | 0x80
    if mode == op.WAIT_FOR_LINE:
        return operand, WSYNC
    if mode == op.INDIRECT_Y:
        base = _word(console, game, operand)
        return base, base + cpu.y
    if mode == op.ABSOLUTE_Y:
        return operand, operand + cpu.y
    if mode == op.ABSOLUTE_X:
        return operand, operand + cpu.x
    if mode == op.ZERO_PAGE_X:
        return operand, (operand + cpu.x) & 0xFF
    if mode == op.ZERO_PAGE_Y:
        return operand, (operand + cpu.y) & 0xFF
    if mode == op.STACK:
        address = _pull(cpu)
        return address, address
    if mode == op.INDIRECT_X:
        address = _word(console, game, (operand + cpu.x) & 0xFF)
        return address, address
    if mode == op.INDIRECT:  # the pointer's high byte is always in the same page as its low byte
        low = bus.peek(console, game, operand)
        high = bus.peek(console, game, operand & 0xFF00 | (operand + 1) & 0xFF)
        return operand, low | high << 8
    return operand, operand


@inlined
def _last_byte(console: Record, mode: int, length: int, base: int) -> int:
    """What the data bus held before an operand is read. That is usually the last byte of its address."""
    if mode == op.STACK:  # a pull first reads the free byte below the stack
        below = (base - 1) & 0xFF
        return signed(console.riot.ram[below & 0x7F]) if op.is_ram(below) else _PULL_OPCODE
    return base >> 8 if length == 3 or mode >= op.INDIRECT else base


@inlined
def _idle_turns(console: Record, pc: int, cycle: int) -> tuple[int, int]:
    """For a loop that only waits for the timer: the turns that are sure to repeat, and the cycles of one."""
    turn_cycles = 7 + _crosses_page(pc + 2, pc - 3)
    if riot.timer(console.riot, cycle) >= 0x80:  # BPL would not branch
        return 0, turn_cycles
    return max(riot.cycles_above_zero(console.riot, cycle), 0) // turn_cycles, turn_cycles


@inlined
def _execute(
    form: int, console: Record, game: Record, word: int, pc: int, cycle: int, instructions_left: int
) -> tuple[int, int, int]:
    """One instruction, whose opcode is followed by `word`. Returns the last three arguments, updated."""
    cpu = console.cpu
    length, cycles, mode, operation = op.fields(form)
    operand = word if length == 3 else word & 0xFF
    pc += length
    cycle += cycles

    # Find the address, and read the value there.
    base, address = _address(console, game, mode, operand)
    if mode == op.WAIT_FOR_TIMER:
        turns, turn_cycles = _idle_turns(console, pc, cycle)
        turns = min(turns, instructions_left // 2)
        instructions_left -= 2 * turns
        cycle += turns * turn_cycles
    if mode == op.IMMEDIATE or operation >= op.STA:
        value = operand
    elif mode == op.ACCUMULATOR:
        value = cpu.a
    else:
        if operation < op.ASL:  # an operation that also writes always takes the extra cycle
            cycle += _crosses_page(base, address)
        value = bus.read(console, game, address, cycle, _last_byte(console, mode, length, base))

    # Execute. An operation that writes leaves its bytes in `value`, the first lowest.
    writes = 0

    # Loads and stores.
    if operation == op.LDA:
        cpu.a = _result(cpu, value)
    elif operation == op.LDX:
        cpu.x = _result(cpu, value)
    elif operation == op.LDY:
        cpu.y = _result(cpu, value)
    elif operation == op.STA:
        value, writes = cpu.a, 1
    elif operation == op.STX:
        value, writes = cpu.x, 1
    elif operation == op.STY:
        value, writes = cpu.y, 1

    # Arithmetic and logic.
    elif operation == op.ADC:
        if cpu.decimal:
            _add_decimal(cpu, value)
        else:
            _add(cpu, value)
    elif operation == op.SBC:
        if cpu.decimal:
            _subtract_decimal(cpu, value)
        else:
            _add(cpu, value ^ 0xFF)
    elif operation == op.AND:
        cpu.a = _result(cpu, cpu.a & value)
    elif operation == op.ORA:
        cpu.a = _result(cpu, cpu.a | value)
    elif operation == op.EOR:
        cpu.a = _result(cpu, cpu.a ^ value)
    elif operation == op.CMP:
        _compare(cpu, cpu.a, value)
    elif operation == op.CPX:
        _compare(cpu, cpu.x, value)
    elif operation == op.CPY:
        _compare(cpu, cpu.y, value)
    elif operation == op.BIT:
        cpu.negative = value
        cpu.overflow = value >> 6 & 1
        cpu.nonzero = cpu.a & value

    # Shifts and increments.
    elif operation == op.ASL:
        cpu.carry = value >> 7
        value, writes = _modified(cpu, mode, value << 1)
    elif operation == op.LSR:
        cpu.carry = value & 1
        value, writes = _modified(cpu, mode, value >> 1)
    elif operation == op.ROL:
        value = value << 1 | cpu.carry
        cpu.carry = value >> 8
        value, writes = _modified(cpu, mode, value)
    elif operation == op.ROR:
        value |= cpu.carry << 8
        cpu.carry = value & 1
        value, writes = _modified(cpu, mode, value >> 1)
    elif operation == op.INC:
        value, writes = _modified(cpu, mode, value + 1)
    elif operation == op.DEC:
        value, writes = _modified(cpu, mode, value - 1)
    elif operation == op.INX:
        cpu.x = _result(cpu, cpu.x + 1)
    elif operation == op.INY:
        cpu.y = _result(cpu, cpu.y + 1)
    elif operation == op.DEX:
        cpu.x = _result(cpu, cpu.x - 1)
    elif operation == op.DEY:
        cpu.y = _result(cpu, cpu.y - 1)

    # Transfers.
    elif operation == op.TAX:
        cpu.x = _result(cpu, cpu.a)
    elif operation == op.TAY:
        cpu.y = _result(cpu, cpu.a)
    elif operation == op.TXA:
        cpu.a = _result(cpu, cpu.x)
    elif operation == op.TYA:
        cpu.a = _result(cpu, cpu.y)
    elif operation == op.TSX:
        cpu.x = _result(cpu, cpu.sp)
    elif operation == op.TXS:
        cpu.sp = cpu.x

    # Flags.
    elif operation == op.CLC:
        cpu.carry = 0
    elif operation == op.SEC:
        cpu.carry = 1
    elif operation == op.CLI:
        cpu.interrupt = 0
    elif operation == op.SEI:
        cpu.interrupt = 1
    elif operation == op.CLV:
        cpu.overflow = 0
    elif operation == op.CLD:
        cpu.decimal = 0
    elif operation == op.SED:
        cpu.decimal = 1

    # Branches and jumps.
    elif operation == op.BPL:
        pc, cycle = _branch(not cpu.negative & 0x80, pc, operand, cycle)
    elif operation == op.BMI:
        pc, cycle = _branch(cpu.negative & 0x80 != 0, pc, operand, cycle)
    elif operation == op.BVC:
        pc, cycle = _branch(cpu.overflow == 0, pc, operand, cycle)
    elif operation == op.BVS:
        pc, cycle = _branch(cpu.overflow != 0, pc, operand, cycle)
    elif operation == op.BCC:
        pc, cycle = _branch(cpu.carry == 0, pc, operand, cycle)
    elif operation == op.BCS:
        pc, cycle = _branch(cpu.carry != 0, pc, operand, cycle)
    elif operation == op.BNE:
        pc, cycle = _branch(cpu.nonzero != 0, pc, operand, cycle)
    elif operation == op.BEQ:
        pc, cycle = _branch(cpu.nonzero == 0, pc, operand, cycle)
    elif operation == op.JMP:
        pc = address
    elif operation == op.JSR:
        value = _high_byte_first(pc - 1)
        pc = address
        address, writes = _push(cpu, 2)
    elif operation == op.RTS:
        pc = _pull_word(console, game) + 1
    elif operation == op.BRK:
        value = _high_byte_first(pc) | _status(cpu) << 16
        address, writes = _push(cpu, 3)
        cpu.interrupt = 1
        pc = _word(console, game, _BREAK_VECTOR)
    elif operation == op.RTI:
        _set_status(cpu, value)
        pc = _pull_word(console, game)

    # The stack. PLA is decoded as an LDA from it. NOP does nothing, and nor does JAM, whose length is 0.
    elif operation == op.PHA:
        value = cpu.a
        address, writes = _push(cpu, 1)
    elif operation == op.PHP:
        value = _status(cpu)
        address, writes = _push(cpu, 1)
    elif operation == op.PLP:
        _set_status(cpu, value)

    # Write. Only the stack takes several bytes, and it grows downwards.
    for _ in range(writes):
        cycle = bus.write(console, game, address, value & 0xFF, cycle)
        if mode != op.RAM and not console.tia.is_in_frame:
            instructions_left = 0
        address = _STACK_PAGE | (address - 1) & 0xFF
        value >>= 8
    return pc, cycle, instructions_left


_execute_form = specialised(_execute, op.FORMS)


@portable
def run(console: Record, game: Record) -> None:
    """Run instructions until the frame ends."""
    out_of_line()
    pc = console.cpu.pc
    cycle = console.cpu.cycle
    left = _MOST_INSTRUCTIONS
    while left > 0:
        instruction = _fetch(console, game, pc)
        arguments = console, game, instruction >> 8, pc, cycle, left - 1
        pc, cycle, left = _execute_form(instruction & 0xFF, arguments)
    console.cpu.pc = pc
    console.cpu.cycle = cycle


def reset(cpu: Record, pc: int) -> None:
    """On the host."""
    cpu.cycle = 0
    cpu.pc = pc
    cpu.a = 0
    cpu.x = 0
    cpu.y = 0
    cpu.sp = 0xFF
    _set_status(cpu, 0)
