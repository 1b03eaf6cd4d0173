"""Joining a vision and a controller into one policy."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.policy.joined import JoinedPolicy
from minitensor.policy.policy import Policy
from minitensor.policy.vision import Vision
from minitensor.rl.training import Run
from minitensor.runs.folder import POLICY_FILE, SETTINGS_FILE
from minitensor.runs.policy_file import load_policy
from minitensor.runs.settings_file import write_settings


def _vision_in(source: Any) -> Vision:
    if isinstance(source, str | os.PathLike):
        is_policy = Path(source).is_dir() or "policy" in state.read_file(source)[1]
        source = load_policy(source) if is_policy else Vision.load(source)
    if isinstance(source, JoinedPolicy):
        return source.vision
    if not isinstance(source, Vision):
        raise TypeError(f"join takes a vision first, or a joined policy; got a {type(source).__name__}")
    return source


def _controller_in(source: Any) -> Policy:
    if isinstance(source, str | os.PathLike):
        source = load_policy(source)
    if isinstance(source, Run):
        source = source.policy
    if isinstance(source, JoinedPolicy):
        return source.controller
    if not isinstance(source, Policy):
        raise TypeError(f"join takes a controller second, or a joined policy; got a {type(source).__name__}")
    return source


def join(
    vision: Vision | Policy | state.PathLike,
    controller: Run | Policy | state.PathLike,
    out: state.PathLike | None = None,
) -> JoinedPolicy:
    """One policy, from a `CameraEnv`'s observation to the action, with attributes `vision` and `controller`.

    Each half may be given by its path, or by a joined policy to take it from. With `out`, the policy is also
    saved in that folder, for `minitensor eval`, `video` and `export`.
    """
    policy = JoinedPolicy(_vision_in(vision), _controller_in(controller))
    if out is not None:
        folder = Path(out)
        if any((folder / name).exists() for name in (POLICY_FILE, SETTINGS_FILE)):
            raise FileExistsError(
                f"{out} already holds a run: choose another folder, so that nothing is overwritten"
            )
        folder.mkdir(parents=True, exist_ok=True)
        policy.save(folder / POLICY_FILE)
        write_settings(folder, {"env_id": policy.vision.env_name})
    return policy
