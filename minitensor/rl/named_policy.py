"""Finding the policy that a user names: a saved one, or a function in their code."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minitensor.envs import make
from minitensor.runs.policy_file import load_policy


def is_script(name: str) -> bool:
    """Whether it is "module:function", and not the path of a saved policy."""
    return ":" in name and not Path(name).exists()


def _imported(name: str) -> Any:
    module, _, member = name.partition(":")
    make.check_is_module(module, member)
    try:
        return getattr(importlib.import_module(module), member)
    except (ModuleNotFoundError, AttributeError) as error:
        raise ValueError(f"cannot import the policy {name!r}: {error}") from None


def policy_named(source: Any) -> Callable[..., Any]:
    """From a run's folder, a policy file, "module:function", a function, or a class to make one of."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = _imported(name) if is_script(name) else load_policy(name)
    policy: Callable[..., Any] = source() if isinstance(source, type) else source
    if not callable(policy):
        raise TypeError(
            'a teacher is a saved policy, "module:function", or a function from an observation to an action; '
            f"got {source!r}"
        )
    return policy


def name_of(teacher: Any) -> str:
    """What `policy_named` takes to find it again, or ""."""
    return os.fspath(teacher) if isinstance(teacher, os.PathLike) else make.name_of(teacher)
