"""`train(population=N)`: the loop of generations, and the population's own folder.

That folder is an ordinary run's. It has the best member's policy, and the metrics of its line of ancestors.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.config.run import RunSettings
from minitensor.config.schedule import as_written
from minitensor.processes import launcher
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.ranks import Ranks
from minitensor.processes.stopping import deferred_signals
from minitensor.rl.configuration import FREE
from minitensor.rl.reporting import has_reached_score
from minitensor.rl.runners.layout import cores_at_hand
from minitensor.rl.search import evolution, members
from minitensor.rl.search.evolution import Evolution, Generation
from minitensor.rl.search.members import folder_of_member
from minitensor.rl.search.recipe import Recipe
from minitensor.runs import checkpoint, resuming
from minitensor.runs import folder as run_folder
from minitensor.runs.folder import POLICY_FILE
from minitensor.runs.metrics import Metrics, MetricsLog
from minitensor.runs.progress import say, scores
from minitensor.runs.settings_file import as_toml, read_settings, write_settings

SCHEDULE_FILE = "schedule.toml"
_GENERATIONS = 20  # unless `exploit_every` is given
_STOPPING = "stopping, with a checkpoint of each member. Ctrl-C again stops at once"


def train_population(
    recipe: Recipe, out: state.PathLike | None, callbacks: list[Any], progress: bool, mpi: bool
) -> tuple[Path, list[Metrics]]:
    """Returns the folder, and its rows of metrics."""
    with launcher.joined(mpi) as ranks, contextlib.ExitStack() as stack:
        population = Population(recipe, resuming.saved_settings(out, ranks), ranks, progress)
        folder = stack.enter_context(
            run_folder.shared_by(ranks, True if out is None else out, population.name)
        )
        if not ranks.rank:
            stack.enter_context(run_folder.claimed(folder))
        ranks.barrier()
        rows = population.train(folder, callbacks)
        ranks.finish()
    return folder, rows


class Population:
    """Every rank has one, and they all make the same decisions. Only rank 0 writes the folder's own files."""

    def __init__(self, recipe: Recipe, resumed: dict[str, Any], ranks: Ranks, progress: bool) -> None:
        self._began = time.monotonic()
        self._ranks = ranks
        self._shows_progress = progress and not ranks.rank
        given, plan = recipe.checked(resumed)
        self._run = RunSettings.among(plan.values)
        every = given.population.exploit_every or math.ceil(self._run.steps / _GENERATIONS)
        self._settings = dataclasses.replace(given.population, exploit_every=every)
        self.name = f"{plan.env_name}-{plan.algo}-population{self._settings.population}-seed{given.seed}"
        if ranks.size > self._settings.population:
            raise ValueError(f"population={self._settings.population} is too few for {ranks.size} ranks")

        agent_settings = plan.agent_class.settings_type.among(plan.values)
        self._perturbed = evolution.perturbed_names(self._settings, agent_settings)
        self._first_values = evolution.first_values(self._perturbed, agent_settings)
        self._evolution = Evolution(self._settings, agent_settings, given.seed)
        self._seed = given.seed
        values = plan.all_values()
        self._named = {name: as_written(values[name]) for name in plan.named & values.keys()}
        # The population as a whole stops at a score or a time, so its members never do.
        never = dict.fromkeys(("stop_at_return", "stop_at_success", "max_minutes"), math.inf)
        own = {**recipe.settings, **never, "steps": self._run.steps}
        self._recipe = recipe._replace(settings=own)
        backend = given.execution["backend"]
        self._backend = selection.current() if backend is None else selection.named(backend)

        self._history: list[Generation] = []
        self._is_applied = False  # whether the members have made the last generation's copies
        self._step = 0  # of the last comparison
        self._rows: list[Metrics] = []

    def _own_settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self._settings) | {"seed": self._seed}

    def train(self, folder: Path, callbacks: list[Any]) -> list[Metrics]:
        self._folder = folder
        self._resume()

        def make_member(number: int) -> members.Member:
            return members.Member(self._recipe, folder, number, self._seed, self._perturbed, callbacks)

        cores = 1  # a fork cannot use a GPU
        if self._backend.is_host:
            cores = cores_at_hand()
            self._backend.load_kernels()  # once, and not in each fork
        size = self._settings.population
        self._say(f"{size} members of {self._run.steps:,} steps each, in {folder}")
        with (
            deferred_signals("" if self._ranks.rank else _STOPPING) as signals,
            members.spread(make_member, size, self._ranks, cores) as self._ask,
        ):
            while self._step < self._run.steps and not self._ranks.largest(bool(signals) or self._is_done()):
                if not self._train_generation():
                    break
        return self._rows

    def _is_done(self) -> bool:
        is_late = time.monotonic() - self._began >= 60 * self._run.max_minutes
        return is_late or (bool(self._rows) and has_reached_score(self._run, self._rows[-1]))

    def _train_generation(self) -> bool:
        """Returns False if a member was stopped.

        The record is saved between the copying and the training. So after a kill, each is either done or can
        be done again with the same result.
        """
        if not self._history:
            self._history.append(self._evolution.first(self._first_values))
        elif self._history[-1].scores:
            self._history.append(self._evolution.after(self._history[-1], self._step))
            self._is_applied = False
        generation = self._history[-1]
        if not self._is_applied:
            self._ask("change", generation.sources, generation.settings)
            self._is_applied = True
            self._save_record()

        stop = min(self._step + self._settings.exploit_every, self._run.steps)
        answers = self._ask("train", stop)
        if any(answer["was_stopped"] for answer in answers):
            return False
        if not any(answer["score"] for answer in answers):
            raise FloatingPointError(f"every member diverged before step {stop:,}: lower the learning rates")
        generation.scores.extend(answer["score"] for answer in answers)
        self._step = stop
        self._publish_best()
        return True

    def _say(self, line: str) -> None:
        if self._shows_progress:
            say(line)

    # The folder

    def _resume(self) -> None:
        found = checkpoint.read(self._folder)
        if found is None:
            return
        if "population" not in found.arrays:
            raise ValueError(f"{self._folder} holds a single run: choose another folder for a population")
        named = {name: value for name, value in self._named.items() if name in found.identity.settings}
        own = checkpoint.as_json(named | self._own_settings())
        if changes := resuming.changes_between(
            {name: found.identity.settings[name] for name in own}, own, FREE
        ):
            raise ValueError(
                f"{self._folder} holds a population with other settings: {changes}. "
                "To go on with it, undo that change; to start anew, choose another folder"
            )
        history, self._is_applied, self._step = from_bytes(found.arrays["population"])
        self._history = [Generation(*fields) for fields in history]
        self._rows = found.rows
        if self._step > self._run.steps:
            raise ValueError(f"{self._folder} is already at step {self._step:,}: ask for more steps")

    def _best_member(self) -> int:
        """As of the last comparison. It has not been replaced since."""
        finished = [generation for generation in self._history if generation.scores]
        return evolution.ranking(finished[-1].scores)[0] if finished else 0

    def _save_record(self) -> None:
        """The best member's agent goes with it, so that `init` can start from this folder."""
        if not self._ranks.rank:
            best = checkpoint.read(folder_of_member(self._folder, self._best_member()))
            assert best is not None
            record = to_bytes(
                [[list(generation) for generation in self._history], self._is_applied, self._step]
            )
            arrays = state.prefixed("agent", state.under("agent", best.arrays)) | {"population": record}
            identity = best.identity._replace(settings=best.identity.settings | self._own_settings())
            checkpoint.write(self._folder, identity, arrays, self._rows)
            settings = read_settings(folder_of_member(self._folder, 0))
            write_settings(self._folder, settings | self._own_settings())
        self._ranks.barrier()

    def _publish_best(self) -> None:
        best = self._best_member()
        generation = self._history[-1]
        score: Any = generation.scores[best]
        line = evolution.ancestors(self._history, best)
        self._rows = self._rows_along(line)
        if not self._ranks.rank:
            policy = folder_of_member(self._folder, best) / POLICY_FILE
            state.write_atomically(self._folder / POLICY_FILE, lambda draft: shutil.copyfile(policy, draft))
            MetricsLog(self._folder, self._rows, tensorboard=False).close()
            self._write_schedule(line)
        self._save_record()

        values = "  ".join(f"{name} {value:.3g}" for name, value in generation.settings[best].items())
        result = scores(score["return"], score["success"])
        self._say(f"step {self._step:,}/{self._run.steps:,}  best is member {best}: {result}  {values}")

    def _write_schedule(self, line: list[int]) -> None:
        """The settings of a single run that follows the best member's ancestors."""
        settings = read_settings(folder_of_member(self._folder, 0)) | {"seed": self._seed}
        for name, points in evolution.schedules(self._history, line).items():
            settings[name] = points if len(points) > 1 else points[0][1]
        content = as_toml(settings).encode()
        state.write_atomically(self._folder / SCHEDULE_FILE, lambda draft: draft.write_bytes(content))

    def _rows_along(self, line: list[int]) -> list[Metrics]:
        """Each generation's rows from the member that then had the agent, and its score at the end."""
        logs = self._ask("rows", line)
        stops = [*(generation.start for generation in self._history[1:]), self._step]
        rows: list[Metrics] = []
        for generation, member, stop in zip(self._history, line, stops, strict=True):
            own = [row for row in logs[member] if generation.start < (row["step"] or 0) <= stop]
            if not own or own[-1]["step"] != stop:  # the comparison fell between two rows
                steps = [0, *(row["step"] for row in logs[member])]
                times = [0, *(row["seconds"] for row in logs[member])]
                seconds = np.interp(stop, steps, times)
                own.append({"step": stop, "seconds": float(seconds), **generation.settings[member]})
            score: Any = generation.scores[member]
            own[-1] = own[-1] | {"eval_return": score["return"], "eval_success": score["success"]}
            rows += [row | {"member": member} for row in own]
        return rows
