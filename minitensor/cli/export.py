"""Write a run's policy as an ONNX model or a C header, with normalisation and action scaling inside."""

from __future__ import annotations

import argparse
import contextlib
import warnings
from pathlib import Path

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
    arguments.add_run(parser, episodes=100)


def run(args: argparse.Namespace) -> None:
    from minitensor.policy.export import c_header, onnx_model
    from minitensor.policy.export.model import identifier
    from minitensor.policy.export.standalone import with_int8_weights
    from minitensor.policy.export.weights import weight_bytes
    from minitensor.policy.policy import check_fits
    from minitensor.runs.policy_file import load_policy
    from minitensor.runs.progress import scores
    from minitensor.runs.settings_file import read_settings

    policy, env_name = load_policy(args.run), ""
    for wrapper, scaled in policy.statistics_wrappers.items():
        from minitensor.envs.wrappers import statistics_warning

        warnings.warn(statistics_warning(wrapper, scaled), stacklevel=1)
    out = args.out or arguments.folder_of(args) / f"policy{_SUFFIXES[args.format]}"
    if out.suffix in (".safetensors", ".toml", ".csv"):
        raise ValueError(f"{out} is named like one of a run's own files: end it in {_SUFFIXES[args.format]}")
    with contextlib.suppress(OSError, ValueError):  # it is only for a comment
        env_name = args.env or str(read_settings(arguments.folder_of(args)).get("env_id", ""))
    render = (onnx_model if args.format == "onnx" else c_header).render
    kinds = ["float32", "int8"] if args.int8 else ["float32"]
    name = identifier(out.stem, "policy")
    contents = {kind: render(policy, name, env_name, int8=kind == "int8") for kind in kinds}

    results = dict.fromkeys(kinds, "")
    if args.int8 and args.episodes:
        from minitensor.envs import evaluation, make, outcome

        with make.opened(*arguments.environment_of(args)) as raw:
            env = policy.preprocessing.wrap(raw)
            check_fits(policy, *make.spaces(env))
            for kind, actor in zip(results, (policy, with_int8_weights(policy)), strict=True):
                played = evaluation.evaluate(env, actor, *arguments.seeds_of(args))
                results[kind] = f"  {scores(*outcome.averages(played))} over {len(played)} episodes"
    state.write_atomically(out, lambda draft: draft.write_bytes(contents["int8" if args.int8 else "float32"]))
    for kind in kinds:
        weights = weight_bytes(policy.trace, int8=kind == "int8")
        sizes = f"weights {weights:,} bytes  file {len(contents[kind]):,} bytes"
        print(f"{kind}: {sizes}{results[kind]}")
    print(f"wrote {out}")
