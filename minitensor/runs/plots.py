"""Learning curves from run folders."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra, unknown
from minitensor.runs.folder import METRICS_FILE
from minitensor.runs.metrics import read_metrics
from minitensor.runs.settings_file import read_settings

Columns = dict[str, list[float]]
_MOST_POINTS = 500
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


def find_groups(folders: Sequence[Path], ignored: Collection[str]) -> list[Group]:
    """Runs form a group if they lie side by side, and their settings differ only in the `ignored` ones."""
    members: defaultdict[tuple[Path, str], dict[Path, dict[str, Any]]] = defaultdict(dict)
    for folder in folders:
        if not (runs := sorted(path.parent.resolve() for path in folder.rglob(METRICS_FILE))):
            raise FileNotFoundError(f"there is no run in {folder}: no {METRICS_FILE} lies at or below it")
        for run in runs:
            settings = read_settings(run)
            kept = sorted((name, repr(value)) for name, value in settings.items() if name not in ignored)
            key = run.parent, repr(kept)
            twin = any(
                other != run and its.get("seed") == settings.get("seed")
                for other, its in members[key].items()
            )
            members[(run.parent, run.name) if twin else key][run] = settings  # the same seed is no new sample
    groups: list[Group] = []
    for (parent, _), found in members.items():
        first, settings = next(iter(found.items()))
        label = re.sub(r"[-_]?seed-?\d+", "", first.name) or parent.name
        if len(found) > 1 and sum(other == parent for other, _ in members) == 1 and label == first.name:
            label = parent.name
        if any(group.label == label for group in groups):
            label = f"{parent.name}/{first.name}"
        groups.append(Group(label, str(settings.get("env_id", "")), [read_metrics(run) for run in found]))
    return groups


def default_column(groups: Sequence[Group]) -> str:
    """Success over return, and evaluation over exploration, where every run has enough of it for a curve."""
    runs = [run for group in groups for run in group.runs]
    for least in (4, 1):
        for name in ("eval_success", "success", "eval_return", "return"):
            if all(np.isfinite(run.get(name, [])).sum() >= least for run in runs):
                return name
    return "return"


def summary(runs: Sequence[Columns], x: str, y: str) -> Array:
    """Rows of x, and the lowest, the median and the highest y among the runs that reach that x."""
    curves = [
        curve[:, np.isfinite(curve[1])] for curve in (np.array([run[x], run[y]]) for run in runs if y in run)
    ]
    if not (curves := [curve for curve in curves if curve.size]):
        return np.empty((4, 0))
    grid = np.unique(np.concatenate([xs for xs, _ in curves]))
    grid = np.unique(grid[np.linspace(0, len(grid) - 1, _MOST_POINTS).round().astype(int)])
    values = [np.interp(grid, xs, ys, left=np.nan, right=np.nan) for xs, ys in curves]
    return np.vstack([grid, np.nanquantile(values, [0, 0.5, 1], axis=0)])


def draw(groups: Sequence[Group], x: str, y: str, out: Path) -> None:
    names = dict.fromkeys(name for group in groups for run in group.runs for name in run)
    if y not in names:
        raise unknown("column", y, names)
    figure = needs_extra("matplotlib.figure", "viz", "plotting").Figure(figsize=(7, 4), layout="constrained")
    if (kind := out.suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise ValueError(f"a plot is saved as .png, .svg or .pdf, got {out}")
    summaries = [summary(group.runs, x, y) for group in groups]
    if not any(rows.size for rows in summaries):
        raise ValueError(f"no run has a value for {y!r}: choose another column with --y")
    axes, lines, labels = figure.subplots(), [], []
    for group, (xs, lowest, median, highest) in zip(groups, summaries, strict=True):
        if not xs.size:
            warnings.warn(f"{group.label} has no value for {y!r}, and is left out", stacklevel=2)
            continue
        lines += axes.plot(xs, median, marker="o" if len(xs) < 4 else None)
        axes.fill_between(xs, lowest, highest, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        labels.append(group.label + f" (median and range of {len(group.runs)} seeds)" * (len(group.runs) > 1))
    axes.set(xlabel=_TITLES[x], ylabel=_TITLES.get(y, y), xlim=0)
    axes.set_title(", ".join(dict.fromkeys(filter(None, (group.env for group in groups)))), parse_math=False)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    if y.endswith("success"):
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    axes.legend(lines, [label.replace("$", r"\$") for label in labels])
    state.write_atomically(out, lambda draft: figure.savefig(draft, format=kind, dpi=110))
