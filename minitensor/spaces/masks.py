"""Action masks as people give them, as rows of 0s and 1s."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.spaces.observations import Observations


def mask_rows(mask: Any, count: int, width: int) -> Array:
    """(count, width) in float32. A tuple or a dict has a mask for each element, as Gymnasium's do."""
    if not width:
        raise ValueError("a mask was given, and only discrete actions can be masked")
    try:
        flags = _joined(mask, count)
    except (TypeError, ValueError):
        flags = np.empty(0)
    if flags.shape != (count, width) or not ((flags == 0) | (flags == 1)).all():
        batch = f" in each of {count} rows" if count > 1 else ""
        raise ValueError(
            f"an action mask must have a 0 or a 1 for each of {width} choices{batch}, got {mask!r}"
        )
    return flags


def _joined(mask: Any, count: int) -> Array:
    if isinstance(mask, dict):
        mask = tuple(part for part in mask.values() if part is not None)
    is_ragged_list = isinstance(mask, list) and count == 1 and any(map(np.ndim, mask))
    if isinstance(mask, tuple) or is_ragged_list:
        return np.concatenate([_joined(part, count) for part in mask if part is not None], axis=1)
    return np.asarray(mask, np.float32).reshape(count, -1)


def given_or_own(mask: Any, observation: Any, layout: Observations, count: int, width: int) -> Array | None:
    """The mask that was given, or else the one in the observation, or else None."""
    if mask is not None:
        return mask_rows(mask, count, width)
    if width and layout.own_mask_width == width:
        return layout.own_mask(observation).astype(np.float32)
    return None
