"""The dtypes of a map function: that of its result, and that in which it is computed."""

from __future__ import annotations

import functools

import numpy as np

from minitensor.backends import dtypes, ops
from minitensor.backends.dtypes import BOOL, FLOAT64, INT64, DType

NUMBER_KINDS = frozenset(("bool", "int", "float"))


@functools.cache
def map_dtypes(function: str, kinds: tuple[str, ...]) -> tuple[DType, DType]:
    """The result and arithmetic dtypes, given each operand's dtype character or a number's type name."""
    if function == "where":
        kinds = kinds[1:]  # the condition does not affect the dtype
    typed = [np.dtype(kind) for kind in kinds if kind not in NUMBER_KINDS]
    common = functools.reduce(dtypes.promote, typed, BOOL) if typed or function == "where" else FLOAT64
    if common.kind != "f" and "float" in kinds:
        common = dtypes.FLOAT32
    elif common == BOOL and "int" in kinds:
        common = INT64
    if function in ops.BITWISE and common.kind == "f":
        raise TypeError(f"&, |, ^ and ~ need boolean or integer tensors, got {common}")
    if function in ("negative", "subtract") and common == BOOL:
        raise TypeError("cannot negate or subtract boolean tensors: use ~ or ^, or astype('float32')")
    result = common
    if function in ops.COMPARISONS:
        result = BOOL
    elif function in ops.FLOAT_ONLY and common.kind != "f" and function not in ("power", "floor"):
        result = dtypes.FLOAT32
    in_floats = common.kind == "f" or function in ops.FLOAT_ONLY
    has_integers = any(dtype.kind == "i" for dtype in typed)  # float32 would round a large one
    if in_floats and (has_integers or common.kind != "f"):
        return result, FLOAT64
    return result, common
