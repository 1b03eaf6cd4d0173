"""The `info` of each stored step, a column for each key, since a reward may depend on it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.processes.plain_data import LARGEST_VALUE, from_bytes, kept, to_bytes
from minitensor.state import StateDict


class _Column:
    """One key's values: a numeric array while they are numbers of one shape, and otherwise objects."""

    def __init__(self, capacity: int, first: Array | None) -> None:
        self.present = np.zeros(capacity, bool)
        if first is None:
            self.values = np.empty(capacity, object)
        else:
            self.values = np.zeros((capacity, *first.shape), first.dtype)

    def set(self, slot: int, value: Any, numbers: Array | None) -> None:
        """`numbers` is `value` as a numeric array, or None. The column's type widens to hold it."""
        values = self.values
        if values.dtype != object and (numbers is None or numbers.shape != values.shape[1:]):
            self.values = np.empty(len(values), object)
            for filled in np.flatnonzero(self.present):
                self.values[filled] = values[filled].copy()
        elif numbers is not None and not np.can_cast(numbers.dtype, values.dtype):
            self.values = values.astype(np.result_type(values, numbers))
        self.values[slot] = copy.deepcopy(value) if self.values.dtype == object else numbers
        self.present[slot] = True


class InfoLog:
    """The infos of a replay buffer's steps, by slot."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns: dict[str, _Column] = {}

    def set(self, slot: int, info: Mapping[str, Any]) -> None:
        for column in self._columns.values():
            column.present[slot] = False
        for key, value in kept(info).items():
            numbers = np.asarray(value) if isinstance(value, int | float | np.generic | np.ndarray) else None
            if numbers is not None and numbers.dtype.kind not in "fiub":
                numbers = None
            if key not in self._columns:
                self._columns[key] = _Column(self._capacity, numbers)
            self._columns[key].set(slot, value, numbers)

    def row(self, slot: int) -> dict[str, Any]:
        return {key: column.values[slot] for key, column in self._columns.items() if column.present[slot]}

    def columns(self, slots: Array, placeholder: Any) -> dict[str, Any]:
        """Each key's values for these steps. A key that only some of them have maps to `placeholder`."""
        present = {key: column.present[slots] for key, column in self._columns.items()}
        return {
            key: self._columns[key].values[slots] if found.all() else placeholder
            for key, found in present.items()
            if found.any()
        }

    def checkpoint(self, rows: int) -> StateDict:
        arrays = {"keys": to_bytes(list(self._columns))}
        for at, column in enumerate(self._columns.values()):
            present = column.present[:rows]
            values = column.values[:rows]
            arrays[f"{at}.present"] = present
            if values.dtype == object:
                arrays[f"{at}.json"] = to_bytes(list(values[present]))
            else:
                arrays[f"{at}.values"] = values
        return arrays

    def restore(self, arrays: StateDict, rows: int) -> None:
        self._columns.clear()
        for at, key in enumerate(from_bytes(arrays["keys"])):
            numbers = arrays.get(f"{at}.values")
            if numbers is not None and (len(numbers) != rows or numbers[0].size > LARGEST_VALUE):
                raise ValueError(f"info[{key!r}] has shape {numbers.shape}, for {rows} steps")
            column = _Column(self._capacity, None if numbers is None else numbers[0])
            self._columns[key] = column
            column.present[:rows] = arrays[f"{at}.present"]
            if numbers is not None:
                column.values[:rows] = numbers
                continue
            objects = from_bytes(arrays[f"{at}.json"])
            for slot, value in zip(np.flatnonzero(column.present), objects, strict=True):
                column.values[slot] = value
