"""Finding out whether a goal function uses its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

GoalFunction = Callable[[Any, Any, Any], Any]  # (achieved_goal, desired_goal, info)

# Every way in which a function is likely to use an argument first.
_OPERATIONS = ("getattribute", "bool", "eq", "ne", "hash", "str", "len", "iter", "getitem", "sub", "rsub")


def tripwire(uses: set[str]) -> Any:
    """An argument that raises on any use, and notes that in `uses`, since NumPy swallows some errors."""

    def trip(*_: Any) -> NoReturn:
        uses.add("used")
        raise TypeError("this value is not available")

    methods = {f"__{operation}__": trip for operation in _OPERATIONS}
    return type("Tripwire", (), methods)()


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
