"""Film a run's policy, with no display."""

from __future__ import annotations

import argparse
from pathlib import Path

from minitensor.checks import real_number, whole_number
from minitensor.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser, episodes=3)
    arguments.add_opponent(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, help="MP4 or GIF; default: video.mp4 in DIR")
    parser.add_argument("--width", type=int, metavar="PIXELS", help="default: as the environment draws it")
    parser.add_argument(
        "--seconds", type=float, default=30, metavar="S", help="the most of each episode; default: 30"
    )


def run(args: argparse.Namespace) -> None:
    from minitensor.envs import make, rendering
    from minitensor.policy.joined import JoinedPolicy
    from minitensor.policy.stage import staged
    from minitensor.runs.overlay import with_keypoints
    from minitensor.runs.policy_file import load_policy
    from minitensor.runs.video import writer_for

    (count, seed), policy = arguments.seeds_of(args), load_policy(args.run)
    width = args.width and whole_number("--width", args.width, least=2)
    seconds, out = (
        real_number("--seconds", args.seconds, "(0, inf)"),
        args.out or arguments.folder_of(args) / "video.mp4",
    )
    write = writer_for(out)
    name, env_arguments = arguments.environment_of(args)
    vision = policy.vision if isinstance(policy, JoinedPolicy) else None
    if vision is None:  # otherwise the film is of its own cameras
        env_arguments |= {"render_mode": "rgb_array"}
    with make.opened_single(name, env_arguments) as raw:
        env, player = staged(policy, raw, arguments.opponent_of(args))
        rate = env.metadata.get("render_fps") or 30
        frames = rendering.frames(env, player, range(seed, seed + count), round(seconds * rate))
        write(with_keypoints(frames, vision) if vision else frames, rate, width)
    print(f"wrote {out}")
