"""The settings of population-based training."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.settings import Settings, keys, setting

MOST_MEMBERS = 1024


@dataclass(frozen=True)
class PopulationSettings(Settings):
    population: int = setting(1, "members that train side by side, and copy the best among them", 1)
    exploit_every: int = setting(
        0, "steps of each member between comparisons; 0 is a twentieth of the run", 0
    )
    perturbed: tuple[str, ...] = setting(
        (), "tunable settings to perturb; if empty, the learning rates", keys
    )
    perturbation: float = setting(
        3.0, "the largest factor by which one of them changes at a time", "[1, 100]"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population > MOST_MEMBERS:
            raise ValueError(f"population must be at most {MOST_MEMBERS:,}, got {self.population:,}")
