"""Comparing groups of runs by the interquartile mean of their scores (Agarwal et al., 2021)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.checks import needs_extra

_RESAMPLES = 10_000


def scipy_stats() -> Any:
    return needs_extra("scipy.stats", "stats", "comparing runs")


def interquartile_mean(scores: Any, axis: int = -1) -> Any:
    """The mean without the lowest and the highest quarter. Below 4 runs, none is left out."""
    return scipy_stats().trim_mean(scores, 0.25, axis=axis)


def _lead(scores: Any, baseline: Any, axis: int = -1) -> Any:
    return interquartile_mean(scores, axis) - interquartile_mean(baseline, axis)


def _with_interval(statistic: Any, samples: Sequence[Sequence[float]], style: str) -> str:
    """A 95% percentile bootstrap over the runs. It needs at least two of each."""
    text = format(statistic(*samples), style)
    if min(map(len, samples)) < 2:
        return text
    random = np.random.default_rng(0)
    result = scipy_stats().bootstrap(
        samples, statistic, n_resamples=_RESAMPLES, method="percentile", rng=random
    )
    low, high = result.confidence_interval
    return f"{text} [{low:{style}}, {high:{style}}]"


def table(title: str, groups: Mapping[str, Sequence[float]], style: str) -> str:
    """A row for each group, from its runs' scores. `style` is a number's format."""
    baseline_label, baseline = next(iter(groups.items()))
    rows = [[title, "runs", "IQM [95% interval]", f"minus {baseline_label}", "each run"]]
    for label, scores in groups.items():
        estimate = _with_interval(interquartile_mean, [scores], style)
        lead = "" if label == baseline_label else _with_interval(_lead, [scores, baseline], f"+{style}")
        rows.append([label, str(len(scores)), estimate, lead, " ".join(format(x, style) for x in scores)])
    if len(groups) == 1:
        rows = [row[:3] + row[4:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
