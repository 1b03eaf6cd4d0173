"""Train an agent on an environment, or go on with the run in --out."""

from __future__ import annotations

import argparse
import shlex

from minitensor.cli import arguments, seeds
from minitensor.config.parsing import parse_setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_configuration(parser)
    parser.add_argument("--steps", type=parse_setting, metavar="N", help="environment steps")
    one_or_many = parser.add_mutually_exclusive_group()
    one_or_many.add_argument("--seed", type=parse_setting, metavar="S", help="default: 0")
    one_or_many.add_argument(
        "--seeds",
        type=seeds.parse,
        metavar="LIST",
        help="such as 0-4 or 1,5: a run for each, across the cores",
    )
    parser.add_argument(
        "--population", type=parse_setting, metavar="N", help="train N members that copy and perturb the best"
    )
    parser.add_argument("--out", metavar="DIR", help="the run's folder; default: a new one under runs/")
    parser.add_argument(
        "--tensorboard", action="store_true", default=None, help="also log to DIR/tensorboard"
    )
    arguments.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    from minitensor.processes.launcher import launched
    from minitensor.rl import train
    from minitensor.runs.progress import time_spent

    rank, ranks = launched() if arguments.assignments(args).get("mpi", True) else (0, 1)
    if args.seeds and ranks > 1:
        raise ValueError("--seeds starts its own processes: leave out mpiexec, or give each job one --seed")
    if args.seeds:
        seeds.train_each(args)
        return
    settings = {"progress": True, **arguments.settings_in(args)}
    if args.out is not None:
        settings["out"] = args.out
    if args.config is not None:
        settings["config"] = args.config
    finished = train(args.env, **settings)
    if rank:
        return
    if finished.metrics and "learning_seconds" in finished.metrics[-1]:
        print(f"trained in {time_spent(finished.metrics[-1])}")
    print(f"To score it: minitensor eval {shlex.quote(str(finished.folder))}")
