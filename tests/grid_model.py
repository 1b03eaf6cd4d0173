"""The grid world, solved exactly."""

import numpy as np

from minitensor.tasks.grid_world import LAYOUT


def grid_model():
    """Chances (cell, action, next cell), from the description alone."""
    cells, chances = "".join(LAYOUT), np.zeros((25, 4, 25))
    for cell, action, (turn, chance) in [
        (c, a, t) for c in range(25) for a in range(4) for t in ((0, 0.8), (1, 0.1), (3, 0.1))
    ]:
        row, column = np.add(divmod(cell, 5), [(-1, 0), (0, 1), (1, 0), (0, -1)][(action + turn) % 4])
        blocked = not (0 <= row < 5 and 0 <= column < 5) or cells[5 * row + column] == "#"
        chances[cell, action, cell if blocked else 5 * row + column] += chance
    rewards = np.array([{"G": 1, "P": -1}.get(cell, -0.04) for cell in cells])
    return chances, rewards, np.array([cell == "." for cell in cells])


def value_iteration(gamma, policy=None):
    (chances, rewards, floor), values = grid_model(), np.zeros(25)
    for _ in range(500):
        q = chances @ (rewards + gamma * floor * values)
        values = q.max(axis=1) if policy is None else q[np.arange(25), policy]
    return values[floor]


def shortfall(policy):
    """How much less than the best one a policy earns from a random start."""
    return value_iteration(0.99).mean() - value_iteration(0.99, policy(np.arange(25))).mean()
