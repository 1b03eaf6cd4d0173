"""Learning curves from run folders."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra, unknown
from minitensor.runs.groups import Columns, Group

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
