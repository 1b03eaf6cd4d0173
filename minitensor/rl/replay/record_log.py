"""RecordLog: strings of bytes, appended at one end and dropped at the other."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.runs import segments

SEGMENT_BYTES = 2**20
_OFFSET = np.dtype("<u4")


class _Segment:
    """n records in one read-only array: n + 1 offsets into that array, and then the records themselves."""

    def __init__(self, array: Array) -> None:
        if array.dtype != np.uint8 or array.ndim != 1 or array.size < _OFFSET.itemsize:
            raise ValueError(f"a segment is an array of bytes, got {array.dtype} of shape {array.shape}")
        self.array = array.copy() if array.flags.writeable or not array.flags.contiguous else array
        self.array.flags.writeable = False
        first_record = self.array[: _OFFSET.itemsize].view(_OFFSET).item()
        offsets = self.array[:first_record].view(_OFFSET)
        if not len(offsets) or offsets[-1] != array.size or (offsets[1:] < offsets[:-1]).any():
            raise ValueError("a segment's offsets do not match its records")
        self._offsets = offsets
        self.digest = segments.digest_of(self.array)

    @classmethod
    def of(cls, records: Sequence[bytes]) -> _Segment:
        offsets = np.cumsum([(len(records) + 1) * _OFFSET.itemsize, *map(len, records)]).astype(_OFFSET)
        return cls(np.frombuffer(b"".join([offsets.tobytes(), *records]), np.uint8))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, at: int) -> bytes:
        return self.array[self._offsets.item(at) : self._offsets.item(at + 1)].tobytes()


class RecordLog:
    """Records are numbered from 0, in the order they came. It holds those from `start` up to `stop`.

    The latest ones wait in a list until they fill a segment. A segment never changes, so a checkpoint
    writes it only once, and it is dropped as a whole.
    """

    BYTES = _OFFSET.itemsize  # for each record, beside its own

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._starts = [0]  # the first number in each segment, and then in the tail
        self._tail: list[bytes] = []
        self._tail_bytes = 0
        self.nbytes = 0

    @property
    def start(self) -> int:
        return self._starts[0]

    @property
    def stop(self) -> int:
        return self._starts[-1] + len(self._tail)

    def __getitem__(self, number: int) -> bytes:
        at = bisect_right(self._starts, number) - 1
        if at < 0:
            raise IndexError(f"record {number} has been dropped")
        holder = self._segments[at] if at < len(self._segments) else self._tail
        return holder[number - self._starts[at]]

    def append(self, record: bytes) -> int:
        """Returns its number."""
        number = self.stop
        self._tail.append(record)
        self._tail_bytes += len(record) + self.BYTES
        self.nbytes += len(record) + self.BYTES
        if self._tail_bytes >= SEGMENT_BYTES:
            self._segments.append(_Segment.of(self._tail))
            self._starts.append(number + 1)
            self._tail = []
            self._tail_bytes = 0
        return number

    def drop_before(self, number: int) -> None:
        """Free the segments that hold nothing but earlier records."""
        while self._segments and self._starts[1] <= number:
            self.nbytes -= self._segments[0].array.size - self.BYTES
            del self._segments[0]
            del self._starts[0]

    def checkpoint(self) -> state.StateDict:
        arrays = {"start": np.array(self.start), "tail": _Segment.of(self._tail).array}
        for start, segment in zip(self._starts, self._segments, strict=False):
            arrays |= segments.entry(start, segment.digest, segment.array)
        return arrays

    @classmethod
    def from_checkpoint(cls, arrays: state.StateDict) -> RecordLog:
        log = cls()
        log._starts = [int(arrays["start"])]
        for start, digest, array in segments.entries_in(arrays):
            segment = _Segment(array)
            if segment.digest != digest:
                raise ValueError(f"the segment {digest} does not match its checksum")
            if start != log.stop:
                raise ValueError(f"the segment {digest} does not follow the one before it")
            log._segments.append(segment)
            log._starts.append(start + len(segment))
            log.nbytes += array.size - cls.BYTES
        tail = _Segment(arrays["tail"])
        for at in range(len(tail)):
            log.append(tail[at])
        return log
