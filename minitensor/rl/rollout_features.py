"""The image encoder's features for a whole rollout."""

from __future__ import annotations

import numpy as np

from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.functions import concat, where, zeros
from minitensor.rl.encoder import ImageEncoder
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor

_LARGEST_CHUNK = 128  # frames that are encoded at a time, which bounds the activations' memory
_SMALLEST_CHUNK = 4


class RolloutFeatures:
    """A step's next observation is mostly the next step's own, so each frame is encoded only once."""

    def __init__(self, encoder: ImageEncoder, rollout: Steps, backend: Backend) -> None:
        self._encoder = encoder
        self._rollout = rollout
        self._features = {name: zeros((len(rollout), encoder.width)) for name in ("pixels", "next_pixels")}
        self._recorded_encode = Captured(self._encode, backend)

    def encode(self, field: str, rows: Array) -> None:
        """Encode "pixels" or "next_pixels", for those rows of the rollout."""
        for start in range(0, len(rows), _LARGEST_CHUNK):
            chunk = rows[start : start + _LARGEST_CHUNK]
            # It is padded to a power of two, since each size needs a recording of its own.
            size = max(1 << (len(chunk) - 1).bit_length(), _SMALLEST_CHUNK)
            self._recorded_encode(field, np.resize(chunk, size))  # type: ignore[arg-type]

    def _encode(self, field: str, rows: Tensor) -> None:
        self._features[field][rows] = self._encoder.predict(self._rollout[field][rows])

    def at(self, rows: Tensor) -> Tensor:
        return self._features["pixels"][rows]

    def after(self, rows: Tensor, features: Tensor, goes_on: Tensor) -> Tensor:
        """The next observations' features. "next_pixels" must be encoded wherever a row does not go on."""
        of_next_rows = concat([features[1:], features[:1]])
        return where(goes_on, of_next_rows, self._features["next_pixels"][rows])
