"""The rules of population-based training (Jaderberg et al., 2017), and a record of what they decided."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minitensor.config.population import PopulationSettings
from minitensor.config.schedule import Schedule
from minitensor.config.settings import Settings

_REPLACED_SHARE = 0.25  # of the members, at each comparison. They copy from as large a share at the top
_RATES = ("lr", "actor_lr", "critic_lr")
_NEAR_ONE = ("gamma", "gae_lambda", "polyak")  # what matters is their distance from 1

Score = Mapping[str, float | None]  # as `Trainer.evaluate` gives it


class Generation(NamedTuple):
    """One stretch of training. Each list has an entry for each member."""

    start: int  # the step
    sources: list[int]  # the member whose agent it starts from, which may be itself
    settings: list[dict[str, float]]
    scores: list[Score | None]  # at its end; empty until then, and None for a member that diverged


def perturbed_names(population: PopulationSettings, settings: Settings) -> list[str]:
    fields = settings.__dataclass_fields__
    tunable = [name for name, field in fields.items() if field.metadata.get("tunable")]
    names = list(population.perturbed) or [name for name in _RATES if name in tunable]
    for name in names:
        if name not in tunable:
            raise ValueError(
                f"perturbed names {name!r}, and only these can change in a run: {', '.join(tunable)}"
            )
        if getattr(settings, name) == (1 if name in _NEAR_ONE else 0):
            raise ValueError(
                f"{name} is {getattr(settings, name):g}, which no factor can move: set another value"
            )
    if not names:
        raise ValueError(
            f"name the settings to perturb, with perturbed=. These can change: {', '.join(tunable)}"
        )
    return names


def first_values(names: Sequence[str], settings: Settings) -> dict[str, float]:
    for name in names:
        if isinstance(getattr(settings, name), Schedule):
            raise ValueError(f"{name} has a schedule, so a population cannot perturb it: give it one number")
    return {name: float(getattr(settings, name)) for name in names}


def ranking(scores: Sequence[Score | None]) -> list[int]:
    """The members, best first: by success, and then by return."""

    def key(member: int) -> tuple[float, float]:
        score = scores[member]
        return (-math.inf, 0) if score is None else (score["success"] or 0, score["return"] or 0)

    return sorted(range(len(scores)), key=key, reverse=True)


class Evolution:
    """The seed and the scores decide all that it does."""

    def __init__(self, population: PopulationSettings, settings: Settings, seed: int) -> None:
        self._population = population
        self._fields = settings.__dataclass_fields__
        self._seed = seed

    def first(self, values: dict[str, float]) -> Generation:
        """Member 0 has the values as given, and the others are spread around them."""
        size = self._population.population
        random = np.random.default_rng([self._seed, 0])
        settings = [values, *(self._perturbed(values, random) for _ in range(size - 1))]
        return Generation(0, list(range(size)), settings, [])

    def after(self, last: Generation, step: int) -> Generation:
        """Each of the worst members copies one of the best, and perturbs that one's settings."""
        random = np.random.default_rng([self._seed, step])
        order = ranking(last.scores)
        sound = [member for member in order if last.scores[member] is not None]
        count = max(int(_REPLACED_SHARE * len(order)), 1)
        kept = sound[: len(order) - count]

        sources = list(range(len(order)))
        settings = list(last.settings)
        for member in order[len(kept) :]:
            sources[member] = int(random.choice(kept[:count]))
            settings[member] = self._perturbed(last.settings[sources[member]], random)
        return Generation(step, sources, settings, [])

    def _perturbed(self, values: Mapping[str, float], random: np.random.Generator) -> dict[str, float]:
        """The learning rates share one factor, since they are usually wrong together."""

        def factor() -> float:
            return float(self._population.perturbation ** random.uniform(-1, 1))

        of_rates = factor()
        perturbed = {}
        for name, value in values.items():
            own = of_rates if name in _RATES else factor()
            moved = 1 - (1 - value) * own if name in _NEAR_ONE else value * own
            interval = self._fields[name].metadata["allowed"] or "(-inf, inf)"
            low, high = (float(bound) for bound in interval[1:-1].split(","))
            perturbed[name] = moved if low < moved < high else value
        return perturbed


def ancestors(history: Sequence[Generation], member: int) -> list[int]:
    """For each generation, the member that trained the agent which `member` has in the last one."""
    line = []
    for generation in reversed(history):
        line.append(member)
        member = generation.sources[member]
    return line[::-1]


def schedules(history: Sequence[Generation], line: Sequence[int]) -> dict[str, list[list[float]]]:
    """The settings along a line of ancestors, as [step, value] points. They are level between generations."""
    points: dict[str, list[list[float]]] = {name: [] for name in history[0].settings[0]}
    for generation, member in zip(history, line, strict=True):
        for name, value in generation.settings[member].items():
            own = points[name]
            if own and own[-1][1] == value:
                continue
            if own and own[-1][0] < generation.start:
                own.append([generation.start, own[-1][1]])
            own.append([generation.start + 1 if own else 0, value])
    return points
