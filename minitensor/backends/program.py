"""A finished recording: optimised ops over memory that never moves, ready to run."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby

from minitensor.backends import passes
from minitensor.backends.descent import descend_directly
from minitensor.backends.memory import View
from minitensor.backends.recording import HOST, Recording, call_with_array


class Program:
    def __init__(self, recording: Recording, boundary: Iterable[View]) -> None:
        """`boundary` holds the intermediates that the host fills before a run or reads after it."""
        kept = {view.buffer for view in boundary}
        self.backend = recording.backend
        fused = passes.fuse(passes.drop_unused(recording.ops, kept), kept)
        self.ops = descend_directly(fused, recording.identity)
        stages = [list(ops) for _, ops in groupby(self.ops, lambda op: op.kind == HOST and op)]
        spans = Counter(b for ops in stages for b in {view.buffer for op in ops for view in op.views()})
        # To a backend each stage is a whole, so what passes between stages is on its boundary too.
        passes.assign_memory(self.ops, kept | {buffer for buffer, count in spans.items() if count > 1})
        self.touched = {view.buffer for op in self.ops for view in op.views()}
        self.written = {view.buffer for op in self.ops for view in op.outputs}
        if not any(op.kind == HOST for op in self.ops):
            self.run = self.backend.build(self.ops)
            return
        self._stages: list[Callable[[], None]] = [
            functools.partial(call_with_array, recording.host_calls[view], view)
            if ops[0].kind == HOST and (view := ops[0].outputs[0])
            else functools.partial(self.backend.build(ops), 1)
            for ops in stages
        ]
        self.run = self._run_in_stages

    def _run_in_stages(self, repeats: int) -> None:
        for _ in range(repeats):
            for stage in self._stages:
                stage()
