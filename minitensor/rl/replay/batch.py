"""What sampling a replay buffer gives."""

from __future__ import annotations

from minitensor.envs.steps import Columns
from minitensor.functions import where
from minitensor.tensor import Tensor


class Fields:
    """Views of rows (..., width). Observations are flattened, and actions encoded."""

    def __init__(self, rows: Tensor, columns: Columns) -> None:
        layout = columns.observations
        self.rows = rows
        self.state, self.next_state = rows[..., columns.state], rows[..., columns.next_state]
        self.observation = self.state[..., layout.proper]
        self.next_observation = self.next_state[..., layout.proper]
        self.desired_goal = self.state[..., layout.desired]
        self.next_desired_goal = self.next_state[..., layout.desired]
        self.achieved_goal = self.state[..., layout.achieved]
        self.next_achieved_goal = self.next_state[..., layout.achieved]
        self.action = rows[..., columns.action]
        self.reward = rows[..., columns.reward, None]
        self.terminated = rows[..., columns.terminated, None]  # 1 or 0; a time limit is not termination


class Batch(Fields):
    """A one-step or n-step target is reward + discount · value(next state). Each field is (batch, width).

    It is made from `chains` (steps, batch, width): each transition, then the steps after it, as far as
    `exists` (steps, batch) says that the episode has any.
    """

    def __init__(
        self, chains: Tensor, exists: Tensor, slots: Tensor, weight: Tensor, columns: Columns, gamma: float
    ) -> None:
        super().__init__(chains[0], columns)
        self.slots = slots  # (batch,), for `prioritize`
        self.weight = weight[:, None]  # of each transition's loss, to undo the bias of priorities
        self._first_reward = self.reward.copy() if len(chains) > 1 else self.reward  # one step's
        self.discount = gamma - gamma * self.terminated
        for step in range(1, len(chains)):
            later, goes_on = Fields(chains[step], columns), exists[step][:, None] & (self.terminated == 0)
            self.reward += goes_on * self.discount * later.reward
            self.next_state[...] = where(goes_on, later.next_state, self.next_state)
            self.terminated[...] = where(goes_on, later.terminated, self.terminated)
            self.discount = where(goes_on, self.discount * gamma * (1 - later.terminated), self.discount)
