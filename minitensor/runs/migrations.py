"""Bringing the files of earlier releases up to today's format. Formats change only through this module.

To change a format, raise `state.FORMAT_VERSION` once for the release, and add a step to the function for that
kind of file. Each step goes from one version to the next, in memory. The rest of the package then sees only
today's format.

| Version | Change |
| --- | --- |
| 1 | the first release |
| 2 | a policy holds ops, not layers; a checkpoint describes its spaces and its environment's spec |
| | a checkpoint holds steps as a table for each dtype, and the settings that were retuned |
| | settings.toml lists the networks that were given in Python |
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.nn.layer import Layer
from minitensor.processes.plain_data import to_bytes
from minitensor.runs import policy_format_1
from minitensor.runs.folder import CHECKPOINT_FILE, POLICY_FILE
from minitensor.spaces.schema import OUTCOME, Schema, Steps

Header = dict[str, Any]

# A run that was saved before a setting existed takes that setting's default. If the default is not how such
# runs behaved, give the value that is here.
VALUES_BEFORE_THEY_EXISTED: dict[str, Any] = {"images": "off", "masks": "off"}

_SETTINGS_OF_FORMAT_1 = """
    act_on_cpu acting_polyak action_penalty activation actor_every actor_lr batch_size batches_per_draw
    buffer_size cg_steps checkpoint_every clip_range clip_targets cloning_weight critic_embedding critic_lr
    damping decay_steps demo_fraction distributional double dueling entropy_bonus envs epochs eval_episodes
    eval_every exploration_steps gae_lambda gamma her her_fraction hidden huber initial_std input_clip
    layer_norm log_epsilon log_every lr max_grad_norm max_kl min_std n_step noise noisy normalize_advantages
    normalize_inputs policy_lag polyak predictors prioritized priority_alpha priority_beta q_filter
    quantiles queue_size random_actions random_steps relative_goal rho_clip rollout scale_rewards seed
    slices steps target_entropy target_every target_noise target_noise_clip temperature temperature_lr
    tensorboard trace_clip trainers tune_every unroll update_every updates_per_step weight_noise
    worker_timeout
"""


def checkpoint(arrays: state.StateDict, header: Header, folder: Path) -> tuple[state.StateDict, Header]:
    """The arrays and header of the checkpoint in `folder`, in today's format."""
    version = header["format"]
    run = dict(header["checkpoint"])
    run["settings"] = settings(run["settings"], version)
    if version < 2:
        run["spaces"] = _spaces_of_policy(folder / POLICY_FILE)
        run["spec"] = None
    return arrays, header | {"checkpoint": run}


# Format 1's names, and today's. Those in the first list held steps, as rows of one float32 table.
_STEPS_OF_FORMAT_1 = {
    "replay.table": "replay.steps",
    "rollout": "rollout",
    "history": "history",
    "feed.rows": "collector.current",
    "feed.current.rows": "collector.current",
    "feed.ahead.rows": "collector.ahead",
}
_NAMES_OF_FORMAT_1 = {
    "feed.places": "collector.positions",
    "feed.": "collector.",
    "work.inputs": "work.observation",
    "work.next_inputs": "work.next_observation",
    "work.cpu_copy.": "cpu_actor.",
}


def run_state(arrays: state.StateDict, version: int, schema: Schema) -> state.StateDict:
    """A checkpoint's arrays in today's format. `schema` is that of the agent which goes on from them."""
    if version >= 2:
        return arrays
    migrated: state.StateDict = {}
    for full_name, array in arrays.items():
        name = re.sub(r"^rank\.\d+\.", "", full_name)
        rank = full_name.removesuffix(name)
        if name in _STEPS_OF_FORMAT_1:
            tables = _steps_from_rows(array, schema).tables if array.ndim > 1 else {}
            migrated |= state.prefixed(rank + _STEPS_OF_FORMAT_1[name], tables)
            continue
        old = next((old for old in _NAMES_OF_FORMAT_1 if name.startswith(old)), "")
        migrated[rank + _NAMES_OF_FORMAT_1.get(old, "") + name.removeprefix(old)] = array
        if name == "loop.step":
            migrated[f"{rank}loop.updates"] = arrays["agent.updates"]
    return migrated | {"loop.retuned": to_bytes({})}


def _steps_from_rows(rows: Array, schema: Schema) -> Steps:
    """A row held these fields, in this order. IMPALA's history had log μ after them."""
    steps = schema.allocate(*rows.shape[:-1], make=lambda shape, dtype: np.full(shape, np.nan, dtype))
    start = 0
    for name in ("observation", "next_observation", "action", *OUTCOME, *schema.extras):
        width = math.prod(schema.fields[name].shape)
        if start < rows.shape[-1]:
            steps.together([name])[...] = rows[..., start : start + width]
        start += width
    if "exact_goals" in schema.fields:
        steps["exact_goals"] = steps["next_observation"][..., schema.observations.desired.start :]
    return steps


def _spaces_of_policy(path: Path) -> dict[str, Any] | None:
    """None if the policy is missing or damaged, since a run can resume without it."""
    try:
        description = state.read_header(path)["policy"]
        return {"observations": description["observations"], "actions": description["actions"]}
    except (OSError, ValueError, KeyError):
        return None


def policy(arrays: state.StateDict, header: Header, actor: Layer | None) -> tuple[state.StateDict, Header]:
    """The arrays and header of a policy file, in today's format. Format 1 needs `actor` for custom layers."""
    description = header["policy"]
    if header["format"] < 2:
        description, arrays = policy_format_1.rebuilt(arrays, description, actor).describe()
    return arrays, header | {"policy": description}


def settings(saved: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Saved settings under today's names and meanings. None has changed since format 1."""
    return dict(saved)


def custom_networks(folder: Path) -> list[str]:
    """Format 1 did not say if the actor was the user's own, but its layers in the policy file tell."""
    try:
        saved = state.read_header(folder / CHECKPOINT_FILE)["checkpoint"]["settings"]
        header = state.read_header(folder / POLICY_FILE)
        if header["format"] != 1 or "dueling" in saved:  # DQN and Rainbow have no actor
            return []
        layers = header["policy"]["actor"].get("layers", [])
        hidden = [layer for layer in layers if layer["layer"] == "Linear"][:-1]
        is_usual = bool(layers) and [layer["out_features"] for layer in hidden] == saved["hidden"]
        is_usual = is_usual and all(layer["layer"] != "custom" for layer in layers)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
    return [] if is_usual else ["actor"]


def lacking_settings(saved: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """For each of today's settings that is newer than a saved run, the value that keeps its behaviour."""
    return {
        name: VALUES_BEFORE_THEY_EXISTED.get(name, default)
        for name, default in defaults.items()
        if name not in saved
    }


def was_in_first_release(setting: str) -> bool:
    """If a settings.toml lacks such a setting, someone deleted it, and it is left to the preset."""
    return setting in _SETTINGS_OF_FORMAT_1.split()
