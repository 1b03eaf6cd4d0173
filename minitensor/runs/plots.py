"""Learning curves from run folders."""

from __future__ import annotations

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra, unknown
from minitensor.runs.folder import METRICS_FILE
from minitensor.runs.metrics import read_metrics
from minitensor.runs.settings_file import read_settings

Columns = dict[str, list[float]]
_MOST_POINTS = 500
_POINTS_IN_A_CURVE = 4  # fewer are drawn with markers
_TITLES = {
    "step": "environment steps",
    "seconds": "seconds of training",
    "success": "success while exploring",
    "return": "return while exploring",
    "eval_success": "success in evaluation",
    "eval_return": "return in evaluation",
}


class Group(NamedTuple):
    label: str
    env: str
    runs: list[Columns]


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
        groups.append(Group(label, env, [read_metrics(run) for run in runs]))
    return groups


def default_column(groups: Sequence[Group]) -> str:
    """Success over return, and evaluation over exploration, where every run has enough of it for a curve."""
    runs = [run for group in groups for run in group.runs]
    for least in (_POINTS_IN_A_CURVE, 1):
        for name in ("eval_success", "success", "eval_return", "return"):
            if all(np.isfinite(run.get(name, [])).sum() >= least for run in runs):
                return name
    return "return"


def summary(runs: Sequence[Columns], x: str, y: str) -> Array:
    """Rows of x, and the lowest, the median and the highest y among the runs that reach that x."""
    curves = []
    for run in runs:
        if y not in run:
            continue
        has_value = np.isfinite(run[y])
        if has_value.any():
            curves.append(np.array([run[x], run[y]])[:, has_value])
    if not curves:
        return np.empty((4, 0))

    grid = np.unique(np.concatenate([xs for xs, _ in curves]))
    evenly_spaced = np.linspace(0, len(grid) - 1, _MOST_POINTS).round().astype(int)
    grid = np.unique(grid[evenly_spaced])
    values = [np.interp(grid, xs, ys, left=np.nan, right=np.nan) for xs, ys in curves]
    return np.vstack([grid, np.nanquantile(values, [0, 0.5, 1], axis=0)])


def draw(groups: Sequence[Group], x: str, y: str, out: Path) -> None:
    names = dict.fromkeys(name for group in groups for run in group.runs for name in run)
    if y not in names:
        raise unknown("column", y, names)
    figure = needs_extra("matplotlib.figure", "viz", "plotting").Figure(figsize=(7, 4), layout="constrained")
    kind = out.suffix.removeprefix(".").lower()
    if kind not in ("png", "svg", "pdf"):
        raise ValueError(f"a plot is saved as .png, .svg or .pdf, got {out}")
    summaries = [summary(group.runs, x, y) for group in groups]
    if not any(rows.size for rows in summaries):
        raise ValueError(f"no run has a value for {y!r}: choose another column with --y")

    axes = figure.subplots()
    lines = []
    labels = []
    for group, (xs, lowest, median, highest) in zip(groups, summaries, strict=True):
        if not xs.size:
            warnings.warn(f"{group.label} has no value for {y!r}, and is left out", stacklevel=2)
            continue
        lines += axes.plot(xs, median, marker="o" if len(xs) < _POINTS_IN_A_CURVE else None)
        axes.fill_between(xs, lowest, highest, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        label = group.label
        if len(group.runs) > 1:
            label += f" (median and range of {len(group.runs)} seeds)"
        labels.append(label)

    env_names = dict.fromkeys(group.env for group in groups if group.env)
    axes.set_title(", ".join(env_names), parse_math=False)
    axes.set(xlabel=_TITLES[x], ylabel=_TITLES.get(y, y), xlim=0)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    if y.endswith("success"):
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    axes.legend(lines, [label.replace("$", r"\$") for label in labels])
    state.write_atomically(out, lambda draft: figure.savefig(draft, format=kind, dpi=110))
