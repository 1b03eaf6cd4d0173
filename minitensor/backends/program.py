"""A finished recording: optimised ops and their memory, ready to run."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby

from minitensor.backends import passes
from minitensor.backends.descent import fuse_sgd_step
from minitensor.backends.intermediates import assign_memory
from minitensor.backends.memory import Buffer, View
from minitensor.backends.recording import HOST, Recording, call_with_array


class Program:
    """`run(repeats)` runs the ops. `touched` and `written` are the buffers that they use and change.

    Some executables can `relocate` a buffer of the boundary to other memory, which saves a copy.
    """

    relocate: Callable[[Buffer, View], None] | None = None

    def __init__(self, recording: Recording, boundary: Iterable[View]) -> None:
        """`boundary` holds the intermediates that the host fills before a run or reads after it."""
        kept = {view.buffer for view in boundary}
        self.backend = recording.backend
        fused = passes.fuse(passes.drop_unused(recording.ops, kept), kept)
        self.ops = fuse_sgd_step(fused, recording.identity)

        # Each host op is a stage of its own, and so is each run of backend ops between them.
        stages = [list(ops) for _, ops in groupby(self.ops, lambda op: op if op.kind == HOST else None)]
        stages_using: Counter[Buffer] = Counter()
        for ops in stages:
            stages_using.update({view.buffer for op in ops for view in op.views()})
        # A backend builds each stage alone, so a buffer that passes between stages must be kept too.
        between_stages = {buffer for buffer, count in stages_using.items() if count > 1}
        kept |= between_stages
        assign_memory(self.ops, kept)

        self.touched = {view.buffer for op in self.ops for view in op.views()}
        self.written = {view.buffer for op in self.ops for view in op.outputs}
        if not any(op.kind == HOST for op in self.ops):
            self.run = self.backend.build(self.ops, kept)
            self.relocate = getattr(self.run, "relocate", None)
            return
        self._stages: list[Callable[[], None]] = []
        for ops in stages:
            if ops[0].kind == HOST:
                view = ops[0].outputs[0]
                self._stages.append(functools.partial(call_with_array, recording.host_calls[view], view))
            else:
                self._stages.append(functools.partial(self.backend.build(ops, kept), 1))
        self.run = self._run_in_stages

    def _run_in_stages(self, repeats: int) -> None:
        for _ in range(repeats):
            for stage in self._stages:
                stage()
