"""Finding out whether a goal function uses its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

GoalFunction = Callable[[Any, Any, Any], Any]  # (achieved_goal, desired_goal, info)


def tripwire(uses: set[str]) -> Any:
    """An argument that raises on any use, and notes it, since NumPy swallows some errors."""

    def trip(*_: Any) -> NoReturn:
        uses.add("used")
        raise TypeError("this value is not available")

    hooks = ("getattribute", "bool", "eq", "ne", "hash", "str", "len", "iter", "getitem", "sub", "rsub")
    return type("Tripwire", (), {f"__{hook}__": trip for hook in hooks})()


def reads_arguments(function: GoalFunction) -> bool:
    """False for one like Fetch's `compute_terminated`, whose answer cannot depend on the goal."""
    uses: set[str] = set()
    try:
        answer = function(tripwire(uses), tripwire(uses), tripwire(uses))
    except NotImplementedError:
        return False
    except Exception:
        return True
    return bool(uses) or not isinstance(answer, bool | int | np.bool_ | None)
