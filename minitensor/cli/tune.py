"""Search for good settings with Optuna, and write them to DIR/best.toml."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from minitensor.checks import real_number, whole_number
from minitensor.cli import arguments
from minitensor.config.parsing import parse_setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_configuration(parser)
    parser.add_argument("--minutes", type=float, default=10, metavar="M", help="of the search; default: 10")
    parser.add_argument("--out", metavar="DIR", help="the search's folder; default: a new one under runs/")
    parser.add_argument("--steps", type=parse_setting, metavar="N", help="of each trial")
    parser.add_argument(
        "--seed", type=parse_setting, metavar="S", help="decides the trials' seeds; default: 0"
    )
    parser.add_argument(
        "--target",
        type=float,
        metavar="RETURN",
        help="aim at the shortest time to this, not at the best return",
    )
    parser.add_argument("--space", type=Path, metavar="FILE", help="what to search, as in DIR/space.toml")
    parser.add_argument("--jobs", type=int, metavar="N", help="trials at a time; default: one for each core")
    parser.add_argument("--storage", metavar="URL", help="an Optuna database that several machines share")
    arguments.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    from minitensor.checks import needs_extra
    from minitensor.config.memory import MAX_COUNTS
    from minitensor.processes.launcher import launched
    from minitensor.processes.workers import CAN_FORK
    from minitensor.rl.runners.layout import cores_at_hand
    from minitensor.rl.search.aims import BestScore, ShortestTime
    from minitensor.rl.search.recipe import Recipe
    from minitensor.rl.search.tuning import Search
    from minitensor.runs.folder import new_folder

    needs_extra("optuna", "tune", "minitensor tune")
    if launched()[1] > 1 and not args.storage:
        raise ValueError("tune starts its own processes: leave out mpiexec, or share a --storage")
    if not CAN_FORK:
        raise ValueError("tune needs fork(), which this system lacks")
    minutes = real_number("--minutes", args.minutes, "(0, inf)")
    jobs = cores_at_hand() if args.jobs is None else whole_number("--jobs", args.jobs)
    if jobs > MAX_COUNTS["workers"]:
        raise ValueError(f"--jobs must be at most {MAX_COUNTS['workers']:,}, got {jobs:,}")
    aim = BestScore()
    if args.target is not None:
        aim = ShortestTime(real_number("--target", args.target, "(-inf, inf)"))

    search = Search(
        Recipe(args.env, args.config, arguments.settings_in(args)), aim, args.space, minutes, jobs
    )
    best = search.run(args.out or new_folder(f"{search.name}-search"), args.storage)
    print(f"To train with them: minitensor train --config {shlex.quote(str(best))}")
