"""The `eager` and `graph` executors: a kernel launch for each stage, made each time or captured once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from minitensor.backends.cuda.device import Device
from minitensor.backends.cuda.memory import divide_up
from minitensor.backends.cuda.plan import Plan, RowLaunch
from minitensor.backends.cuda.source import WARP
from minitensor.backends.row_kernel import RowKernel

_BLOCKS_PER_PROCESSOR = 16  # every supported GPU runs at least this many small blocks on each at once


class Kernels(NamedTuple):
    """The kernels, compiled for one block size."""

    device: Device
    module: Any
    threads: int
    fault_address: int  # where they report a bad index
    row_modules: dict[RowKernel, Any]  # those that have been loaded

    def launch(self, name: str, blocks: int, *arguments: int) -> None:
        self.device.launch(self.module, name, blocks, self.threads, arguments)

    def launch_rows(self, launch: RowLaunch) -> None:
        """Rows branch differently, and a warp runs its branches in turn. So few rows get a warp each."""
        blocks_at_once = _BLOCKS_PER_PROCESSOR * self.device.properties.processors
        threads = min(divide_up(launch.rows, blocks_at_once), WARP)
        blocks = divide_up(launch.rows, threads)
        self.device.launch(self.row_modules[launch.kernel], "run_rows", blocks, threads, [launch.instruction])


class Launches:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def run_once(self, plan: Plan) -> None:
        """For a plan that is not worth capturing."""
        for stage in plan.stages:
            if stage.tasks:
                self._kernels.launch("run_stage", stage.tasks, stage.address, self._kernels.fault_address)
            for launch in stage.row_launches:
                self._kernels.launch_rows(launch)

    def run(self, plan: Plan, repeats: int) -> None:
        for _ in range(repeats):
            self.run_once(plan)

    def wait(self) -> None:
        """Until all that was submitted has run."""
        self._kernels.device.synchronize()

    def leave(self, finish: bool = True) -> None:
        """Get off the GPU until there is more to run. Launches end by themselves."""


class Graphs(Launches):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._graphs: WeakKeyDictionary[Plan, Callable[[], None]] = WeakKeyDictionary()

    def run(self, plan: Plan, repeats: int) -> None:
        launch_graph = self._graphs.get(plan)
        if launch_graph is None:
            launch_graph = self._kernels.device.capture(lambda: self.run_once(plan))
            self._graphs[plan] = launch_graph
        for _ in range(repeats):
            launch_graph()
