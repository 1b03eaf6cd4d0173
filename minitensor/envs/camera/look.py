"""Look: how a scene appears, apart from its physics."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.checks import real_number


def three_numbers(name: str, value: Any, interval: str = "(-inf, inf)") -> tuple[float, ...]:
    if not isinstance(value, Sequence | np.ndarray) or isinstance(value, str) or len(value) != 3:
        raise TypeError(f"{name} must be three numbers, got {value!r}")
    return tuple(real_number(name, number, interval) for number in value)


@dataclasses.dataclass(frozen=True)
class Look:
    """Changes to what a `CameraEnv` shows. `Look()` is the model's own look.

    A photograph is a file, a folder of them, or a list. Each episode draws one for each place.
    """

    textures: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The photographs to cover a body or a geom with, by its name."""
    background: Any = None
    """The photographs that replace the sky."""
    colors: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    """The red, green and blue of a body, a geom or a site, from 0 to 1, by its name."""
    light_direction: Sequence[float] | None = None
    """If given, one distant light shines that way, in place of the model's lights."""
    light_color: Sequence[float] = (0.7, 0.7, 0.7)
    """That light's red, green and blue."""
    ambient: float = 0.3
    """The brightness of what that light does not reach."""
    shadows: bool = False
    """Whether lights cast shadows, which takes longer to draw."""
    camera_shift: Sequence[float] = (0.0, 0.0, 0.0)
    """How far each camera moves to its right, up and forward, in metres."""
    camera_turn: Sequence[float] = (0.0, 0.0, 0.0)
    """How far it then pans right, tilts up and rolls clockwise, in degrees."""
    noise: float = 0.0
    """The standard deviation of the sensor's noise, where pixels run from 0 to 255."""

    def __post_init__(self) -> None:
        for name in ("textures", "colors"):
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a dict, by the names of bodies or geoms")
        for name, color in self.colors.items():
            three_numbers(f"the colour of {name}", color, "[0, 1]")
        if self.light_direction is not None and not any(
            three_numbers("light_direction", self.light_direction)
        ):
            raise ValueError("light_direction must point somewhere, as (0, 0, -1) points down")
        three_numbers("light_color", self.light_color, "[0, inf)")
        three_numbers("camera_shift", self.camera_shift)
        three_numbers("camera_turn", self.camera_turn)
        real_number("ambient", self.ambient)
        real_number("noise", self.noise)
