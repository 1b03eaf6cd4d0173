"""Find what is wrong with an environment, and say how to mend it."""

from __future__ import annotations

import argparse

from minitensor.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Id or module:function")
    arguments.add_env_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from minitensor.envs import make
    from minitensor.rl.env_checks import findings

    problems = 0
    with make.opened(args.env, arguments.env_arguments(args)) as env, make.one_copy(env) as single:
        if make.is_vector(single):
            raise TypeError(f"{args.env} is a batch of environments, and this needs a single one")
        for finding in findings(single, env):
            print(f"{finding.level}: {finding.text}", flush=True)
            if finding.level == "problem":
                problems += 1
    if problems:
        noun = "problem" if problems == 1 else "problems"
        raise ValueError(f"{args.env} has {problems} {noun} to mend")
    print(f"{args.env} is ready to train on")
