"""The vision network: a small U-Net that gives a heatmap for each keypoint, and offsets within its cells.

Each cell of the heatmap scores whether the keypoint is there, and says how far from its centre it lies, as
in CenterNet (Zhou et al., 2019).
"""

from __future__ import annotations

import numpy as np

from minitensor.functions import concat, exp, sign
from minitensor.nn.activations import ReLU
from minitensor.nn.batch_norm import BatchNorm2d
from minitensor.nn.convolution import Conv2d
from minitensor.nn.layer import Layer
from minitensor.nn.residual import Residual
from minitensor.nn.sequential import Sequential
from minitensor.nn.softmax import log_softmax, softmax
from minitensor.nn.upsample import Upsample
from minitensor.tensor import Tensor

_MOST_CELLS = 24  # along a side of a heatmap
_TARGET_WIDTH = 0.6  # the standard deviation of a target heatmap, in cells
_OFFSET_WEIGHT = 2.0
_SHARPNESS = 3.0  # when reading a heatmap, so that a lesser peak far away does not drag the keypoint


def _block(inputs: int, outputs: int, stride: int = 1) -> list[Layer]:
    return [Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), BatchNorm2d(outputs), ReLU()]


def _halved(size: tuple[int, int]) -> tuple[int, int]:
    return (size[0] + 1) // 2, (size[1] + 1) // 2


class KeypointNetwork:
    """Positions are (x, y), from −1 to 1 across the image."""

    def __init__(self, size: tuple[int, int], keypoints: int) -> None:
        stem: list[Layer] = [
            Conv2d(3, 32, 4, 2, padding=1, activation="relu", input_scale=1 / 64, center_windows=True)
        ]
        cells = size[0] // 2, size[1] // 2
        stride = 2
        while max(cells) > _MOST_CELLS:
            stem += _block(32, 32, stride=2)
            cells = _halved(cells)
            stride *= 2

        # The two coarser levels see the whole scene, which tells an object from a patch that looks like it.
        coarsest = Residual(*_block(64, 64, stride=2), *_block(64, 64), Upsample(_halved(cells)))
        coarse = Residual(*_block(32, 64, stride=2), coarsest, *_block(64, 32), Upsample(cells))
        self.layers = Sequential(
            *stem, *_block(32, 32), coarse, *_block(32, 32), Conv2d(32, 3 * keypoints, 1)
        )

        rows, columns = np.indices(cells).reshape(2, -1) + 0.5
        self._centres = Tensor(np.stack([columns, rows]), "float32")  # (2, cells), counted in cells
        self._cell_size = Tensor([2 * stride / size[1], 2 * stride / size[0]], "float32")

    def _split(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's score (batch, keypoints, 1, cells), and its guess (batch, keypoints, 2, cells)."""
        maps = output.reshape(len(output), -1, 3, self._centres.shape[1])
        return maps[:, :, :1], self._centres + maps[:, :, 1:]

    def locate(self, images: Tensor) -> Tensor:
        """Images (batch, 3, height, width), from 0 to 255, to keypoints (batch, keypoints, 2)."""
        scores, guesses = self._split(self.layers.predict(images))
        in_cells = (softmax(_SHARPNESS * scores) * guesses).sum(axis=3)
        return (in_cells * self._cell_size - 1).clip(-1, 1)

    def backpropagate(self, images: Tensor, keypoints: Tensor) -> Tensor:
        """Add the gradient of the loss to the weights', and return the loss."""
        output = self.layers(images)
        scores, guesses = self._split(output)
        truth = ((keypoints + 1) / self._cell_size)[..., None]  # (batch, keypoints, 2, 1), in cells
        count = len(images) * keypoints.shape[1]

        # The heatmap learns a Gaussian around the keypoint, by cross-entropy.
        squared_distances = ((self._centres - truth) ** 2).sum(axis=2, keepdims=True)
        target = softmax(-squared_distances / (2 * _TARGET_WIDTH**2))
        log_heatmap = log_softmax(scores)
        d_scores = exp(log_heatmap) - target

        # The cells near the keypoint learn its exact place, by an L1 loss.
        errors = guesses - truth
        weights = _OFFSET_WEIGHT * target
        d_guesses = weights * sign(errors)

        self.layers.compute_gradient(concat([d_scores, d_guesses], axis=2).reshape(output.shape) / count)
        return ((weights * abs(errors)).sum() - (target * log_heatmap).sum()) / count
