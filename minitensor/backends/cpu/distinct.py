"""The `distinct` kernel: a hash table finds which of an image's windows are equal, byte for byte."""

from __future__ import annotations

import numpy as np

from minitensor.backends import ops
from minitensor.backends.cpu.jit import inlined
from minitensor.backends.cpu.staging import ITEM_BYTES, write_offsets
from minitensor.backends.cpu.vector import Pointer, Record, Scalar, advance, pointer

_EMPTY = -1
_BLOCK = 256  # windows whose offsets are worked out together
_TABLE_BYTES = 8 * ops.MOST_DISTINCT_TERMS
SCRATCH_BYTES = 2 * _TABLE_BYTES + 8 * _BLOCK
_STEP = np.uint64(ops.RANDOM_STEP)
_MULTIPLIER = np.uint64(ops.RANDOM_MULTIPLIERS[0])


@inlined
def _mixed(bits: Scalar) -> Scalar:
    bits = (bits ^ (bits >> np.uint64(31))) * _MULTIPLIER
    return bits ^ (bits >> np.uint64(29))


@inlined
def _piece_bytes(offsets: Pointer, terms: int, item_bytes: int) -> int:
    """A window is copied in pieces of 8, 4 or 1 bytes: the widest whose elements always lie side by side."""
    for piece_bytes in (8, 4):
        length = piece_bytes // item_bytes
        fits = terms % length == 0
        for term in range(terms):
            fits &= offsets[term] == offsets[term - term % length] + term % length
        if fits:
            return piece_bytes
    return 1


@inlined
def _copy_pieces(key: Pointer, window: int, offsets: Pointer, pieces: int, like: Scalar) -> None:
    target = pointer(key, like)
    for piece in range(pieces):
        target[piece] = pointer(window + offsets[piece], like)[0]


@inlined
def _hash(key: Pointer, multipliers: Pointer, words: int) -> Scalar:
    """A sum and not a chain, so that the words do not wait for each other."""
    total = np.uint64(0)
    for at in range(words):
        total += (key[at] ^ (key[at] >> np.uint64(32))) * multipliers[at]
    return _mixed(total)


@inlined
def _are_equal(key: Pointer, other: Pointer, words: int) -> bool:
    difference = np.uint64(0)
    for at in range(words):
        difference |= key[at] ^ other[at]
    return bool(difference == 0)


def distinct(op: Record, scratch: int) -> int:
    windows = op.operands[4]
    item_bytes = ITEM_BYTES[windows.dtype]
    total = windows.shape[1] * windows.shape[2] * windows.shape[3]
    terms = windows.shape[4] * windows.shape[5] * windows.shape[6]
    words = op.operands[1].shape[2] * item_bytes // 8  # in a key
    slot_count = op.operands[3].shape[1]  # a power of two

    offsets = pointer(scratch, np.int64(0))
    multipliers = pointer(scratch + _TABLE_BYTES, np.uint64(0))
    window_offsets = pointer(scratch + 2 * _TABLE_BYTES, np.int64(0))
    write_offsets(windows, 4, 0, terms, offsets)
    piece_bytes = _piece_bytes(offsets, terms, item_bytes)
    pieces = terms * item_bytes // piece_bytes
    for piece in range(pieces):  # from each term's offset in elements to each piece's in bytes
        offsets[piece] = offsets[piece * piece_bytes // item_bytes] * item_bytes
    for at in range(words):
        multipliers[at] = _mixed(np.uint64(at + 1) * _STEP) | np.uint64(1)

    for group in range(windows.shape[0]):
        index = advance(pointer(op.operands[0].address, np.int32(0)), group * total)
        keys = advance(pointer(op.operands[1].address, np.uint64(0)), group * total * words)
        slots = advance(pointer(op.operands[3].address, np.int32(0)), group * slot_count)
        for slot in range(slot_count):
            slots[slot] = _EMPTY
        count = 0
        for at in range(total):
            if at % _BLOCK == 0:
                write_offsets(windows, 1, at, min(_BLOCK, total - at), window_offsets)
            window = windows.address + (group * windows.strides[0] + window_offsets[at % _BLOCK]) * item_bytes
            # The window is written as the next key, and stays only if it is new.
            key = advance(keys, count * words)
            key[words - 1] = 0
            if piece_bytes == 8:
                _copy_pieces(key, window, offsets, pieces, np.uint64(0))
            elif piece_bytes == 4:
                _copy_pieces(key, window, offsets, pieces, np.uint32(0))
            else:
                _copy_pieces(key, window, offsets, pieces, np.uint8(0))
            slot = np.int64(_hash(key, multipliers, words)) & (slot_count - 1)
            while slots[slot] != _EMPTY and not _are_equal(key, advance(keys, slots[slot] * words), words):
                slot = (slot + 1) & (slot_count - 1)
            if slots[slot] == _EMPTY:
                slots[slot] = count
                count += 1
            index[at] = slots[slot]
        pointer(op.operands[2].address, np.int64(0))[group] = count
    return 0
