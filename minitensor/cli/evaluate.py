"""Score a run's policy on episodes that training never saw."""

from __future__ import annotations

import argparse

from minitensor.backends.selection import set_backend
from minitensor.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser, episodes=100)
    arguments.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    from minitensor.envs import evaluation, make, outcome
    from minitensor.policy.policy import check_fits
    from minitensor.runs.policy_file import load_policy

    count, seed = arguments.seeds_of(args)
    if args.backend is not None:
        set_backend(args.backend)
    policy = load_policy(args.run, compile=args.backend is not None)
    name, env_arguments = arguments.environment_of(args)
    with make.opened(name, env_arguments) as raw:
        env = policy.preprocessing.wrap(raw)
        check_fits(policy, *make.spaces(env))
        played = evaluation.evaluate(env, policy, count, seed)
    mean_return, success = outcome.averages(played)
    print(f"{name}, {count} episodes")
    if success is not None:
        print(f"success {success:.1%}")
    print(f"return {mean_return:.2f}")
    print(f"length {sum(episode.length for episode in played) / count:.1f}")
