"""A vision and a controller as one policy, from a camera's image to the action."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minitensor import state
from minitensor.backends import selection
from minitensor.functions import concat
from minitensor.policy import batching
from minitensor.policy.keypoints import KEYPOINTS, OFFSETS, controller_inputs
from minitensor.policy.policy import Inputs, Policy
from minitensor.policy.vision import Vision
from minitensor.spaces.leaves import Leaf
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

_CAMERA_IMAGE = {"channels_last": True, "is_bytes": True, "scale": 1 / 255}


def _keypoint_leaves(controller: Policy) -> list[Leaf]:
    return [leaf for leaf in controller.observations.leaves if leaf.path[:-1] == [KEYPOINTS]]


def _names_for(controller: Policy) -> list[str]:
    return sorted(str(leaf.path[1]) for leaf in _keypoint_leaves(controller))


def _check_halves(vision: Vision, controller: Policy) -> None:
    """A controller takes each keypoint under its name, so it works with any vision that finds those."""
    leaves = _keypoint_leaves(controller)
    if not leaves or controller.observations.images:
        takes = controller.observations.summary()
        raise ValueError(f"a controller takes keypoints and no images, and this policy takes {takes}")
    if missing := [name for name in _names_for(controller) if name not in vision.keypoints]:
        raise ValueError(
            f"the controller needs the keypoints {missing}, and the vision finds {vision.keypoints}"
        )
    if (views := leaves[0].width // 2) != vision.views:
        raise ValueError(
            f"the controller was trained with {views} cameras, and the vision with {vision.views}"
        )


class JoinedPolicy(Policy):
    """Its file keeps the two halves apart, so that either can be taken out again."""

    def __init__(self, vision: Vision, controller: Policy, compile: bool = False) -> None:
        _check_halves(vision, controller)
        self.vision = vision
        self.controller = controller
        views = [vision.views] if vision.views > 1 else []
        image = Leaf(["image"], [*views, *vision.size, 3], "uint8", [], [], _CAMERA_IMAGE)
        readings = [
            leaf for leaf in controller.observations.leaves if leaf.path[0] not in (KEYPOINTS, OFFSETS)
        ]
        # In the order of a Gymnasium Dict, which sorts its keys.
        self.observations = Observations(sorted([image, *readings], key=lambda leaf: str(leaf.path[0])))
        with selection.using(selection.named("numpy")):
            traced = Policy.traced_with_state(
                self.observations, controller.actions, controller.state_size, self._act
            )
        super().__init__(self.observations, controller.actions, traced.trace, compile)
        self.uses_masks = controller.uses_masks

    def _act(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        vision = self.vision
        images = inputs.pixels.reshape(vision.views, 3, *vision.size)
        keypoints = vision.locate(images)  # (views, keypoints, 2)
        found = controller_inputs(
            {name: keypoints[:, vision.keypoints.index(name)] for name in _names_for(self.controller)}
        )
        own_columns = self.observations.columns_by_path()
        parts = []
        for leaf in self.controller.observations.leaves:
            if leaf.path[0] in (KEYPOINTS, OFFSETS):
                parts.append(leaf.part_of(found).reshape(1, -1))
            else:
                parts.append(inputs.vectors[:, own_columns[tuple(leaf.path)]])
        seen = Inputs(concat(parts, axis=1), None, inputs.mask, inputs.state)
        action, *next_state = batching.run(self.controller.trace, *seen.filled())
        return action, next_state[0] if next_state else inputs.state

    def describe(self) -> tuple[dict[str, Any], state.StateDict]:
        description = {}
        arrays: state.StateDict = {}
        for name, half in (("vision", self.vision), ("controller", self.controller)):
            description[name], constants = half.describe()
            arrays |= state.prefixed(name, constants)
        return description, arrays

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], arrays: state.StateDict, compile: bool = False
    ) -> JoinedPolicy:
        vision = Vision.from_description(description["vision"], state.under("vision", arrays))
        controller = Policy.from_description(description["controller"], state.under("controller", arrays))
        return cls(vision, controller, compile)
