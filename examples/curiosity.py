"""A change to a built-in agent: PPO with a curiosity bonus.

    cd examples
    minitensor train small_tasks:CombinationLock --algo curiosity:CuriousPPO --steps 20k
    minitensor train small_tasks:CombinationLock --algo ppo --steps 20k \\
        --set rollout=512 --set epochs=4 --set gamma=0.95 --set entropy_bonus=0.1

This is random network distillation (Burda et al., 2018). A predictor learns to match a fixed random network
on the observations that the agent visits. Its error is large where the agent has seldom been, and is added to
the reward. The paper also gives the bonus a critic of its own; here one critic values the sum.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import minitensor as mt
from minitensor import Tensor, rl


@dataclass(frozen=True)
class Settings(rl.PPO.settings_type):
    rollout: int = rl.setting(512, "steps for each update", 1)
    epochs: int = rl.setting(4, "passes over each rollout", 1)
    gamma: float = rl.setting(0.95, "discount for each step", "[0, 1)", tunable=True)
    # The bonus rewards only what is found, so the policy must stay random enough to find more.
    entropy_bonus: float = rl.setting(0.1, "weight of the policy's entropy", "[0, inf)", tunable=True)
    curiosity: float = rl.setting(0.01, "weight of the bonus in the reward", "[0, inf)", tunable=True)
    features: int = rl.setting(16, "outputs of the random network", 1)
    predictor_lr: float = rl.setting(
        0.001, "Adam's learning rate for the predictor", "[0, inf)", tunable=True
    )


class CuriousPPO(rl.PPO):
    settings_type = Settings
    metric_names = (*rl.PPO.metric_names, "predictor_loss")

    def build(self, **networks: Any) -> None:
        super().build(**networks)
        self.random_network = self.mlp(self.input_size, self.settings.features)  # never trained
        self.predictor = self.mlp(self.input_size, self.settings.features)
        self.predictor_optimizer = self.adam(self.predictor.parameters(), "predictor_lr")
        self.predictor_mse = mt.MSELoss()
        self.rollouts = mt.zeros(())
        self.mean_square_error = mt.zeros(())

    def prepare(self, steps: rl.Batch) -> rl.Batch:
        # The novelty of a step is ‖f̂(s') − f(s')‖², where f is the random network and f̂ the predictor.
        features = self.random_network.predict(steps.next_observation)
        predicted = self.predictor.predict(steps.next_observation)
        novelty = ((predicted - features) ** 2).mean(axis=1, keepdims=True)  # (steps, 1)

        # The novelty's units are arbitrary, so it is divided by its root mean square over the run so far.
        self.rollouts += 1
        self.mean_square_error += (self.batch_mean(novelty**2) - self.mean_square_error) / self.rollouts
        bonus = novelty / (mt.sqrt(self.mean_square_error) + 1e-8)

        # PPO keeps only the fields that it learns from, and the predictor needs one more.
        batch = super().prepare(steps.replace(reward=steps.reward + self.settings.curiosity * bonus))
        return batch.replace(next_observation=steps.next_observation)

    def learn(self, batch: rl.Batch) -> dict[str, Tensor]:
        # The predictor regresses on the random network, so a visited observation stops being novel.
        features = self.random_network.predict(batch.next_observation)
        predictor_loss = self.predictor_mse(self.predictor(batch.next_observation), features)
        self.predictor.compute_gradient(self.predictor_mse.compute_gradient())
        self.apply_gradients(self.predictor_optimizer)

        return super().learn(batch) | {"predictor_loss": predictor_loss}
