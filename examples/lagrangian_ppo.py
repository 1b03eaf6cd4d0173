"""An agent from nothing: PPO with a limit on the mean of `info["cost"]`.

    cd examples
    minitensor train small_tasks:Highway --algo lagrangian_ppo:LagrangianPPO --steps 30k --out careful
    minitensor plot careful --y cost

This is PPO-Lagrangian (Ray, Achiam and Amodei, 2019), with the limit on the cost of a step. The policy climbs
reward − λ cost, while the multiplier λ rises if the cost is over the limit, and falls if it is under.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import minitensor as mt
from minitensor import Tensor, rl


@dataclass(frozen=True)
class Settings(rl.OnPolicyAgent.settings_type):
    gamma: float = rl.setting(0.9, "discount for each step", "[0, 1)", tunable=True)
    rollout: int = rl.setting(500, "steps for each update", 1)
    epochs: int = rl.setting(5, "passes over each rollout", 1)
    batch_size: int = rl.setting(125, "steps in one gradient step", 1)
    lr: float = rl.setting(0.001, "Adam's learning rate", "[0, inf)", tunable=True)
    gae_lambda: float = rl.setting(0.9, "GAE's decay", "[0, 1]", tunable=True)
    clip_range: float = rl.setting(0.2, "PPO's ε", "(0, 1)", tunable=True)
    entropy_bonus: float = rl.setting(0.05, "weight of the policy's entropy", "[0, inf)", tunable=True)
    cost_limit: float = rl.setting(0.25, "the most that a step may cost on average", "[0, inf)", tunable=True)
    margin: float = rl.setting(0.1, "share of the limit to stay under it by", "[0, 1)", tunable=True)
    multiplier_lr: float = rl.setting(0.5, "the Lagrange multiplier's step size", "[0, inf)", tunable=True)


class GaussianActor(rl.Actor):
    def choose(self, observation: Tensor, explore: bool) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        output = self.network.predict(observation)  # (batch, means and then log deviations)
        if not explore:
            return output[:, : self.actions.outputs]
        policy = rl.Gaussian(output)
        action = policy.sample()
        return action, {"log_prob": policy.log_prob(action)}


class LagrangianPPO(rl.OnPolicyAgent):
    settings_type = Settings
    action_spaces = ("Box",)
    info_keys = ("cost",)
    extras: ClassVar = {"log_prob": 1}
    metric_names = ("actor_loss", "critic_loss", "cost", "multiplier")

    def build(self) -> None:
        self.actor = self.mlp(self.input_size, 2 * self.actions.outputs)
        self.critic = self.mlp(self.input_size, 2)  # the values of the reward and of the cost
        self.actor_optimizer = self.adam(self.actor.parameters(), "lr")
        self.critic_optimizer = self.adam(self.critic.parameters(), "lr")
        self.mse = mt.MSELoss()
        self.mean_cost = mt.zeros(())
        self.multiplier = mt.zeros(())

    def make_actor(self) -> rl.Actor:
        return GaussianActor(self, self.actor)

    def prepare(self, steps: rl.Batch) -> rl.Batch:
        # Dual ascent: λ ← max(0, λ + η (cost − limit)). The cost swings, so it aims under the limit.
        self.mean_cost[...] = self.batch_mean(steps.cost)
        excess = self.mean_cost - (1 - self.settings.margin) * self.settings.cost_limit
        self.multiplier[...] = mt.maximum(self.multiplier + self.settings.multiplier_lr * excess, 0)

        values = self.critic.predict(steps.observation)  # (steps, 2)
        next_values = self.critic.predict(steps.next_observation)
        reward_advantage = self.advantage(steps, steps.reward, values[:, :1], next_values[:, :1])
        cost_advantage = self.advantage(steps, steps.cost, values[:, 1:], next_values[:, 1:])
        returns = values + mt.concat([reward_advantage, cost_advantage], axis=1)

        # The Lagrangian's advantage, with mean 0 and deviation 1.
        advantage = reward_advantage - self.multiplier * cost_advantage
        centred = advantage - self.batch_mean(advantage)
        deviation = mt.sqrt(self.batch_mean(centred**2))
        return steps.replace(advantage=centred / (deviation + 1e-8), returns=returns)

    def advantage(self, steps: rl.Batch, reward: Tensor, value: Tensor, next_value: Tensor) -> Tensor:
        """GAE, from the TD errors r + γ V(s') − V(s)."""
        gamma = self.settings.gamma
        errors = reward + gamma * (1 - steps.terminated) * next_value - value
        return rl.gae(errors, steps.goes_on, gamma * self.settings.gae_lambda, steps.longest)

    def learn_rollout(self) -> None:
        self.in_minibatches(self.learn, epochs=self.settings.epochs, batch_size=self.settings.batch_size)

    def learn(self, batch: rl.Batch) -> dict[str, Tensor]:
        # The critic regresses on both returns.
        critic_loss = self.mse(self.critic(batch.observation), batch.returns)
        self.critic.compute_gradient(self.mse.compute_gradient())

        # The actor climbs min(ρ A, clip(ρ) A) + β H, where ρ = π / π_old and H is the entropy.
        policy = rl.Gaussian(self.actor(batch.observation))
        ratio = mt.exp(policy.log_prob(batch.action) - batch.log_prob)
        unclipped = ratio * batch.advantage
        clipped = ratio.clip(1 - self.settings.clip_range, 1 + self.settings.clip_range) * batch.advantage
        actor_loss = -(mt.minimum(unclipped, clipped) + self.settings.entropy_bonus * policy.entropy()).mean()

        # The derivative of ρ A by log π is ρ A. Where the clipped term is the smaller, it is 0.
        d_log_prob = -mt.where(unclipped <= clipped, unclipped, 0) / len(ratio)
        d_entropy = -self.settings.entropy_bonus / len(ratio)
        self.actor.compute_gradient(policy.gradient(batch.action, d_log_prob, d_entropy))

        self.apply_gradients(self.actor_optimizer, self.critic_optimizer, max_norm=0.5)
        return {
            "actor_loss": actor_loss,
            "critic_loss": critic_loss,
            "cost": self.mean_cost,
            "multiplier": self.multiplier,
        }
