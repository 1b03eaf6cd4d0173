"""Ops as instructions for the kernels, in which a buffer can be given another address."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from minitensor.backends.cpu import kernels
from minitensor.backends.dtypes import Array
from minitensor.backends.encoding import INSTRUCTION, OPERAND
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op

Shifts = Mapping[Buffer, int]  # bytes from a buffer's own memory to the memory that stands in for it

_WORD_BYTES = 8


def _address_word(op: Op, position: int) -> int:
    """Which word of the op's instruction holds that operand's address."""
    if op.kind == "fused":
        return 1 + position
    first_operand = INSTRUCTION.itemsize - INSTRUCTION["operands"].itemsize
    return (first_operand + position * OPERAND.itemsize) // _WORD_BYTES


class InstructionTable:
    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops
        self._words = kernels.instructions(ops).view(np.int64)
        self.address: int = self._words.ctypes.data
        self.count = len(ops)
        self._uses: dict[Buffer, tuple[Array, Array]] = {}  # the words that point into it, and their values

    def shift(self, shifts: Shifts) -> None:
        for buffer, shift in shifts.items():
            if buffer not in self._uses:
                words = self._words_pointing_into(buffer)
                self._uses[buffer] = words, self._words[words]
            words, own_addresses = self._uses[buffer]
            self._words[words] = own_addresses + shift

    def _words_pointing_into(self, buffer: Buffer) -> Array:
        words = []
        for at, op in enumerate(self._ops):
            for position, operand in enumerate(op.outputs + op.inputs):
                if isinstance(operand, View) and operand.buffer is buffer:
                    words.append(at * INSTRUCTION.itemsize // _WORD_BYTES + _address_word(op, position))
        return np.array(words, np.int64)
