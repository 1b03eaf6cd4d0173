"""Reading the trained networks that a new run starts from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.policy.policy import Networks, Policy
from minitensor.runs import migrations
from minitensor.runs.folder import CHECKPOINT_FILE, POLICY_FILE
from minitensor.runs.policy_file import load_policy


def read_networks(source: Any) -> Networks:
    """From a run's folder, or from a policy or a policy file that carries them."""
    if not isinstance(source, Policy | str | os.PathLike):
        raise TypeError(
            f"init must be a run's folder, a policy file or a Policy, got a {type(source).__name__}"
        )
    if isinstance(source, Policy):
        policy = source
    else:
        path = Path(source)
        checkpoint = path if path.name == CHECKPOINT_FILE else path / CHECKPOINT_FILE
        if checkpoint.is_file():
            return _in_checkpoint(checkpoint)
        if path.suffix == ".zip":
            raise ValueError(f"init cannot read {path}: convert a Stable-Baselines3 model with rl.from_sb3")
        if inner := sorted(path.glob(f"*/{CHECKPOINT_FILE}")):
            raise ValueError(f"{path} holds several runs: give init one of them, such as {inner[0].parent}")
        if not (path.is_file() or (path / POLICY_FILE).is_file()):
            raise FileNotFoundError(f"init must be a run's folder or a policy file, and {path} is neither")
        policy = load_policy(path)
    if policy.networks is None:
        name = "this Policy" if policy is source else source
        raise ValueError(
            f"{name} holds only what the policy computes, which cannot be trained. Give init the run's "
            f"folder with its {CHECKPOINT_FILE}, or its best.safetensors"
        )
    return policy.networks


def _in_checkpoint(path: Path) -> Networks:
    arrays, header = state.read_file(path)
    try:
        arrays, header = migrations.checkpoint(arrays, header, path.parent)
        run = header["checkpoint"]
        settings = migrations.VALUES_BEFORE_THEY_EXISTED | run["settings"]
        return Networks(settings, run["spaces"], state.under("agent", arrays))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error!r}") from None
