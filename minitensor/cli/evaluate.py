"""Score a run's policy on episodes that training never saw, or compare folders of runs."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

from minitensor.backends.selection import set_backend
from minitensor.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser, episodes=100)
    parser.add_argument("others", metavar="DIR", nargs="*", help="more runs or folders of runs, to compare")
    arguments.add_opponent(parser)
    arguments.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    from minitensor.envs import outcome

    count, _ = arguments.seeds_of(args)
    if args.backend is not None:
        set_backend(args.backend)
    if args.others or _holds_other_runs(Path(args.run)):
        _compare(args)
        return
    name, played, by_agent = _play(args)
    mean_return, success = outcome.averages(played)
    print(f"{name}, {count} episodes")
    if success is not None:
        print(f"success {success:.1%}")
    print(f"return {mean_return:.2f}")
    for agent, returns in by_agent.items():
        if returns:
            print(f"  of {agent} {sum(returns) / len(returns):.2f}")
    print(f"length {sum(episode.length for episode in played) / count:.1f}")


def _holds_other_runs(folder: Path) -> bool:
    from minitensor.runs.folder import POLICY_FILE

    return folder.is_dir() and not (folder / POLICY_FILE).exists() and any(folder.rglob(POLICY_FILE))


def _play(args: argparse.Namespace) -> tuple[str, list[Any], dict[str, list[float]]]:
    """The environment's name, the episodes of the policy in `args.run`, and any team's returns by agent."""
    from minitensor.envs import evaluation, make, masks
    from minitensor.envs.duel import SIDES
    from minitensor.envs.game import KeepReturns, game_in
    from minitensor.policy.stage import staged
    from minitensor.runs.policy_file import load_policy

    policy = load_policy(args.run, compile=args.backend is not None)
    name, env_arguments = arguments.environment_of(args)
    with make.opened(name, env_arguments) as raw:
        env, player = staged(policy, raw, arguments.opponent_of(args))
        by_agent = {}
        if (game := game_in(env)) and SIDES not in env.observation_space.spaces:
            env = KeepReturns(env, game)
            by_agent = env.returns
        played = evaluation.evaluate(env, player, *arguments.seeds_of(args))
        # Looking for masks resets the environment, so it comes after the episodes.
        if player is policy and not policy.uses_masks and masks.has_masks(env):
            warnings.warn(
                f"{name} gives action masks, but the policy was trained without, and plays so", stacklevel=1
            )
        return name, played, by_agent


def _compare(args: argparse.Namespace) -> None:
    """Every run plays the same episodes. Each environment gets tables of its own."""
    from minitensor.envs import outcome
    from minitensor.runs import comparison
    from minitensor.runs.folder import POLICY_FILE

    comparison.scipy_stats()  # so that it is not found missing after all the episodes
    results: dict[str, dict[str, list[Any]]] = {}  # by environment and group: each run's return and success
    for group in arguments.groups_in([Path(folder) for folder in (args.run, *args.others)]):
        for folder in group.folders:
            if not (folder / POLICY_FILE).exists():
                warnings.warn(f"{folder} has no policy yet, and is left out", stacklevel=1)
                continue
            own = argparse.Namespace(**vars(args) | {"run": folder})
            name, played, _ = _play(own)
            if env_arguments := arguments.environment_of(own)[1]:
                name += f" with {dict(sorted(env_arguments.items()))}"
            results.setdefault(name, {}).setdefault(group.label, []).append(outcome.averages(played))
    for number, (name, groups) in enumerate(results.items()):
        if number:
            print()
        print(f"{name}, {args.episodes} episodes for each run")
        for at, (title, style) in enumerate([("return", ".2f"), ("success", ".1%")]):
            scores = {label: [averages[at] for averages in runs] for label, runs in groups.items()}
            if any(score is not None for runs in scores.values() for score in runs):
                # Some environments report success only when it happens.
                scores = {label: [score or 0.0 for score in runs] for label, runs in scores.items()}
                print(f"\n{comparison.table(title, scores, style)}")
