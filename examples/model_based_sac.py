"""A learnt model: SAC that also learns from imagined steps.

    cd examples
    minitensor train Pendulum-v1 --algo model_based_sac:ModelBasedSAC --steps 1000

This follows MBPO (Janner et al., 2019): short rollouts in the model branch off from real observations, and
SAC learns from both kinds of step. The paper keeps an ensemble of Gaussian models and a buffer of imagined
steps. Here one deterministic model imagines afresh for each batch. It predicts single steps, so leave
`n_step` at 1.

It needs fewer real steps than SAC with one update for each step. On a task as small as Pendulum that gain
comes from the many updates, and plain SAC does as well when it is given them too:

    minitensor train Pendulum-v1 --algo sac --steps 1000 --set updates_per_step=20 \\
        --set random_steps=200 --set target_every=4 --set normalize_inputs=false
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import minitensor as mt
from minitensor import Tensor, rl


@dataclass(frozen=True)
class Settings(rl.SAC.settings_type):
    random_steps: int = rl.setting(200, "steps of uniformly random actions at the start", 0)
    updates_per_step: float = rl.setting(20.0, "updates for each real step", "[0, inf)")
    batch_size: int = rl.setting(32, "real steps in one update", 1)
    target_every: int = rl.setting(4, "updates between moves of the target networks", 1)
    # Running statistics move fastest in the first episodes, and the model would have to follow them.
    normalize_inputs: bool = rl.setting(False, "scale each input by its running mean and deviation")
    horizon: int = rl.setting(10, "imagined steps that follow each real observation", 1)
    model_lr: float = rl.setting(0.003, "Adam's learning rate for the model", "[0, inf)", tunable=True)


class ModelBasedSAC(rl.SAC):
    settings_type = Settings
    metric_names = (*rl.SAC.metric_names, "model_loss")

    def build(self, **networks: Any) -> None:
        super().build(**networks)
        # From (s, a), the model predicts s' − s, the reward, and whether the episode terminates.
        self.model = self.mlp(self.input_size + self.action_size, self.input_size + 2)
        self.model_optimizer = self.adam(self.model.parameters(), "model_lr")
        self.model_mse = mt.MSELoss()

    def learn(self, batch: rl.Batch) -> dict[str, Tensor]:
        model_loss = self.fit_model(batch)

        # Short rollouts of the current policy branch off from the real observations.
        batches = [batch.replace(weight=batch.weight * mt.ones_like(batch.reward))]  # a weight for each row
        observation = batch.observation
        for _ in range(self.settings.horizon):
            imagined = self.imagine(observation)
            batches.append(imagined)
            observation = imagined.next_observation

        return super().learn(join(batches)) | {"model_loss": model_loss}

    def fit_model(self, batch: rl.Batch) -> Tensor:
        """Takes one gradient step of the model, on real steps alone."""
        change = batch.next_observation - batch.observation
        terminated = mt.where(batch.discount == 0, 1.0, 0.0)
        target = mt.concat([change, batch.reward, terminated], axis=1)
        prediction = self.model(mt.concat([batch.observation, batch.action], axis=1))
        loss = self.model_mse(prediction, target)
        self.model.compute_gradient(self.model_mse.compute_gradient())
        self.apply_gradients(self.model_optimizer)
        return loss

    def imagine(self, observation: Tensor) -> rl.Batch:
        """One step of the policy in the model, from each observation."""
        action = self.behavior.choose(observation, explore=True)
        prediction = self.model.predict(mt.concat([observation, action], axis=1))
        change = prediction[:, :-2]
        reward = prediction[:, -2:-1]
        terminated = prediction[:, -1:] > 0.5
        return rl.Batch(
            observation=observation,
            action=action,
            reward=reward,
            next_observation=observation + change,
            discount=mt.where(terminated, 0.0, self.settings.gamma),
            weight=mt.ones_like(reward),
        )


def join(batches: list[rl.Batch]) -> rl.Batch:
    """The first batch, with the others' steps after its own."""
    fields = {}
    for name in ("observation", "action", "reward", "next_observation", "discount", "weight"):
        fields[name] = mt.concat([getattr(batch, name) for batch in batches])
    return batches[0].replace(**fields)
