"""The 6532 RIOT: 128 bytes of RAM, two input ports, and a timer that counts down."""

from __future__ import annotations

import numpy as np

from minitensor.backends.portable import Record, inlined, out_of_line, portable

RAM_BYTES = 128
_INTERVAL_SHIFTS = np.array([0, 3, 6, 10])  # the timer ticks every 1, 8, 64 or 1,024 cycles
_NOT_YET = -1

RIOT = np.dtype(
    [
        ("ram", np.uint8, RAM_BYTES),
        ("ports", np.int64, 2),  # SWCHA has the joysticks, and SWCHB the console's switches. 0 is pressed
        ("directions", np.int64, 2),  # of each port's pins
        # The timer is worked out when it is read, from how it was set.
        ("ticks", np.int64),
        ("shift", np.int64),
        ("set_at", np.int64),  # a cycle
        ("read_late_by", np.int64),  # the cycles from its expiry to the first read after that
    ],
    align=True,
)


@inlined
def set_timer(riot: Record, ticks: int, shift: int, cycle: int) -> None:
    riot.ticks = ticks
    riot.shift = shift
    riot.set_at = cycle
    riot.read_late_by = _NOT_YET


@inlined
def _expiry(riot: Record) -> int:
    """The last cycle at which a read gives 0."""
    return riot.set_at + (riot.ticks << riot.shift)


@inlined
def cycles_above_zero(riot: Record, cycle: int) -> int:
    """For how many cycles after this one the timer still reads above 0."""
    return _expiry(riot) - (1 << riot.shift) - cycle


@inlined
def timer(riot: Record, cycle: int) -> int:
    """Its count, which is negative once it has expired."""
    return riot.ticks - 1 - ((cycle - 1 - riot.set_at) >> riot.shift)


@inlined
def _read_timer(riot: Record, cycle: int) -> int:
    """An expired timer ticks at every cycle. A read brings the interval back."""
    count = timer(riot, cycle)
    if count >= 0:
        return count
    late_by = cycle - _expiry(riot)
    if riot.read_late_by == _NOT_YET:
        if late_by == 1:
            return 0xFF
        riot.read_late_by = late_by
    return (count + 1 - riot.read_late_by) & 0xFF


@portable
def read(riot: Record, address: int, cycle: int) -> int:
    out_of_line()
    if not address & 4:
        port = address >> 1 & 1
        return riot.directions[port] if address & 1 else riot.ports[port]
    if address & 1:  # the interrupt flag
        return 0x80 if timer(riot, cycle) < 0 and riot.read_late_by == _NOT_YET else 0
    return _read_timer(riot, cycle)


@portable
def write(riot: Record, address: int, value: int, cycle: int) -> None:
    """No controller here listens to the ports, so their outputs are dropped."""
    out_of_line()
    if address & 0x14 == 0x14:
        set_timer(riot, value, _INTERVAL_SHIFTS[address & 3], cycle)
    elif address & 7 == 1:
        riot.directions[0] = value
