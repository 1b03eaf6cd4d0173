"""The image encoder, which all of an agent's networks share: from a step's pixels to features."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from minitensor.config.encoder import EncoderSettings
from minitensor.functions import concat, zeros, zeros_like
from minitensor.nn import init
from minitensor.nn.convolution import Conv2d
from minitensor.nn.flatten import Flatten
from minitensor.nn.layer import Layer
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import Sequential
from minitensor.nn.tangents import Moves, tangent
from minitensor.spaces.images import Images
from minitensor.spaces.leaves import Leaf
from minitensor.tensor import Tensor

Encoder = Layer | Callable[[tuple[int, int, int]], Layer]  # a network, or a function of (C, H, W)


def convolutional_network(image: Leaf, settings: EncoderSettings) -> Sequential:
    """Convolutions, then fully connected layers, each with a ReLU. The first one scales the pixels."""
    for_pixels = {
        "input_scale": image.image["scale"] * settings.pixel_gain,
        "center_windows": settings.center_windows,
    }
    layers: list[Any] = []
    convolutions = settings.convolutions(image.planes)
    for channels, kernel, stride, padding, output in convolutions:
        options = {} if layers else for_pixels
        layers.append(Conv2d(channels, output[0], kernel, stride, padding, activation="relu", **options))
    widths = [math.prod(convolutions[-1].output), *settings.encoder_hidden]
    dense = [Linear(inputs, outputs, "relu") for inputs, outputs in pairwise(widths)]
    for layer in layers + dense:
        init.orthogonal_(layer.weight, math.sqrt(2))
        init.zeros_(layer.bias)
    return Sequential(*layers, Flatten(), *dense)


class ImageEncoder(Layer):
    """Each image goes through a network of its own, and their features are joined: (batch, width)."""

    def __init__(self, images: Images, settings: EncoderSettings, given: Encoder | None = None) -> None:
        if isinstance(given, Layer) and len(images.leaves) > 1:
            raise ValueError(
                f"the observation has {len(images.leaves)} images, so encoder must be a function of "
                "(channels, height, width) that makes a new network each time"
            )
        self._images = images
        self.networks: list[Layer] = []
        self._columns = []  # of each image's features
        self.width = 0
        for image in images.leaves:
            network = convolutional_network(image, settings) if given is None else given
            if callable(network) and not isinstance(network, Layer):
                network = network(image.planes)
            start = self.width
            self.width += self._checked_width(network, image)
            self._columns.append(slice(start, self.width))
            self.networks.append(network)

    def _checked_width(self, network: Layer, image: Leaf) -> int:
        dtype = self._images.dtype
        axes = ", ".join(map(str, image.planes))
        needs = f"the encoder must be a Layer from {dtype} images (batch, {axes}) to (batch, width)"
        if not isinstance(network, Layer):
            raise TypeError(f"{needs}, or a function of their shape that makes one; got {network!r}")
        try:
            shape = network.predict(zeros((2, *image.planes), dtype)).shape
        except (ValueError, TypeError) as error:
            raise ValueError(f"{needs}: {error}") from error
        if len(shape) != 2 or shape[0] != 2:
            raise ValueError(f"{needs}, but a batch of 2 gave shape {shape}")
        return shape[1]

    def forward(self, x: Tensor) -> Tensor:
        self.pixels = x  # (batch, images.size)
        images = self._images.split(x)
        return side_by_side(*(network(image) for network, image in zip(self.networks, images, strict=True)))

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Any:
        """Nothing needs the pixels' gradient, so it gives None."""
        for network, columns in zip(self.networks, self._columns, strict=True):
            network.compute_gradient(dy[:, columns], parameters)

    def features_tangent(self, moves: Moves) -> Tensor:
        """How the latest features change as the parameters move."""
        unmoved = self._images.split(zeros_like(self.pixels))
        return side_by_side(
            *(tangent(net, dx, moves) for net, dx in zip(self.networks, unmoved, strict=True))
        )


def side_by_side(*parts: Tensor) -> Tensor:
    """The columns of all the parts. If only one has any, it is not copied."""
    filled = [part for part in parts if part.shape[1]]
    return filled[0] if len(filled) == 1 else concat(parts, axis=1)
