"""Write a run's policy as an ONNX model or a C header, with normalisation and action scaling inside."""

from __future__ import annotations

import argparse
import contextlib
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

from minitensor import state
from minitensor.cli import arguments

_SUFFIXES = {"onnx": ".onnx", "c": ".h"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=_SUFFIXES, required=True)
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: policy.onnx or policy.h in DIR")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantise the weights, and score --episodes before and after (0: do not)",
    )
    parser.add_argument(
        "--agent", metavar="NAME", help="of a PettingZoo run; default: a file for each of its policies"
    )
    arguments.add_run(parser, episodes=100)


def run(args: argparse.Namespace) -> None:
    from minitensor.policy.team import TeamPolicy
    from minitensor.runs.policy_file import load_policy

    policy = load_policy(args.run)
    for wrapper, scaled in policy.statistics_wrappers.items():
        from minitensor.envs.wrappers import statistics_warning

        warnings.warn(statistics_warning(wrapper, scaled), stacklevel=1)
    out = args.out or arguments.folder_of(args) / f"policy{_SUFFIXES[args.format]}"
    if out.suffix in (".safetensors", ".toml", ".csv"):
        raise ValueError(f"{out} is named like one of a run's own files: end it in {_SUFFIXES[args.format]}")

    policies = {out: policy}
    if isinstance(policy, TeamPolicy):
        policies = _files_of_team(policy, out, args.agent)
    elif args.agent is not None:
        raise ValueError(f"{args.run} was trained for a single agent: leave out --agent")
    results = _scores(args, policy) if args.int8 and args.episodes else {}
    for path, own in policies.items():
        _write(args, own, path, results)


def _files_of_team(team: Any, out: Path, agent: str | None) -> dict[Path, Any]:
    """With several policies, each file is named after the first agent that uses it."""
    if agent is not None or len(team.roles) == 1:
        return {out: team.of(team.agents[0] if agent is None else agent)}
    return {out.with_stem(f"{out.stem}_{quote(agents[0], safe='')}"): policy for agents, policy in team.roles}


def _scores(args: argparse.Namespace, policy: Any) -> dict[str, str]:
    """With float32 weights, and with int8 ones."""
    from minitensor.envs import evaluation, make, outcome
    from minitensor.policy.export.standalone import with_int8_weights
    from minitensor.policy.stage import staged
    from minitensor.runs.progress import scores

    results = {}
    with make.opened(*arguments.environment_of(args)) as raw:
        for kind, actor in (("float32", policy), ("int8", with_int8_weights(policy))):
            env, player = staged(actor, raw)
            played = evaluation.evaluate(env, player, *arguments.seeds_of(args))
            results[kind] = f"  {scores(*outcome.averages(played))} over {len(played)} episodes"
    return results


def _write(args: argparse.Namespace, policy: Any, out: Path, results: dict[str, str]) -> None:
    from minitensor.policy.export import c_header, onnx_model
    from minitensor.policy.export.model import identifier
    from minitensor.policy.export.weights import weight_bytes
    from minitensor.runs.settings_file import read_settings

    env_name = ""
    with contextlib.suppress(OSError, ValueError):  # it is only for a comment
        env_name = args.env or str(read_settings(arguments.folder_of(args)).get("env_id", ""))
    render = (onnx_model if args.format == "onnx" else c_header).render
    kinds = ["float32", "int8"] if args.int8 else ["float32"]
    name = identifier(out.stem, "policy")
    contents = {kind: render(policy, name, env_name, int8=kind == "int8") for kind in kinds}
    state.write_atomically(out, lambda draft: draft.write_bytes(contents[kinds[-1]]))
    for kind in kinds:
        weights = weight_bytes(policy.trace, int8=kind == "int8")
        sizes = f"weights {weights:,} bytes  file {len(contents[kind]):,} bytes"
        print(f"{kind}: {sizes}{results.get(kind, '')}")
    print(f"wrote {out}")
