"""The settings of an agent's image encoder, and the convolutions that they describe."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from minitensor.config.settings import Settings, setting
from minitensor.spaces.images import IMAGE_RULES

# By the image's shorter side: each convolution's channels, kernel and stride.
_DEFAULTS = {
    60: [(32, 8, 4), (64, 4, 2), (64, 3, 1)],  # the Nature CNN (Mnih et al., 2015)
    24: [(32, 4, 2), (32, 4, 2)],
    12: [(16, 3, 1), (32, 4, 2)],
    0: [(16, 3, 1)],
}
_HALVING = (64, 4, 2)  # added to the default, while more than `_MOST_POSITIONS` are left
_MOST_POSITIONS = 256


class Convolution(NamedTuple):
    input_channels: int
    kernel: int
    stride: int
    padding: tuple[int, int]
    output: tuple[int, int, int]  # channels, height and width


@dataclass(frozen=True)
class EncoderSettings(Settings):
    images: str = setting("auto", "which observations are images, and where their channels lie", IMAGE_RULES)
    conv_channels: tuple[int, ...] = setting((), "of each convolution; if empty, the image's size decides", 1)
    conv_kernels: tuple[int, ...] = setting((), "the side of each convolution's kernel", 1)
    conv_strides: tuple[int, ...] = setting((), "the stride of each convolution", 1)
    center_windows: bool = setting(False, "the first convolution sees each window minus its mean")
    pixel_gain: float = setting(
        1.0, "the brightest pixel's value, as the first convolution sees it", "(0, inf)"
    )
    encoder_hidden: tuple[int, ...] = setting((512,), "widths of the layers that follow the convolutions", 1)
    encoder_lr: float = setting(
        5e-4, "Adam's learning rate for the image encoder and the recurrent layer", "[0, inf)", tunable=True
    )

    def convolutions(self, planes: tuple[int, int, int]) -> list[Convolution]:
        """For an image with these channels, height and width."""
        side = min(planes[1:])
        default = next(layers for least, layers in _DEFAULTS.items() if side >= least)
        named = (self.conv_channels, self.conv_kernels, self.conv_strides)
        columns = [given or usual for given, usual in zip(named, zip(*default, strict=True), strict=True)]
        if len({len(column) for column in columns}) > 1:
            raise ValueError(
                "conv_channels, conv_kernels and conv_strides must be equally long, and for an image of "
                f"shape {planes} they are {', '.join(str(list(column)) for column in columns)}"
            )

        layers: list[Convolution] = []
        for channels, kernel, stride in zip(*columns, strict=True):
            if self.conv_kernels and kernel > min(planes[1:]):
                raise ValueError(
                    f"conv_kernels={list(self.conv_kernels)} is too large for the image: convolution "
                    f"{len(layers) + 1} gets only {planes[1]} × {planes[2]} pixels"
                )
            layers.append(_convolution(planes, channels, kernel, stride))
            planes = layers[-1].output
        while not any(named) and math.prod(planes[1:]) > _MOST_POSITIONS:
            layers.append(_convolution(planes, *_HALVING))
            planes = layers[-1].output
        return layers


def _convolution(planes: tuple[int, int, int], channels: int, kernel: int, stride: int) -> Convolution:
    """It is padded only where the strides would leave the last rows or columns unseen."""
    padding = []
    sides = []
    for side in planes[1:]:
        missing = max(kernel - side, 0)
        if stride <= kernel < side:
            missing = (kernel - side) % stride
        padding.append(math.ceil(missing / 2))
        sides.append((side + 2 * padding[-1] - kernel) // stride + 1)
    return Convolution(planes[0], kernel, stride, (padding[0], padding[1]), (channels, sides[0], sides[1]))
