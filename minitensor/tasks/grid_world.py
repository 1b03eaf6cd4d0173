"""A slippery grid with pits, small enough to solve exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from minitensor.checks import real_number
from minitensor.functions import where
from minitensor.random import rand, randint
from minitensor.tasks.copies import State
from minitensor.tasks.tensor_env import TensorEnv
from minitensor.tensor import Tensor, as_tensor

LAYOUT = ("....G", ".#.#P", ".....", ".#P..", ".....")
_MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)  # up, right, down, left


class GridWorld(TensorEnv):
    """In `layout`, G is a goal (+1), P a pit (−1), # a wall and . the floor. Any other step costs `cost`.

    An episode starts anywhere on the floor, and sees its cell's number, counted along the rows. With
    probability `slip`, a move goes to one side or the other.
    """

    max_episode_steps = 100

    def __init__(self, layout: Sequence[str] = LAYOUT, slip: float = 0.2, cost: float = 0.04) -> None:
        self.slip = real_number("slip", slip, "[0, 1]")
        cost = real_number("cost", cost)
        text = "".join(layout)
        widths = set(map(len, layout))
        if isinstance(layout, str) or len(widths) != 1 or "." not in text or set(text) - set(".#GP"):
            raise ValueError(
                f"layout must be a list of equally long rows of . # G and P, with a .; got {layout!r}"
            )
        cells = np.array(list(text))
        columns = len(layout[0])
        self.observation_space = Discrete(len(cells))
        self.action_space = Discrete(len(_MOVES))
        self._floor = np.flatnonzero(cells == ".")
        self._goals = cells == "G"
        self._ends = self._goals | (cells == "P")
        self._rewards = np.select([self._goals, self._ends], [1, -1], -cost)

        def destination(cell: int, down: int, right: int) -> int:
            row = cell // columns + down
            column = cell % columns + right
            is_open = 0 <= row < len(layout) and 0 <= column < columns and layout[row][column] != "#"
            return row * columns + column if is_open else cell

        # Where each move from each cell leads, (cells * moves,).
        self._destinations = np.array(
            [destination(cell, *move) for cell in range(len(cells)) for move in _MOVES]
        )

    def start(self, count: int) -> State:
        picks = randint(len(self._floor), size=count)
        return (as_tensor(self._floor, like=picks)[picks],)

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        luck = rand(len(action))
        turn = where(luck < self.slip / 2, 1, where(luck < self.slip, -1, 0))
        move = (action + turn) % len(_MOVES)
        cell = as_tensor(self._destinations, like=luck)[state[0] * len(_MOVES) + move]
        reward = as_tensor(self._rewards, like=luck)[cell]
        terminated = as_tensor(self._ends, like=luck)[cell]
        return (cell,), reward, terminated

    def observe(self, state: State) -> Tensor:
        return state[0]

    def success(self, state: State) -> Tensor:
        return as_tensor(self._goals, like=state[0])[state[0]]
