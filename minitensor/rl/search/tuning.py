"""`minitensor tune`: trials, then the best few again on fresh seeds, and then best.toml."""

from __future__ import annotations

import json
import math
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minitensor import state
from minitensor.backends import selection
from minitensor.config.run import RunSettings
from minitensor.config.schedule import as_written
from minitensor.rl.configuration import FREE
from minitensor.rl.search import space as spaces
from minitensor.rl.search.aims import BestScore
from minitensor.rl.search.jobs import Job, Progress, RunFailedError, run_jobs
from minitensor.rl.search.recipe import Recipe, own_seed
from minitensor.rl.search.study import Study
from minitensor.runs import folder as run_folder
from minitensor.runs.checkpoint import as_json
from minitensor.runs.progress import say
from minitensor.runs.settings_file import as_toml

BEST_SETTINGS_FILE = "best.toml"
SPACE_FILE = "space.toml"
_RECORD_FILE = "search.json"
_FINALISTS = 3  # beside the defaults
_FRESH_SEEDS = 3
_FIRST_FRESH_NUMBER = 10**6  # above every trial's
_FINALS_SHARE = 0.5  # the most of the time that the finals may take
_MOST_FIRST_FAILURES = 10  # with no other outcome, before the fault is taken to be the environment's


class Candidate(NamedTuple):
    name: str
    values: dict[str, Any]
    progress: Progress


