"""What sampling a replay buffer gives."""

from __future__ import annotations

from minitensor.functions import where
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor


class Sample:
    """Transitions, whose target is reward + discount · value(next observation). Fields are (count, width).

    It is made from `chains` (n_step, count): each transition, and then the steps after it. `exists` has the
    same shape, and says which of those the episode has.
    """

    def __init__(self, chains: Steps, exists: Tensor, slots: Tensor, weight: Tensor, gamma: float) -> None:
        self.steps = chains.select(0)
        self.slots = slots  # (count,), for `prioritize`
        self.weight = weight[:, None]  # of each transition's loss, to undo the bias of priorities
        self.action: Tensor = self.steps["action"]
        self.reward: Tensor = self.steps["reward"][:, None]
        self.terminated: Tensor = self.steps["terminated"][:, None]  # a time limit is not termination
        self.discount = gamma - gamma * self.terminated
        self.first_reward = self.reward.copy() if len(chains) > 1 else self.reward
        for n in range(1, len(chains)):
            self._add_step(chains.select(n), exists[n][:, None], gamma)

        layout = chains.schema.observations
        before: Tensor = self.steps["observation"]
        after: Tensor = self.steps["next_observation"]
        self.observation = before[:, layout.proper]
        self.desired_goal = before[:, layout.desired]
        self.achieved_goal = before[:, layout.achieved]
        self.next_observation = after[:, layout.proper]
        self.next_desired_goal = after[:, layout.desired]
        self.next_achieved_goal = after[:, layout.achieved]

    def _add_step(self, later: Steps, exists: Tensor, gamma: float) -> None:
        """Extend each transition by one step, unless its episode has ended."""
        goes_on = exists & (self.terminated == 0)
        terminated = later["terminated"][:, None]
        self.reward += goes_on * self.discount * later["reward"][:, None]
        self.steps["next_observation"] = where(
            goes_on, later["next_observation"], self.steps["next_observation"]
        )
        self.terminated[...] = where(goes_on, terminated, self.terminated)
        self.discount = where(goes_on, self.discount * gamma * (1 - terminated), self.discount)
