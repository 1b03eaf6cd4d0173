"""Opening a saved policy."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.nn.layer import Layer
from minitensor.policy.joined import JoinedPolicy
from minitensor.policy.policy import Policy
from minitensor.policy.team import TeamPolicy
from minitensor.runs import migrations
from minitensor.runs.folder import POLICY_FILE
from minitensor.runs.policy_format_1 import CustomLayerError


def _kind_of(description: Mapping[str, Any]) -> type[Policy]:
    if "roles" in description:
        return TeamPolicy
    return JoinedPolicy if "vision" in description else Policy


def load_policy(path: state.PathLike, *, compile: bool = False, actor: Layer | None = None) -> Policy:
    """Read the policy in a run's folder, or a policy file. It needs no environment, and no layer's class.

    It runs in plain NumPy, or with `compile=True` as a captured step on the current backend. Only a file of
    format 1 with custom layers needs `actor`: a network of the same structure, of which it fills a copy.
    """
    file = Path(path, POLICY_FILE) if Path(path).is_dir() else Path(path)
    arrays, header = state.read_file(file)
    if "vision" in header:
        raise ValueError(f"{file} holds a vision, which is half of a policy: give it to vision.join")
    if "policy" not in header:
        raise ValueError(f"{file} holds tensors but no policy: read it with load()")
    try:
        arrays, migrated = migrations.policy(arrays, header, actor)
        return _kind_of(migrated["policy"]).from_description(migrated["policy"], arrays, compile)
    except CustomLayerError as error:
        raise ValueError(
            f"the policy in {file} has format 1, and uses the custom layer {error}: pass a network of "
            "the same structure, as load_policy(path, actor=network). Once saved again, it will need none"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        uses_actor = actor is not None and header.get("format") == 1
        cause = "does not fit the given actor" if uses_actor else "is damaged"
        raise ValueError(f"the policy in {file} {cause}: {error!r}") from None
