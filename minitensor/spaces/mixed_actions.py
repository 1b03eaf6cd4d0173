"""Dict and Tuple action spaces, whose parts may be continuous or discrete."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import concat
from minitensor.spaces.plain_actions import BoxActions, ChoiceActions
from minitensor.tensor import Tensor

Path = tuple[Any, ...]  # keys from the action down to one part


class Part(NamedTuple):
    path: Path
    actions: BoxActions | ChoiceActions
    columns: slice  # in the encoded action


def part_at(action: Any, path: Path) -> Any:
    for key in path:
        action = action[key]
    return action


class MixedActions:
    """An encoded action has every Box's numbers first, and then every choice. So does a network's output."""

    def __init__(
        self, space: str, keys: Sequence[Any], members: Sequence[BoxActions | ChoiceActions | MixedActions]
    ) -> None:
        if not members:
            raise ValueError(f"unsupported action space: an empty {space}")
        self.space = space
        self._members = dict(zip(keys, members, strict=True))
        found = list(self.find_parts(()))
        boxes = [actions for _, actions in found if isinstance(actions, BoxActions)]
        choices = [actions for _, actions in found if isinstance(actions, ChoiceActions)]

        self.width = 0
        columns = {}
        for _, actions in sorted(found, key=lambda part: isinstance(part[1], ChoiceActions)):
            columns[actions] = slice(self.width, self.width + actions.width)
            self.width += actions.width
        self.parts = [Part(path, actions, columns[actions]) for path, actions in found]

        self.box_width = sum(box.width for box in boxes)
        self.choices: ChoiceActions | None = None  # all the discrete parts, as one MultiDiscrete
        if counts := [int(count) for actions in choices for count in actions.counts]:
            self.choices = ChoiceActions("MultiDiscrete", counts, [0] * len(counts), [len(counts)], "int64")
        self.outputs = self.box_width + (self.choices.outputs if self.choices else 0)
        self.mask_width = sum(counts)

    def find_parts(self, path: Path) -> Iterator[tuple[Path, BoxActions | ChoiceActions]]:
        for key, member in self._members.items():
            if isinstance(member, MixedActions):
                yield from member.find_parts((*path, key))
            else:
                yield (*path, key), member

    def nested(self, values: Iterator[Any]) -> Any:
        """A value for each of `parts`, in the space's own dicts and tuples."""
        members = {
            key: member.nested(values) if isinstance(member, MixedActions) else next(values)
            for key, member in self._members.items()
        }
        return members if self.space == "Dict" else tuple(members.values())

    def describe(self) -> dict[str, Any]:
        members = [member.describe() for member in self._members.values()]
        return {"kind": "mixed", "space": self.space, "keys": list(self._members), "members": members}

    def summary(self) -> str:
        return "; ".join(f"{list(part.path)}: {part.actions.summary()}" for part in self.parts)

    def decode(self, vectors: Array) -> Any:
        return self.nested(part.actions.decode(vectors[..., part.columns]) for part in self.parts)

    def decode_each(self, vectors: Array) -> list[Any]:
        columns = [part.actions.decode_each(vectors[:, part.columns]) for part in self.parts]
        return [self.nested(iter(row)) for row in zip(*columns, strict=True)]

    def decode_tensor(self, vectors: Tensor) -> Any:
        return self.nested(part.actions.decode_tensor(vectors[:, part.columns]) for part in self.parts)

    def encode(self, action: Any) -> Array:
        return self._encoded(action, (), lambda actions, value: actions.encode(value))

    def encode_rows(self, actions: Any, count: int) -> Array:
        return self._encoded(actions, (count,), lambda own, values: own.encode_rows(values, count))

    def _encoded(self, action: Any, batch: tuple[int, ...], encode: Callable[[Any, Any], Array]) -> Array:
        vectors = np.empty((*batch, self.width))
        for part in self.parts:
            try:
                value = part_at(action, part.path)
            except (KeyError, IndexError, TypeError):
                raise ValueError(f"the action lacks its part {list(part.path)}: got {action!r}") from None
            vectors[..., part.columns] = encode(part.actions, value)
        return vectors

    def restricted_to(self, mask: Tensor | None) -> MixedActions:
        """A mask covers the discrete parts, one after another."""
        restricted = copy.copy(self)
        restricted.choices = self.choices and self.choices.restricted_to(mask)
        return restricted

    def best(self, output: Tensor) -> Tensor:
        if not self.choices:
            return output
        return concat([output[:, : self.box_width], self.choices.best(output[:, self.box_width :])], axis=1)

    def at_random(self, count: int) -> Tensor:
        draws = [part.actions.at_random(count) for part in self.parts if part.actions.space == "Box"]
        if self.choices:
            draws.append(self.choices.at_random(count))
        return concat(draws, axis=1)
