"""How keypoints reach a controller, alike in its training and in a joined policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

KEYPOINTS = "keypoints"
OFFSETS = "offsets"


def controller_inputs(keypoints: Mapping[str, Any]) -> dict[str, Any]:
    """Each keypoint by its name, and under ["offsets"][a][b], the step from each one to each later one.

    A moved camera shifts every keypoint, and hardly changes the offsets. They are arrays or tensors.
    """
    names = list(keypoints)
    inputs: dict[str, Any] = {KEYPOINTS: dict(keypoints)}
    for at, start in enumerate(names[:-1]):
        offsets = {end: keypoints[end] - keypoints[start] for end in names[at + 1 :]}
        inputs.setdefault(OFFSETS, {})[start] = offsets
    return inputs
