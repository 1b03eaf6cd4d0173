"""Finding the runs in folders, and which of them are seeds of one experiment."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from minitensor.runs.folder import METRICS_FILE
from minitensor.runs.metrics import read_metrics
from minitensor.runs.settings_file import read_settings

Columns = dict[str, list[float]]


class Group(NamedTuple):
    label: str
    env: str
    runs: list[Columns]
    folders: Sequence[Path] = ()


def _runs_in(folder: Path) -> list[Path]:
    runs = sorted(path.parent.resolve() for path in folder.rglob(METRICS_FILE))
    if not runs:
        raise FileNotFoundError(f"there is no run in {folder}: no {METRICS_FILE} lies at or below it")
    return runs


def _label(runs: Sequence[Path], is_only_group: bool) -> str:
    """The first run's name without its seed. Where that says nothing, the name of the folder around it."""
    first = runs[0]
    label = re.sub(r"[-_]?seed-?\d+", "", first.name)
    names_one_of_many = label == first.name and len(runs) > 1
    if not label or (names_one_of_many and is_only_group):
        return first.parent.name
    return label


def find_groups(folders: Sequence[Path], ignored: Collection[str]) -> list[Group]:
    """Runs form a group if they lie side by side, and their settings differ only in the `ignored` ones."""
    settings = {run: read_settings(run) for folder in folders for run in _runs_in(folder)}

    members: defaultdict[tuple[Path, str], list[Path]] = defaultdict(list)
    for run, values in settings.items():
        compared = sorted((name, repr(value)) for name, value in values.items() if name not in ignored)
        key = run.parent, repr(compared)
        if any(settings[other].get("seed") == values.get("seed") for other in members[key]):
            key = run.parent, run.name  # the same seed is no new sample, so the run is drawn by itself
        members[key].append(run)

    groups: list[Group] = []
    groups_in = Counter(parent for parent, _ in members)
    for (parent, _), runs in members.items():
        label = _label(runs, is_only_group=groups_in[parent] == 1)
        if any(group.label == label for group in groups):
            label = f"{parent.name}/{runs[0].name}"
        env = str(settings[runs[0]].get("env_id", ""))
        groups.append(Group(label, env, [read_metrics(run) for run in runs], runs))
    return groups
