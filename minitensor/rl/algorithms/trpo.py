"""Trust region policy optimisation (Schulman et al., 2015)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from minitensor.config.settings import setting
from minitensor.functions import concat, empty, exp, sqrt, stack, zeros, zeros_like
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import tangent
from minitensor.parameter import Parameter
from minitensor.rl.algorithms.policy_gradient import MinibatchSettings, PolicyGradient
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.networks import evaluation_mode
from minitensor.rl.weights import views_into
from minitensor.tensor import Tensor

_BACKTRACKS = 10  # the most steps that the line search tries
_SHRINK = 0.8  # from each of them to the next
_TINY = 1e-20  # so that a zero gradient gives a zero step


@dataclass(frozen=True)
class TRPOSettings(MinibatchSettings):
    max_kl: float = setting(0.01, "the most that one update may change the policy", "(0, inf)", tunable=True)
    cg_steps: int = setting(10, "steps of conjugate gradients towards the natural gradient", 1)
    damping: float = setting(0.1, "added to the Fisher matrix's diagonal", "[0, inf)", tunable=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent != "off":
            raise ValueError("TRPO has no recurrent form: use ppo, or the setting history")


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return concat([tensor.reshape(-1) for tensor in tensors])


def conjugate_gradients(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Nearly solves A x = b, where `product` multiplies by a positive definite A."""
    x = zeros_like(b)
    residual = b
    direction = b
    squared_norm = (b * b).sum()
    for _ in range(steps):
        image = product(direction)
        alpha = squared_norm / ((direction * image).sum() + _TINY)
        x = x + alpha * direction
        residual = residual - alpha * image
        earlier_norm = squared_norm
        squared_norm = (residual * residual).sum()
        direction = residual + squared_norm / (earlier_norm + _TINY) * direction
    return x


class TRPO(PolicyGradient):
    """One step along the natural gradient, as long as `max_kl` allows. Then the critic fits its targets.

    The actor stays in evaluation mode, since the line search compares its outputs from pass to pass. An
    image encoder is part of the policy: it moves within the trust region, and the critic leaves it alone.
    """

    settings_type = TRPOSettings
    metric_names = (*PolicyGradient.metric_names, "kl")
    preset_tables = ("on_policy", "trpo")

    @evaluation_mode()
    def build_actor_optimizer(self) -> None:
        """The line search stands in for one. These tensors pass from each of its recordings to the next."""
        observation = zeros((1, self.input_size))
        self._old_weights = _flat(self._policy_parameters())
        self._old_output = empty((len(self.rollout_steps), self.actor(observation).shape[1]))
        self._old_loss = zeros(())
        self._change = zeros_like(self._old_weights)
        self._is_accepted = zeros((), "bool")
        # A network with no tangent is refused now, and not after a rollout.
        tangent(self.actor, observation, self._by_parameter(self._change))

    def _policy_parameters(self) -> list[Parameter]:
        return self.actor.parameters() + (self.image_encoder.parameters() if self.image_encoder else [])

    def encoder_weight(self, network: Layer, inputs: Tensor) -> float:
        return 0.0 if network is self.critic else 1.0

    def learn_rollout(self) -> None:
        if not self._rates.is_warming_up:
            self._step_actor()
        self.in_minibatches(self.learn_critic, self.settings.epochs, self.settings.batch_size)

    def _step_actor(self) -> None:
        self.on_rollout(self.learn)
        for _ in range(_BACKTRACKS):
            self.on_rollout(self._make_change)
            self.on_rollout(self._try_change)
            if self._is_accepted:
                break
        else:
            self.on_rollout(self._undo_change)

    def objective(self, log_prob: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """ρ A, where ρ = π(a | s) / π_old(a | s). It is its own derivative by log π."""
        surrogate = exp(log_prob - batch.log_prob) * batch.advantage
        return surrogate, surrogate

    @evaluation_mode()
    def learn(self, batch: Batch) -> Losses:
        """Propose the change s = −F⁻¹ g, scaled so that the KL's quadratic model, ½ sᵀ F s, is max_kl."""
        losses = self.actor_gradient(batch)
        gradient = self._take_gradient()
        output = self.actor(batch.observation)
        policy = self.distribution(output, batch)

        def fisher(vector: Tensor) -> Tensor:
            return self.fisher_product(batch.observation, policy, vector)

        direction = conjugate_gradients(fisher, -gradient, self.settings.cg_steps)
        curvature = (direction * fisher(direction)).sum()
        self._change[...] = direction * sqrt(2 * self.settings.max_kl / (abs(curvature) + _TINY))
        self._old_weights[...] = _flat(self._policy_parameters())
        self._old_output[...] = output
        self._old_loss[...] = losses["actor_loss"]
        return losses

    def fisher_product(self, observation: Tensor, policy: Any, vector: Tensor) -> Tensor:
        """F v = Jᵀ M J v, for the actor's latest forward pass. J is its Jacobian, and M the KL's Hessian."""
        moves = self._by_parameter(vector)
        input_change = self.image_pass.tangent(moves) if self.image_pass else zeros_like(observation)
        output_change = tangent(self.actor, input_change, moves)
        self.actor.compute_gradient(policy.fisher_product(output_change) / len(observation))
        damped: Tensor = self._take_gradient() + self.settings.damping * vector
        return damped

    def _make_change(self, batch: Batch) -> Losses:
        self._set_weights(self._old_weights + self._change)
        return {}

    def _try_change(self, batch: Batch) -> Losses:
        """It is accepted if the loss falls and the true KL is within bounds. The next try is shorter."""
        policy = self.distribution(self.actor.predict(batch.observation), batch)
        objective, _ = self.objective(policy.log_prob(batch.action), batch)
        loss = -objective.mean() - self.settings.entropy_bonus * policy.entropy().mean()
        kl = policy.divergence_from(self.distribution(self._old_output, batch)).mean()
        rise, kl = self.shard.mean(stack([loss - self._old_loss, kl]))
        self._is_accepted[...] = (rise < 0) & (kl <= self.settings.max_kl)
        self._change *= _SHRINK
        return {"kl": kl}

    def _undo_change(self, batch: Batch) -> Losses:
        self._set_weights(self._old_weights)
        return {"kl": zeros(())}

    def _take_gradient(self) -> Tensor:
        if self.image_pass:
            self.image_pass.compute_gradient()
        parameters = self._policy_parameters()
        gradient = _flat(parameter.grad for parameter in parameters)
        for parameter in parameters:
            parameter.grad = None
        return self.shard.mean(gradient)

    def _by_parameter(self, flat: Tensor) -> dict[int, Tensor]:
        parameters = self._policy_parameters()
        return dict(zip(map(id, parameters), views_into(flat, parameters), strict=True))

    def _set_weights(self, flat: Tensor) -> None:
        parameters = self._policy_parameters()
        for parameter, values in zip(parameters, views_into(flat, parameters), strict=True):
            parameter[...] = values
