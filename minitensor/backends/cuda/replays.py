"""Replays of recorded steps, with the copies to and from the host inside the same launch.

Choosing one action is four jobs: copy the observation in, run the step, clone the result, and copy it out.
A launch costs more than any of them. So a small argument from the host waits in pinned memory, and the step
that reads it runs with both copies as its first and last ops. The clone is put off until other work needs
the GPU, and by then the result has usually been read and dropped.

Whatever else uses the GPU calls `flush` first, so the order of all the work is kept.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minitensor.backends.cuda.memory import Block
from minitensor.backends.cuda.plan import Plan
from minitensor.backends.cuda.runtime import Runtime, copy_op, shared_runtime, view_of
from minitensor.backends.dtypes import Array
from minitensor.backends.memory import View
from minitensor.backends.ops import Op

MAX_MIRRORED_BYTES = 2**16  # beside a larger copy, a launch costs little


def can_mirror(view: View) -> bool:
    """Whether a view is small, and belongs to one recording."""
    nbytes = view.size * view.dtype.itemsize
    return 0 < nbytes <= MAX_MIRRORED_BYTES and view.buffer.owner is not None


class Mirror:
    """Pinned memory at a fixed address, for the values of one of a recording's arguments or results."""

    def __init__(self, runtime: Runtime, view: View) -> None:
        self.view = view
        self.staging = runtime.staging_for(view)
        self.bytes = np.asarray(self.staging.block)
        self.free_after_waits = 0  # the host may fill it once the runtime has waited this many times


class JoinedPlan(NamedTuple):
    """A step's plan, with the copies from its arguments' mirrors and to its results' mirrors."""

    plan: Plan
    results: tuple[Mirror, ...]
    blocks: tuple[Block, ...]  # of all those mirrors


class Step:
    """A Program's ops, ready to run."""

    def __init__(self, runtime: Runtime, ops: Sequence[Op]) -> None:
        self.ops = tuple(ops)
        self.plan = runtime.prepare(ops)
        self.touched = {view.buffer for op in ops for view in op.views()}
        self.joined_plans: dict[tuple[Mirror, ...], JoinedPlan] = {}  # by the arguments that were waiting


class Replays:
    """The caller holds the runtime's lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._result_mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()  # of every live recording
        self._waiting_arguments: list[Mirror] = []
        # These two describe the latest step, and hold only until the next flush.
        self._mirrored_results: tuple[Mirror, ...] = ()
        self._waiting_clones: list[tuple[weakref.ref[Block], Mirror]] = []

    def argument_mirror(self, view: View) -> Mirror:
        return Mirror(self._runtime, view)

    def result_mirror(self, view: View) -> Mirror:
        mirror = Mirror(self._runtime, view)
        self._result_mirrors.add(mirror)
        return mirror

    def write_argument(self, mirror: Mirror, values: Array | float) -> bool:
        """Leave values for the next step to copy in. False if the GPU may still be reading the last ones."""
        if self._runtime.waits < mirror.free_after_waits:
            return False
        self._flush_clones()
        mirror.staging.array[...] = values
        if mirror not in self._waiting_arguments:
            self._waiting_arguments.append(mirror)
        return True

    def run(self, step: Step, repeats: int) -> None:
        arguments = tuple(mirror for mirror in self._waiting_arguments if mirror.view.buffer in step.touched)
        if repeats != 1 or not arguments:
            self.flush()
            self._runtime.run(step.plan, repeats)
            return

        for mirror in self._waiting_arguments:
            if mirror not in arguments:
                self._copy_in(mirror)
        joined = step.joined_plans.get(arguments)
        if joined is None:
            joined = self._join(step, arguments)
            step.joined_plans[arguments] = joined
        for mirror in arguments:
            mirror.free_after_waits = self._runtime.waits + 1
        self._waiting_arguments.clear()
        self._runtime.run(joined.plan, 1, joined.blocks)
        self._mirrored_results = joined.results

    def _join(self, step: Step, arguments: tuple[Mirror, ...]) -> JoinedPlan:
        written = {view.buffer for op in step.ops for view in op.outputs}
        results = tuple(mirror for mirror in self._result_mirrors if mirror.view.buffer in written)
        copies_in = [copy_op(mirror.view, mirror.staging.view) for mirror in arguments]
        copies_out = [copy_op(mirror.staging.view, mirror.view) for mirror in results]
        plan = self._runtime.prepare([*copies_in, *step.ops, *copies_out])
        return JoinedPlan(plan, results, tuple(mirror.staging.block for mirror in arguments + results))

    def clone_later(self, mirror: Mirror, target: Block) -> bool:
        """Have the next flush fill `target` with a result. False unless the latest step filled its mirror."""
        if mirror not in self._mirrored_results:
            return False
        self._waiting_clones.append((weakref.ref(target), mirror))
        return True

    def read_clone(self, view: View) -> Array | None:
        """The values of a clone that is still waiting, from its mirror. None for any other view."""
        for target, mirror in self._waiting_clones:
            if target() is view.buffer.memory:
                self._runtime.synchronize()
                return view.over(mirror.bytes).copy()
        return None

    def flush(self) -> None:
        """Submit the copies that are waiting."""
        self._flush_clones()
        for mirror in self._waiting_arguments:
            self._copy_in(mirror)
        self._waiting_arguments.clear()

    def _flush_clones(self) -> None:
        self._mirrored_results = ()
        for target, mirror in self._waiting_clones:
            block = target()
            if block is not None:
                clone = view_of(block, mirror.view.shape, mirror.view.dtype)
                self._runtime.execute(copy_op(clone, mirror.view))
        self._waiting_clones.clear()

    def _copy_in(self, mirror: Mirror) -> None:
        self._runtime.upload(mirror.view, mirror.staging.array)


@functools.cache
def shared_replays() -> Replays:
    return Replays(shared_runtime())
