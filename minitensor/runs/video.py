"""Frames to an MP4 or a GIF."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra

_FASTEST_GIF = 50  # frames a second; viewers slow down a faster one
_PALETTE_FRAMES = 16


def _pillow() -> Any:
    return needs_extra("PIL.Image", "viz", "a video")


def _scaled_size(image: Any, width: int | None) -> tuple[int, ...]:
    """With even sides, as H.264 needs."""
    sides = (round(side * (width or image.width) / image.width) for side in image.size)
    return tuple(max(side - side % 2, 2) for side in sides)


def _images(frames: Iterable[Array], width: int | None) -> Iterator[Any]:
    """All of one size, which the first frame decides."""
    pillow = _pillow()
    size = None
    for frame in frames:
        image = pillow.fromarray(frame)
        if size is None:
            size = _scaled_size(image, width)
        yield image.resize(size, pillow.Resampling.LANCZOS)


def _write_gif(images: Iterator[Any], rate: float, path: Path) -> None:
    pillow = _pillow()
    stride = math.ceil(rate / _FASTEST_GIF)
    kept = list(islice(images, 0, None, stride))

    # With one palette for all frames, what stands still compresses well.
    # MAXCOVERAGE keeps rare colours, such as that of a small goal marker.
    samples = kept[:: math.ceil(len(kept) / _PALETTE_FRAMES)]
    palette = pillow.fromarray(np.concatenate(samples)).quantize(method=pillow.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=0) for image in kept)

    milliseconds = round(100 * stride / rate) * 10  # a GIF counts in hundredths of a second
    first.save(path, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _write_mp4(av: Any, images: Iterator[Any], rate: float, path: Path) -> None:
    with av.open(str(path), "w", "mp4", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("h264", Fraction(rate).limit_denominator(1000), pix_fmt="yuv420p")
        for number, image in enumerate(images):
            if number == 0:
                stream.width, stream.height = image.size
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())


def writer_for(path: Path) -> Callable[[Iterable[Array], float, int | None], None]:
    """A function of (frames, frames a second, width). What it lacks is reported now, before any filming."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"a video is saved as .mp4 or .gif, got {path}")
    is_gif = path.suffix.lower() == ".gif"
    encode = _write_gif if is_gif else functools.partial(_write_mp4, needs_extra("av", "viz", "an MP4"))

    def write(frames: Iterable[Array], rate: float, width: int | None) -> None:
        state.write_atomically(path, lambda draft: encode(_images(frames, width), rate, draft))

    return write
