"""Resizing, greying and stacking the images of an observation. A policy carries this, without Gymnasium."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import unknown, whole_number
from minitensor.spaces.images import IMAGE_RULES, image_format

_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue, in ITU-R BT.601
_MOST_PIXELS = 2**24  # in a stack


@dataclass(frozen=True)
class Preprocessing:
    """What is done to every image in an observation. It is false if nothing is."""

    image_size: tuple[int, ...] = ()
    grayscale: bool = False
    frame_stack: int = 1
    images: str = "auto"  # the rule that finds the images, and their channels

    def __post_init__(self) -> None:
        sides = tuple(whole_number("image_size", side) for side in self.image_size)
        if len(sides) > 2:
            raise ValueError(f"image_size must be one side, or [height, width]; got {list(sides)}")
        object.__setattr__(self, "image_size", sides * 2 if len(sides) == 1 else sides)
        whole_number("frame_stack", self.frame_stack)
        if self.images not in IMAGE_RULES:
            raise unknown("value for images:", self.images, IMAGE_RULES)

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Preprocessing:
        """From those of a run's settings that concern it."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def __bool__(self) -> bool:
        return bool(self.image_size) or self.grayscale or self.frame_stack > 1

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    def wrap(self, env: Any) -> Any:
        """A Gymnasium environment whose observations are preprocessed, or `env` if there is nothing to do."""
        if not self:
            return env
        from minitensor.envs.preprocessed import preprocessed

        return preprocessed(env, self)

    def for_space(self, raw_space: Any) -> Callable[..., Any]:
        """For frames that come from no environment: a function of (raw observation, its previous result).

        Leave out the previous result at an episode's first step.
        """
        from minitensor.envs.preprocessed import ObservationSteps

        return ObservationSteps(raw_space, self)


def _area_weights(old: int, new: int) -> Array:
    """(new, old): the share of each new pixel that each old pixel covers."""
    edges = np.linspace(0, old, new + 1)[:, None]
    starts = np.arange(old)
    overlap = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    weights: Array = (overlap.clip(min=0) * new / old).astype(np.float32)
    return weights


class ImageSteps:
    """Preprocessing for one Box. An image keeps its dtype and layout, and a stack is a new first axis."""

    def __init__(self, box: Any, preprocessing: Preprocessing, channels_last: bool) -> None:
        self._raw_shape = box.shape
        self.dtype = box.dtype
        self.low = box.low.min()
        self.high = box.high.max()
        self._channels_last = channels_last
        self._stack = preprocessing.frame_stack
        if self._stack > 1 and len(box.shape) == 4:
            raise ValueError(f"frame_stack={self._stack}, but images of shape {box.shape} are stacks already")

        *leading, height, width = self._planes(np.empty(box.shape, bool)).shape
        channels = leading[-1] if leading else 1
        self._makes_grey = preprocessing.grayscale and channels != 1
        if self._makes_grey:
            if channels not in (3, 4):
                raise ValueError(f"grayscale needs RGB or RGBA images, and these have {channels} channels")
            leading[-1] = 1

        size = preprocessing.image_size or (height, width)
        if self._stack * math.prod([*leading, *size]) > _MOST_PIXELS:
            raise ValueError(
                f"{self._stack} frames of {size[0]}×{size[1]} are too large for one observation: "
                "lower image_size or frame_stack"
            )
        self._resizes = size != (height, width)
        self._row_weights = _area_weights(height, size[0])
        self._column_weights = _area_weights(width, size[1]).T
        self.shape = self.start(np.zeros(box.shape, box.dtype)).shape

    @classmethod
    def of(cls, box: Any, preprocessing: Preprocessing) -> ImageSteps | None:
        """None for a Box that is not an image."""
        layout = image_format(box, preprocessing.images)
        return None if layout is None else cls(box, preprocessing, layout["channels_last"])

    def _planes(self, image: Array) -> Array:
        return np.moveaxis(image, -1, -3) if self._channels_last else image

    def _frame(self, raw: Any) -> Array:
        image = np.asarray(raw)
        if image.shape != self._raw_shape:
            raise ValueError(f"an image has shape {image.shape}, and its space has {self._raw_shape}")
        if not np.can_cast(image.dtype, self.dtype, "same_kind") and (image != np.rint(image)).any():
            raise ValueError(f"an image holds {image.dtype} fractions, and its space has {self.dtype}")
        if not (self._makes_grey or self._resizes):
            return image.astype(self.dtype)

        planes = self._planes(image).astype(np.float32, order="C")  # (..., channels, height, width)
        if self._makes_grey:
            planes = np.einsum("c,...chw->...hw", _LUMINANCE, planes[..., :3, :, :])[..., None, :, :]
        if self._resizes:
            planes = self._row_weights @ planes @ self._column_weights
        if self.dtype.kind != "f":
            planes = np.rint(planes)
        frame = np.moveaxis(planes, -3, -1) if self._channels_last else planes
        result: Array = frame.clip(self.low, self.high).astype(self.dtype, order="C")
        return result

    def start(self, raw: Any) -> Array:
        """An episode's first observation, in which its first frame fills the stack."""
        frame = self._frame(raw)
        return np.stack([frame] * self._stack) if self._stack > 1 else frame

    def advance(self, previous: Array, raw: Any) -> Array:
        """The observation after `previous`. The oldest frame comes first."""
        frame = self._frame(raw)
        return np.concatenate([previous[1:], frame[None]]) if self._stack > 1 else frame
