"""A pool of GPU-visible memory, so that a new tensor rarely costs a call to the driver.

It is ours, and not CuPy's, because the driver must not be called while the persistent kernel runs (it
may wait for that kernel to end), and because CuPy's global allocator is the user's to set.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from minitensor.backends.cuda.device import Device

# "staging" is pinned memory that the host fills without waiting, so it never mixes with tensors' memory.
_DEVICE_KINDS = {"device": "device", "managed": "managed", "pinned": "pinned", "staging": "pinned"}

_MEBIBYTE = 2**20
_SMALLEST_BLOCK = 256
_SLAB = 2**18  # smaller blocks are cut from an allocation of this size, which is never given back
_MAX_CACHED = 256 * _MEBIBYTE


def divide_up(amount: int, divisor: int) -> int:
    return (amount + divisor - 1) // divisor


def _size_class(nbytes: int) -> int:
    """The next power of two, or for a large block the next whole mebibyte."""
    if nbytes > _MEBIBYTE:
        return divide_up(nbytes, _MEBIBYTE) * _MEBIBYTE
    return max(1 << (nbytes - 1).bit_length(), _SMALLEST_BLOCK)


class Block:
    """Bytes at `address`. Dropping it frees them for later ops, which run after all that used them."""

    def __init__(self, kind: str, nbytes: int, address: int, free_list: list[int]) -> None:
        self.kind = kind
        self.nbytes = nbytes
        self.address = address
        self._free_list = free_list

    def __del__(self) -> None:
        self._free_list.append(self.address)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Shared memory has one address on both sides. The caller must have synchronised."""
        assert self.kind != "device", "the host cannot reach device memory"
        return {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}


class Pool:
    def __init__(self, device: Device, make_idle: Callable[[], None]) -> None:
        """`make_idle` returns when no kernel is on the GPU."""
        self._device = device
        self._make_idle = make_idle
        self._free_lists: defaultdict[tuple[str, int], list[int]] = defaultdict(list)  # by kind and size
        # Held here and not by the blocks: the garbage collector would free an array along with a block
        # in a cycle, though the block had just handed it back.
        self._allocations: dict[int, tuple[int, Any]] = {}  # address: (bytes, the CuPy array)

    @property
    def used_bytes(self) -> int:
        allocated = sum(nbytes for nbytes, _ in self._allocations.values())
        cached = sum(size * len(free_list) for (_, size), free_list in self._free_lists.items())
        return allocated - cached

    def allocate(self, kind: str, nbytes: int) -> Block:
        size = _size_class(nbytes)
        free_list = self._free_lists[kind, size]
        if not free_list:
            total = max(size, _SLAB)
            start = self._from_driver(_DEVICE_KINDS[kind], total)
            free_list.extend(reversed(range(start, start + total, size)))
        return Block(kind, nbytes, free_list.pop(), free_list)

    def _from_driver(self, kind: str, nbytes: int) -> int:
        self._make_idle()
        self._release_cached(if_above=_MAX_CACHED)
        address = self._try_driver(kind, nbytes)
        if address is None:
            gc.collect()  # a dropped agent is a cycle, and holds its replay buffer until then
            self._release_cached(if_above=0)
            address = self._try_driver(kind, nbytes)
        if address is None:
            message = f"out of {kind} memory: {nbytes / _MEBIBYTE:,.0f} MiB more is needed"
            if kind != "pinned":
                message += f", and the GPU has {self._device.free_bytes() / _MEBIBYTE:,.0f} MiB free"
            raise MemoryError(f"{message}. Use a smaller replay buffer, batch or network")
        return address

    def _try_driver(self, kind: str, nbytes: int) -> int | None:
        # The driver would grant too much managed memory, and the machine would swap or freeze later.
        if kind == "managed" and nbytes > self._device.free_bytes():
            return None
        try:
            address, array = self._device.allocate(kind, nbytes)
        except MemoryError:
            return None
        self._allocations[address] = nbytes, array
        return address

    def _release_cached(self, if_above: int) -> None:
        """Give the driver back the free blocks that are whole allocations, if they exceed that many bytes."""
        whole = [(size, free_list) for (_, size), free_list in self._free_lists.items() if size >= _SLAB]
        if sum(size * len(free_list) for size, free_list in whole) > if_above:
            for _, free_list in whole:
                while free_list:
                    del self._allocations[free_list.pop()]
