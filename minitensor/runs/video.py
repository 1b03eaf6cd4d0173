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


def _images(frames: Iterable[Array], width: int | None) -> Iterator[Any]:
    """All of one size, with even sides as H.264 needs."""
    library, size = needs_extra("PIL.Image", "viz", "a video"), None
    for frame in frames:
        image = library.fromarray(frame)
        size = size or tuple(
            max(round(side * (width or image.width) / image.width) // 2 * 2, 2) for side in image.size
        )
        yield image.resize(size, library.Resampling.LANCZOS)


def _write_gif(images: Iterator[Any], rate: float, path: Path) -> None:
    stride = math.ceil(rate / _FASTEST_GIF)
    kept = list(islice(images, 0, None, stride))
    # One palette, so that what stands still costs nothing. Covering all colours keeps a small goal marker's.
    library, samples = needs_extra("PIL.Image", "viz", "a video"), kept[:: -(-len(kept) // _PALETTE_FRAMES)]
    palette = library.fromarray(np.concatenate(samples)).quantize(method=library.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=0) for image in kept)
    first.save(
        path, "GIF", save_all=True, append_images=rest, duration=round(100 * stride / rate) * 10, loop=0
    )


def _write_mp4(av: Any, images: Iterator[Any], rate: float, path: Path) -> None:
    with av.open(str(path), "w", "mp4", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("h264", Fraction(rate).limit_denominator(1000), pix_fmt="yuv420p")
        for number, image in enumerate(images):
            if not number:
                stream.width, stream.height = image.size
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())


def writer_for(path: Path) -> Callable[[Iterable[Array], float, int | None], None]:
    """A function of (frames, frames a second, width). What it lacks is reported now, before any filming."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"a video is saved as .mp4 or .gif, got {path}")
    is_gif = path.suffix.lower() == ".gif"
    encode = _write_gif if is_gif else functools.partial(_write_mp4, needs_extra("av", "viz", "an MP4"))
    return lambda frames, rate, width: state.write_atomically(
        path, lambda draft: encode(_images(frames, width), rate, draft)
    )
