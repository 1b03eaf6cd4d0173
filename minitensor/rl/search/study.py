"""A search's trials in Optuna's storage, which several machines may share."""

from __future__ import annotations

import json
import sqlite3
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.checks import needs_extra
from minitensor.rl.search.aims import BestScore
from minitensor.rl.search.jobs import Progress
from minitensor.runs.folder import remove_link
from minitensor.runs.metrics import as_csv
from minitensor.runs.resuming import changes_between

STUDY_FILE = "study.db"
TRIALS_FILE = "trials.csv"


class Study:
    """`identity` is all that must be the same in every trial. `owner` tells this folder's from the others."""

    def __init__(
        self,
        folder: Path,
        url: str | None,
        name: str,
        identity: Mapping[str, Any],
        aim: BestScore,
        owner: str,
    ) -> None:
        self._optuna = optuna = needs_extra("optuna", "tune", "minitensor tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder = folder
        self._owner = owner
        path = folder / STUDY_FILE
        remove_link(path)
        try:
            if url:
                storage = optuna.storages.RDBStorage(url)
            else:  # a path cannot always be written as a URL
                options = {"creator": lambda: sqlite3.connect(path, check_same_thread=False)}
                storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=options)
        except Exception as error:
            place = "the storage" if url else path  # a URL may hold a password
            raise RuntimeError(
                f"cannot open {place}: {str(error.__cause__ or error).splitlines()[0]}"
            ) from None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some versions of Optuna call these options experimental
            sampler = optuna.samplers.TPESampler(multivariate=True, constant_liar=True)
        self._study = optuna.create_study(
            storage=storage,
            sampler=sampler,
            pruner=aim.pruner(optuna),
            study_name=name if url else "search",
            direction=aim.direction,
            load_if_exists=True,
        )
        self._check_is_same(json.loads(json.dumps(identity)), "the storage" if url else str(folder))

        for trial in self.trials():
            if trial.state.name == "RUNNING" and trial.user_attrs.get("owner") == owner:
                self._study.tell(trial.number, state=optuna.trial.TrialState.FAIL)  # a kill cut it off

    def _check_is_same(self, identity: dict[str, Any], place: str) -> None:
        saved = self._study.user_attrs.get("identity")
        if saved is None:
            self._study.set_user_attr("identity", identity)
        elif changes := changes_between(saved, identity):
            raise ValueError(
                f"{place} holds another search: {changes}. Undo that change, or start anew elsewhere"
            )

    def trials(self) -> list[Any]:
        return list(self._study.get_trials(deepcopy=False))

    def ask(self) -> Any:
        trial = self._study.ask()
        trial.set_user_attr("owner", self._owner)
        return trial

    def tell(self, trial: Any, progress: Progress, value: float | None) -> None:
        """Without a value it is pruned."""
        trial.set_user_attr("progress", list(progress))
        states = self._optuna.trial.TrialState
        self._study.tell(trial, value, states.PRUNED if value is None else states.COMPLETE)

    def fail(self, trial: Any, cause: str | None) -> None:
        """Without a cause, the search ended before the trial did."""
        if cause:
            trial.set_user_attr("cause", cause)
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)

    def write_table(self, names: list[str]) -> None:
        """A row for each trial, with its values of the settings `names`."""
        lines: list[list[Any]] = [["trial", "state", "step", "seconds", "score", *names]]
        for trial in self.trials():
            progress = trial.user_attrs.get("progress", [None] * 3)[:3]
            outcome = trial.state.name.lower()
            if outcome == "fail" and "cause" not in trial.user_attrs:
                outcome = "unfinished"
            values = trial.user_attrs.get("values", {})
            lines.append([trial.number, outcome, *progress, *map(values.get, names)])
        state.write_atomically(self._folder / TRIALS_FILE, lambda draft: draft.write_bytes(as_csv(lines)))
