"""A step's named fields, and batches of steps.

Collectors, buffers, queues and checkpoints all handle steps through these two classes, so a new field
reaches all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor import state
from minitensor.spaces.actions import Actions
from minitensor.spaces.observations import Observations

# The scalars that every step has:
#   success  at an episode's last step, 1 or 0; elsewhere, or if the environment does not say, UNKNOWN
#   begins   1 at an episode's first step
#   copy     which copy of the environment took the step
OUTCOME = ("reward", "terminated", "truncated", "success", "begins", "copy")
UNKNOWN = -1.0


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"


class Schema:
    """The fields of a step, each with a shape and a dtype.

    Every step has `observation`, `next_observation` and `action`, all encoded, and the scalars of OUTCOME.
    `extras` names what the actor records beside its action, with the width of each. `info_keys` names
    numbers to keep from the environment's `info`. With `exact_goals`, goals that float32 would round are
    also kept in float64: the desired and then the achieved goal, after the step. If the observation has
    images, they are in `pixels` and `next_pixels`.
    """

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        extras: Mapping[str, int] | None = None,
        info_keys: Sequence[str] = (),
        exact_goals: bool = False,
    ) -> None:
        self.observations = observations
        self.actions = actions
        self.extras = dict(extras or {})
        self.info_keys = tuple(info_keys)
        self.actor_fields = ("action", *self.extras)
        self.env_fields = (*OUTCOME, *self.info_keys)

        self.fields: dict[str, Field] = {}
        self.widths: dict[str, int] = {}  # of the table for each dtype
        self.columns: dict[str, slice] = {}  # of each field, in its table
        self._add("observation", Field((observations.width,)))
        self._add("next_observation", Field((observations.width,)))
        self._add("action", Field((actions.width,)))
        for name, width in self.extras.items():
            self._add(name, Field((width,)))
        for name in self.env_fields:
            self._add(name, Field(()))
        if exact_goals and observations.rounds_goals:
            self._add("exact_goals", Field((2 * observations.goal_width,), "float64"))
        if images := observations.images:
            self._add("pixels", Field((images.size,), images.dtype))
            self._add("next_pixels", Field((images.size,), images.dtype))

    def _add(self, name: str, field: Field) -> None:
        if name in self.fields:
            raise ValueError(f"a step already has a field called {name!r}")
        start = self.widths.get(field.dtype, 0)
        self.widths[field.dtype] = start + math.prod(field.shape)
        self.columns[name] = slice(start, self.widths[field.dtype])
        self.fields[name] = field

    @property
    def choice_width(self) -> int:
        """Of what an actor gives while it explores: the action, the extras, and the next step's memory."""
        return self.actions.width + sum(self.extras.values()) + self.observations.memory_width

    @property
    def step_bytes(self) -> int:
        return sum(width * np.dtype(dtype).itemsize for dtype, width in self.widths.items())

    def allocate(self, *shape: int, make: Callable[..., Any] = np.empty) -> Steps:
        """Steps with these leading axes. `make(shape, dtype)` gives an array or a tensor."""
        return Steps(self, {dtype: make((*shape, width), dtype) for dtype, width in self.widths.items()})

    def read(self, arrays: state.StateDict) -> Steps:
        """The steps whose tables these are, as a checkpoint or a message holds them."""
        tables = {dtype: arrays[dtype] for dtype in self.widths}
        for dtype, table in tables.items():
            if table.shape[-1:] != (self.widths[dtype],):
                raise ValueError(f"steps have {self.widths[dtype]} {dtype} numbers each, got {table.shape}")
        return Steps(self, tables)


class Steps:
    """A batch of steps, as NumPy arrays or as tensors. `steps["reward"]` is a view of one field.

    Fields of one dtype lie side by side in one table, with a row for each step. So storing or sampling
    steps costs one operation for each dtype, however many fields there are.
    """

    __slots__ = ("infos", "schema", "tables")

    def __init__(
        self, schema: Schema, tables: dict[str, Any], infos: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self.schema = schema
        self.tables = tables
        self.infos = infos  # the environment's, for each step, where something needs them

    def __len__(self) -> int:
        return len(self.tables["float32"])

    def __getitem__(self, name: str) -> Any:
        shape, dtype = self.schema.fields[name]
        table = self.tables[dtype]
        columns = self.schema.columns[name]
        if not shape:
            return table[..., columns.start]
        flat = table[..., columns]
        return flat if len(shape) == 1 else flat.reshape(*table.shape[:-1], *shape)

    def __setitem__(self, name: str, values: Any) -> None:
        self[name][...] = values

    def get(self, name: str) -> Any:
        """A field, or None if these steps lack it."""
        return self[name] if name in self.schema.fields else None

    def without_pixels(self) -> Steps:
        """A view of all the other fields, which is cheap to copy."""
        if "pixels" not in self.schema.fields:
            return self
        dtype = self.schema.fields["pixels"].dtype
        others = self.tables[dtype][..., : self.schema.columns["pixels"].start]
        return Steps(self.schema, self.tables | {dtype: others}, self.infos)

    def together(self, names: Sequence[str]) -> Any:
        """One view (..., total width) of fields that are neighbours in a table."""
        columns = self.schema.columns
        table = self.tables[self.schema.fields[names[0]].dtype]
        return table[..., columns[names[0]].start : columns[names[-1]].stop]

    def select(self, index: Any) -> Steps:
        """Some of the steps. As in NumPy, a slice gives a view, and an array of positions a copy."""
        infos = self.infos
        if infos is not None:
            infos = infos[index] if isinstance(index, slice) else [infos[at] for at in index.tolist()]
        return Steps(self.schema, {dtype: table[index] for dtype, table in self.tables.items()}, infos)

    def assign(self, index: Any, steps: Steps) -> None:
        for dtype, table in self.tables.items():
            table[index] = steps.tables[dtype]

    def reshape(self, *shape: int) -> Steps:
        tables = {dtype: table.reshape(*shape, table.shape[-1]) for dtype, table in self.tables.items()}
        return Steps(self.schema, tables, self.infos)

    def numpy(self) -> Steps:
        return Steps(self.schema, {dtype: np.asarray(t) for dtype, t in self.tables.items()}, self.infos)


def concatenate(parts: Sequence[Steps]) -> Steps:
    """Of steps on the host."""
    first = parts[0]
    tables = {dtype: np.concatenate([part.tables[dtype] for part in parts]) for dtype in first.tables}
    infos = [info for part in parts for info in part.infos or ()]
    return Steps(first.schema, tables, infos or None)
