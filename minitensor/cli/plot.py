"""Draw learning curves: for each group of seeds, the median and a band."""

from __future__ import annotations

import argparse
from pathlib import Path

from minitensor.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="DIR", nargs="+", type=Path, help="a run's folder, or a folder of runs"
    )
    parser.add_argument("--x", choices=("steps", "seconds"), default="steps")
    parser.add_argument(
        "--y",
        metavar="COLUMN",
        help="success, return, eval_success, eval_return or another column of metrics.csv",
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="PNG, SVG or PDF; default: plot.png in the first DIR"
    )


def run(args: argparse.Namespace) -> None:
    from minitensor.runs import plots

    groups = arguments.groups_in(args.runs)
    x = "step" if args.x == "steps" else args.x
    y = args.y or plots.default_column(groups)
    out = args.out or args.runs[0] / "plot.png"
    plots.draw(groups, x, y, out)
    print(f"wrote {out}")
