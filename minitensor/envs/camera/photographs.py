"""Reading a user's photographs, as they come from cameras, phones and scanners."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra

MOST_PHOTOGRAPHS = 1000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")  # Pillow runs a program to read some others
_MOST_NAMED = 5  # of the files that are left out


def pillow(module: str = "Image") -> Any:
    return needs_extra(f"PIL.{module}", "vision", "working with photographs")


def _files_in(source: Any) -> Iterator[Path]:
    """A folder's files, and those of its folders. Hidden ones, such as .DS_Store, do not count."""
    if isinstance(source, Sequence) and not isinstance(source, str | bytes):
        for part in source:
            yield from _files_in(part)
        return
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"photographs are named by a folder, a file or a list of them, got {source!r}")
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there are no photographs at {source}: it does not exist")
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _in_colour(image: Any) -> Any:
    """Pillow's own conversion would clip 16 bits to 8, and show whatever lies under transparent pixels."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0).clip(min=0)
        image = pillow().fromarray((255 * (values / (values.max() or 1))).astype(np.uint8))
    grey = pillow().new("RGBA", image.size, "grey")
    return pillow().alpha_composite(grey, image.convert("RGBA")).convert("RGB")


def _read(file: Path, side: int) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about large images and odd metadata
        with pillow().open(file, formats=_FORMATS) as image:
            image.draft("RGB", (side, side))  # a JPEG is decoded at a fraction of its size
            upright = _in_colour(pillow("ImageOps").exif_transpose(image))
    upright.thumbnail((side, side))
    return np.asarray(upright)


def _reason(error: Exception) -> str:
    if isinstance(error, pillow().UnidentifiedImageError):
        return "not an image"
    if isinstance(error, pillow().DecompressionBombError):
        return "too large"
    return error.strerror if isinstance(error, OSError) and error.strerror else "damaged"


def read_photographs(source: Any, side: int) -> list[Array]:
    """Each as uint8 (height, width, 3), upright, and shrunk to fit in a square of `side`.

    Of very many, an evenly spaced sample is read. A warning names the files that cannot be used.
    """
    files = list(_files_in(source))
    pillow()
    photographs = []
    faults = []
    for file in files[:: -(-len(files) // MOST_PHOTOGRAPHS) or 1]:
        try:
            photographs.append(_read(file, side))
        except Exception as error:  # Pillow's decoders raise many kinds
            faults.append(f"{file.name} ({_reason(error)})")

    place = source if isinstance(source, str | os.PathLike) else "the list"
    listed = ", ".join(faults[:_MOST_NAMED])
    if len(faults) > _MOST_NAMED:
        listed += f" and {len(faults) - _MOST_NAMED} more"
    if not photographs:
        found = f"it has only {listed}" if faults else "it is empty"
        raise ValueError(
            f"there are no photographs in {place}: {found}. These are read: {', '.join(_FORMATS)}"
        )
    if faults:
        warnings.warn(
            f"using {len(photographs)} photographs from {place}, and skipping {listed}", stacklevel=3
        )
    return photographs
