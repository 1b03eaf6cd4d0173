"""Trust region policy optimisation (Schulman et al., 2015)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from minitensor.config.settings import setting
from minitensor.functions import concat, empty, exp, sqrt, stack, zeros, zeros_like
from minitensor.nn.tangents import tangent
from minitensor.rl.agents.on_policy import MinibatchSettings, OnPolicyAgent, Rollout
from minitensor.tensor import Tensor

_SHRINK, _TRIES = 0.8, 10  # of the line search
_TINY = 1e-20  # so that a zero gradient gives a zero step


@dataclass(frozen=True)
class TRPOSettings(MinibatchSettings):
    max_kl: float = setting(0.01, "the most that one update may change the policy", "(0, inf)")
    cg_steps: int = setting(10, "steps of conjugate gradients towards the natural gradient", 1)
    damping: float = setting(0.1, "added to the Fisher matrix's diagonal", "[0, inf)")


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return concat([tensor.reshape(-1) for tensor in tensors])


def conjugate_gradients(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Nearly solves A x = b, where `product` multiplies by a positive definite A."""
    x, residual, direction, size = zeros_like(b), b, b, (b * b).sum()
    for _ in range(steps):
        image = product(direction)
        length = size / ((direction * image).sum() + _TINY)
        x, residual = x + length * direction, residual - length * image
        size, earlier = (residual * residual).sum(), size
        direction = residual + size / (earlier + _TINY) * direction
    return x


class TRPO(OnPolicyAgent):
    """One step along the natural gradient, as long as `max_kl` allows. Then the critic fits its targets."""

    settings_type = TRPOSettings
    settings: TRPOSettings
    metric_names = (*OnPolicyAgent.metric_names, "kl")

    def _make_optimizers(self) -> None:
        self.critic_optimizer = self._adam(self.critic.parameters(), self.settings.critic_lr)
        with self._own_context():  # a network with no tangent is refused now, and not after a rollout
            inputs, self._start = zeros((1, self._inputs.width)), _flat(self.actor.parameters())
            outputs = self.actor(inputs).shape[1]
            tangent(self.actor, inputs, self._moves(self._start))
        self._old_output = empty((len(self._rows), outputs))
        self._stride, self._accepted = zeros_like(self._start), zeros((), "bool")

    def _moves(self, flat: Tensor) -> dict[int, Tensor]:
        moves = {}
        for parameter in self.actor.parameters():
            moves[id(parameter)], flat = (
                flat[: parameter.size].reshape(parameter.shape),
                flat[parameter.size :],
            )
        return moves

    def _take_gradient(self) -> Tensor:
        gradient = _flat(parameter.grad for parameter in self.actor.parameters())
        self.actor.zero_grad()
        return self._shard.mean(gradient)

    def _fisher_product(self, inputs: Tensor, policy: Any, vector: Tensor) -> Tensor:
        """F v = Jᵀ M J v, for the actor's latest forward pass. J is its Jacobian, and M the KL's Hessian."""
        change = tangent(self.actor, zeros_like(inputs), self._moves(vector))
        self.actor.compute_gradient(policy.fisher_product(change) / len(inputs))
        return self._take_gradient() + self.settings.damping * vector

    def _objective(self, log_prob: Tensor, batch: Rollout) -> tuple[Tensor, Tensor]:
        """ρ A, where ρ = π(a | s) / π_old(a | s). It is its own slope."""
        surrogate = exp(log_prob - batch.log_prob) * batch.advantage
        return surrogate, surrogate

    def _learn(self) -> None:
        self._on_rollout(self._plan)
        for _ in range(_TRIES):
            self._on_rollout(self._try_stride)
            if self._accepted:
                break
        else:
            self._on_rollout(self._go_back)
        self._in_batches(self._critic_step, self.settings.epochs, self.settings.batch_size)

    def _plan(self, rollout: Rollout) -> None:
        """The stride is −F⁻¹ g, scaled so that the KL's quadratic model, ½ sᵀ F s, is max_kl."""
        self._actor_gradient(rollout)
        gradient, output = self._take_gradient(), self.actor(rollout.inputs)
        policy = self._distribution(output)

        def fisher(vector: Tensor) -> Tensor:
            return self._fisher_product(rollout.inputs, policy, vector)

        direction = conjugate_gradients(fisher, -gradient, self.settings.cg_steps)
        curvature = (direction * fisher(direction)).sum()
        self._stride[...] = direction * sqrt(2 * self.settings.max_kl / (abs(curvature) + _TINY))
        self._start[...], self._old_output[...] = _flat(self.actor.parameters()), output

    def _place(self, flat: Tensor) -> None:
        for parameter, values in zip(self.actor.parameters(), self._moves(flat).values(), strict=True):
            parameter[...] = values

    def _try_stride(self, rollout: Rollout) -> None:
        """It is accepted if the loss falls and the true KL is within bounds. The next try is shorter."""
        self._place(self._start + self._stride)
        policy = self._distribution(self.actor.predict(rollout.inputs))
        objective, _ = self._objective(policy.log_prob(rollout.action), rollout)
        loss = -objective.mean() - self.settings.entropy_bonus * policy.entropy().mean()
        kl = policy.divergence_from(self._distribution(self._old_output)).mean()
        rise, kl = self._shard.mean(stack([loss - self._metrics[1], kl]))
        self._metrics[3] = kl
        self._accepted[...] = (rise < 0) & (kl <= self.settings.max_kl)
        self._stride *= _SHRINK

    def _go_back(self, _: Rollout) -> None:
        self._place(self._start)
        self._metrics[3] = 0
