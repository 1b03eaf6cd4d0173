"""Writing a run's files as it goes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.policy.policy import Policy
from minitensor.runs import checkpoint
from minitensor.runs.folder import POLICY_FILE
from minitensor.runs.metrics import Metrics, MetricsLog
from minitensor.runs.settings_file import write_settings


class NoFiles(contextlib.AbstractContextManager["NoFiles"]):
    """For a run with no folder, and for every rank but the first."""

    def begin(self, settings: Mapping[str, Any], rows: Sequence[Metrics]) -> None:
        """Write settings.toml, and start metrics.csv afresh from `rows`."""

    def append(self, row: Metrics) -> None:
        pass

    def save_policy(self, policy: Policy) -> None:
        pass

    def save_checkpoint(self, arrays: state.StateDict, rows: Sequence[Metrics]) -> None:
        pass

    def wants_checkpoint(self) -> bool:
        """Whether a periodic checkpoint is worth its time now."""
        return False

    def __exit__(self, *_: object) -> None:
        pass


class RunFiles(NoFiles):
    """`identity` goes into each checkpoint."""

    def __init__(self, folder: Path, identity: checkpoint.Identity) -> None:
        self._folder = folder
        self._identity = identity
        self._pacer = checkpoint.Pacer(folder)
        self._log: MetricsLog | None = None

    def begin(self, settings: Mapping[str, Any], rows: Sequence[Metrics]) -> None:
        self.__exit__()
        write_settings(self._folder, settings)
        self._log = MetricsLog(self._folder, rows, settings["tensorboard"])

    def append(self, row: Metrics) -> None:
        assert self._log is not None
        self._log.append(row)

    def save_policy(self, policy: Policy) -> None:
        policy.save(self._folder / POLICY_FILE)

    def save_checkpoint(self, arrays: state.StateDict, rows: Sequence[Metrics]) -> None:
        with self._pacer.saving():
            checkpoint.write(self._folder, self._identity, arrays, rows)

    def wants_checkpoint(self) -> bool:
        return self._pacer.is_ready()

    def __exit__(self, *_: object) -> None:
        if self._log:
            self._log.close()
            self._log = None
