"""Vision: a trained network from camera images to keypoints, saved as the ops that it computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import FLOAT32, UINT8, Array
from minitensor.policy import batching, trace_format
from minitensor.policy.trace import Trace
from minitensor.tensor import Tensor

_MOST_ROWS = 64  # computed at a time, which bounds the memory


class Vision:
    """A trained network that finds keypoints in an image. `train_vision` makes one."""

    def __init__(
        self, trace: Trace, keypoints: Sequence[str], camera: Mapping[str, Any], env_name: str = ""
    ) -> None:
        self.keypoints = list(map(str, keypoints))
        """The names of what it finds, in order."""
        self.camera = dict(camera)  # the arguments of the CameraEnv that it was trained in
        self.env_name = str(env_name)  # of the environment inside that, if it has a name
        self.trace = trace
        self.size = height, width = tuple(self.camera["size"])
        self.views = len(self.camera["camera"])
        found = [(view.shape, view.dtype) for view in (*trace.inputs, *trace.outputs)]
        if found != [((1, 3, height, width), UINT8), ((1, len(self.keypoints), 2), FLOAT32)]:
            raise ValueError(f"its ops do not lead from a {height}×{width} image to {self.keypoints}")

    def locate(self, planes: Tensor) -> Tensor:
        """In Tensor code: uint8 (batch, 3, height, width) to (batch, keypoints, 2)."""
        (keypoints,) = batching.run(self.trace.on(selection.current()), planes)
        return keypoints

    def __call__(self, image: Any) -> Array:
        """From uint8 images (..., height, width, 3) to their keypoints (..., keypoints, 2).

        Each is (x, y): from −1 at the image's left and top edges to 1 at its right and bottom ones.
        """
        images = np.asarray(image)
        height, width = self.size
        if images.shape[-3:] != (height, width, 3):
            raise ValueError(
                f"this vision takes images of shape ({height}, {width}, 3), as height, width and RGB, and "
                f"this one has {images.shape}. Crop and resize it to match the camera that it was trained for"
            )
        if images.dtype != np.uint8:
            raise TypeError(f"an image must be uint8, from 0 to 255; got {images.dtype}")
        planes = images.reshape(-1, height, width, 3).transpose(0, 3, 1, 2)
        keypoints = np.empty((len(planes), len(self.keypoints), 2), np.float32)
        with selection.using(selection.named("numpy")):
            for start in range(0, len(planes), _MOST_ROWS):
                rows = slice(start, start + _MOST_ROWS)
                keypoints[rows] = self.locate(Tensor(planes[rows])).numpy()
        return keypoints.reshape(*images.shape[:-3], *keypoints.shape[1:])

    def describe(self) -> tuple[dict[str, Any], state.StateDict]:
        """As JSON, and its constants by name."""
        trace, arrays = trace_format.describe(self.trace)
        return {
            "keypoints": self.keypoints,
            "camera": self.camera,
            "env": self.env_name,
            "trace": trace,
        }, arrays

    @classmethod
    def from_description(cls, description: Mapping[str, Any], arrays: state.StateDict) -> Vision:
        trace = trace_format.described(description["trace"], arrays)
        return cls(trace, description["keypoints"], description["camera"], description["env"])

    def save(self, path: state.PathLike) -> None:
        """Write one safetensors file that `Vision.load(path)` reads, with no need of MuJoCo or OpenGL."""
        description, arrays = self.describe()
        state.write_file(path, arrays, {"vision": description})

    @classmethod
    def load(cls, path: state.PathLike) -> Vision:
        """Read what `save` wrote. It needs neither MuJoCo nor OpenGL."""
        if Path(path).is_dir():
            raise IsADirectoryError(
                f"{path} is a folder: name a vision's file, or use load_policy(path).vision"
            )
        arrays, header = state.read_file(path)
        if "vision" not in header:
            raise ValueError(
                f"{path} holds no vision. For that of a joined policy, use load_policy(path).vision"
            )
        try:
            return cls.from_description(header["vision"], arrays)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(f"the vision in {path} is damaged: {error!r}") from None