class Search:
    def __init__(
        self, recipe: Recipe, aim: BestScore, space_file: Path | None, minutes: float, jobs: int
    ) -> None:
        self._given, self._plan = given, plan = recipe.checked()
        if given.population.population > 1:
            raise ValueError("tune searches over single runs: leave out population")
        self._recipe = recipe
        self._aim = aim
        self._jobs = jobs
        self._seconds = 60 * minutes
        self._defaults = plan.all_values()
        self._space = spaces.read_space(space_file, plan) if space_file else spaces.default_space(plan)
        self._space = {name: extent for name, extent in self._space.items() if name not in recipe.settings}
        if not self._space:
            raise ValueError("there is nothing to search: the space is empty, or --set fixes all of it")

        run = RunSettings.among(plan.values)
        if not run.eval_episodes:
            raise ValueError("tune scores a trial by evaluating it: set eval_episodes above 0")
        final_rounds = math.ceil((_FINALISTS + 1) * _FRESH_SEEDS / jobs)
        own = {"max_minutes": _FINALS_SHARE * minutes / final_rounds}
        own["eval_every"] = max(run.steps // aim.evaluations, 1)
        self._common = {name: value for name, value in own.items() if name not in plan.named} | aim.settings
        self._steps = run.steps
        self._is_in_finals = False
        self._candidates: list[Candidate] = []  # best first
        self.name = f"{plan.env_name}-{plan.algo}-{aim.name}"

    def run(self, out: state.PathLike, storage: str | None) -> Path:
        """Returns the file with the best settings. The same call goes on with a search that was stopped."""
        backend = self._given.execution["backend"] or selection.current().name
        if not selection.named(backend).is_host:
            raise ValueError("tune runs a trial on each core, and so needs --backend cpu")
        selection.named(backend).load_kernels()  # once, and not in each worker
        if Path(out, run_folder.CHECKPOINT_FILE).exists():
            raise FileExistsError(f"{out} holds a run: choose another folder for a search")
        with run_folder.claimed(out) as self._folder:
            self._read_record()
            self._study = Study(self._folder, storage, self.name, self._identity(), self._aim, self._owner)
            self._write(SPACE_FILE, _as_lines(self._space))
            at_once = f"{self._jobs} trials at a time"
            say(f"searching {len(self._space)} settings of {self._plan.algo}, {at_once}, in {out}")
            self._candidates = self._ranked()
            if not self._is_in_finals:
                run_jobs(self._recipe, self._trials(), self._jobs, self._is_time_for_finals)
                self._is_in_finals = True
                self._write_record()
            self._study.write_table(list(self._space))
            return self._write_best(self._finals())

    def _identity(self) -> dict[str, Any]:
        fixed = {
            name: as_written(value) for name, value in self._defaults.items() if name not in (*FREE, "seed")
        }
        own = {"environment": self._plan.env_name, "algo": self._plan.algo, "steps": self._steps}
        own |= {f"env.{key}": value for key, value in self._given.arguments.items()}
        searched = {f"the space of {name}": extent for name, extent in self._space.items()}
        return dict(as_json(fixed | own | searched | {"aim": self._aim.name, **self._aim.settings}))

    # The folder

    def _write(self, name: str, text: str) -> None:
        state.write_atomically(self._folder / name, lambda draft: draft.write_bytes(text.encode()))

    def _read_record(self) -> None:
        path = self._folder / _RECORD_FILE
        try:
            record = json.loads(path.read_bytes()) if path.exists() else {}
            self._began = time.monotonic() - float(record.get("spent", 0))
            self._owner = str(record.get("owner", uuid.uuid4().hex))
            self._is_in_finals = float(record.get("finals_of", 0)) >= self._seconds
            if "max_minutes" in self._common:  # a longer search compares its new trials with the old ones
                self._common["max_minutes"] = float(record.get("max_minutes", self._common["max_minutes"]))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        self._write_record()

    def _write_record(self) -> None:
        self._recorded_at = time.monotonic()
        record = {
            "format": state.FORMAT_VERSION,
            "owner": self._owner,
            "spent": self._recorded_at - self._began,
        }
        record["finals_of"] = self._seconds if self._is_in_finals else 0
        if "max_minutes" in self._common:
            record["max_minutes"] = self._common["max_minutes"]
        self._write(_RECORD_FILE, json.dumps(record))

    # Trials

    def _trials(self) -> Iterator[Job]:
        """The first one has the defaults."""
        self._failures = 0
        if not any(candidate.name == "defaults" for candidate in self._candidates):
            yield self._trial(is_default=True)
        while True:
            yield self._trial(is_default=False)

    def _trial(self, is_default: bool) -> Job:
        trial = self._study.ask()
        values = {} if is_default else spaces.suggested(trial, self._space, self._defaults)
        trial.set_user_attr("values", values)
        try:
            progress = yield {**self._common, **values, "seed": own_seed(self._given.seed, trial.number)}
            evaluation = 1
            while not (verdict := self._aim.judge(trial, progress, evaluation))[0]:
                progress = yield None
                evaluation += 1
        except GeneratorExit:
            self._study.fail(trial, None)
            raise
        except RunFailedError as error:
            self._study.fail(trial, str(error))
            say(f"trial {trial.number} failed: {error}")
            self._failures += 1
            if self._failures >= _MOST_FIRST_FAILURES and not self._candidates:
                raise RuntimeError(f"the first {self._failures} trials all failed: {error}") from None
            return

        value = verdict[1]
        self._study.tell(trial, progress, value)
        self._candidates = self._ranked()
        self._study.write_table(list(self._space))
        ending = "pruned at" if value is None else "ended at"
        best = self._candidates[0]
        say(
            f"trial {trial.number}{' (the defaults)' if is_default else ''} {ending} step {progress.step:,}: "
            f"{self._aim.describe(progress)}; the best is {self._aim.describe(best.progress)} ({best.name})"
        )

    def _ranked(self) -> list[Candidate]:
        """The trials with a result, best first. Those that were pruned come after all the others."""
        found = []
        for trial in self._study.trials():
            if trial.state.name in ("COMPLETE", "PRUNED"):
                # A shared storage is data, so it gives values only to the settings that are searched.
                values = {
                    name: value for name, value in trial.user_attrs["values"].items() if name in self._space
                }
                progress = Progress(*trial.user_attrs["progress"])
                candidate = Candidate(f"trial-{trial.number}" if values else "defaults", values, progress)
                found.append(((trial.state.name == "COMPLETE", self._aim.merit([progress])), candidate))
        return [candidate for _, candidate in sorted(found, key=lambda pair: pair[0], reverse=True)]

    def _is_time_for_finals(self) -> bool:
        if time.monotonic() - self._recorded_at > 1:
            self._write_record()
        candidates = self._candidates
        longest = 60 * self._common.get("max_minutes", self._defaults["max_minutes"])
        seconds = [
            min(longest, one.progress.seconds * self._steps / max(one.progress.step, 1))
            for one in _finalists(candidates)
        ]
        for_finals = min(_FRESH_SEEDS * sum(seconds) / self._jobs, _FINALS_SHARE * self._seconds)
        return bool(candidates) and time.monotonic() - self._began + for_finals >= self._seconds

    # Finals

    def _finals(self) -> Candidate:
        """The best of many noisy trials was partly lucky, so the choice among the best few is made anew."""
        finalists = _finalists(self._ranked())
        results: dict[str, dict[int, Progress]] = {one.name: {} for one in finalists}
        episodes = _FRESH_SEEDS * self._defaults["eval_episodes"]

        def final(candidate: Candidate, number: int) -> Job:
            seed = own_seed(self._given.seed, _FIRST_FRESH_NUMBER + number)
            # Another storage may number its trials otherwise, so the name says which values they were.
            digest = zlib.crc32(json.dumps(candidate.values, sort_keys=True).encode())
            name = f"{candidate.name}-{digest:08x}" if candidate.values else candidate.name
            own = {"seed": seed, "out": str(self._folder / "finals" / name / f"seed-{seed}")}
            try:
                arguments = {**self._common, **candidate.values, **own, "eval_episodes": episodes}
                results[candidate.name][number] = yield arguments
            except RunFailedError as error:
                say(f"{candidate.name} failed on a fresh seed: {error}")

        say(f"trying {', '.join(results)} on {_FRESH_SEEDS} fresh seeds")
        jobs = [final(one, number) for one in finalists for number in range(_FRESH_SEEDS)]
        run_jobs(self._recipe, jobs, self._jobs, lambda: False)
        for name, runs in results.items():
            say(f"{name}: {'; '.join(self._aim.describe(runs[number]) for number in sorted(runs))}")
        sound = [one for one in finalists if results[one.name]]
        if not sound:
            raise RuntimeError("every finalist failed on the fresh seeds, with the errors above")

        def merit(one: Candidate) -> tuple[Any, ...]:
            return len(results[one.name]), self._aim.merit(list(results[one.name].values()))

        best = max(sound, key=merit)
        is_cut = [run.step < self._steps for run in results[best.name].values()]
        if all(is_cut) and not self._aim.settings:
            say(f"time cut these runs short of {self._steps:,} steps: give fewer --steps, or more --minutes")
        say(f"the best is {best.name}")
        return best

    def _write_best(self, best: Candidate) -> Path:
        plan = self._plan
        settings = plan.agent_class.settings_type.among(plan.values)
        saved = self._given.saved("", plan, settings)
        kept = (
            "env_id",
            "algo",
            "runner",
            "preset",
            "demos",
            "teacher",
            "init",
            "eval_env",
            "eval_env_kwargs",
            "env",
            "steps",
        )
        chosen = {
            name: value for name, value in saved.items() if name in (*kept, *plan.named) and value != ""
        }
        chosen.pop("seed", None)
        if self._aim.settings:
            chosen |= {"eval_every": self._defaults["eval_every"], **self._common}
            chosen["max_minutes"] = self._defaults["max_minutes"]
        self._write(BEST_SETTINGS_FILE, as_toml(chosen | best.values))
        return self._folder / BEST_SETTINGS_FILE


def _finalists(ranked: list[Candidate]) -> list[Candidate]:
    others = [one for one in ranked if one.values][:_FINALISTS]
    unknown = Candidate("defaults", {}, Progress(0, 0, 0, False))
    return [*others, next((one for one in ranked if not one.values), unknown)]


def _as_lines(space: Mapping[str, Any]) -> str:
    """TOML with a line for each setting, so that it is easy to edit."""
    lines = []
    for name, extent in space.items():
        text = json.dumps(extent)
        if isinstance(extent, dict):
            text = "{ " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in extent.items()) + " }"
        lines.append(f"{name} = {text}\n")
    return "".join(lines)
