"""Distributions over actions, made from a network's output, with gradients with respect to that output.

Log-probabilities, entropies and divergences are (batch, 1), summed over an action's elements.
"""

from __future__ import annotations

import math

from minitensor.functions import arange, concat, exp, log, maximum, tanh
from minitensor.random import rand, randn
from minitensor.tensor import Tensor

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_LEAST_DRAW = 1e-30  # a draw of 0 would give a score of −∞, below that of a masked choice
_LOG_STD_RANGE = -10.0, 2.0  # of a squashed Gaussian, whose network could otherwise overflow it


def _summed(terms: Tensor) -> Tensor:
    """(batch, ...) to (batch, 1)"""
    rows = terms.reshape(len(terms), -1)
    return rows if rows.shape[1] == 1 else rows.sum(axis=1, keepdims=True)


def _halves(output: Tensor) -> tuple[Tensor, Tensor]:
    half = output.shape[1] // 2
    return output[:, :half], output[:, half:]


class Gaussian:
    """A diagonal Gaussian. The output, (batch, 2 × actions), is the means and then the log stds."""

    def __init__(self, output: Tensor) -> None:
        self.mean, self.log_std = _halves(output)
        self.std = exp(self.log_std)

    def sample(self) -> Tensor:
        """One action for each row."""
        return self.mean + self.std * randn(self.mean.shape, dtype=self.mean.dtype)

    def log_prob(self, action: Tensor) -> Tensor:
        """log π(action)"""
        z = (action - self.mean) / self.std
        return _summed(-0.5 * z * z - self.log_std - _LOG_SQRT_2PI)

    def entropy(self) -> Tensor:
        """−E[log π]"""
        return _summed(self.log_std + (0.5 + _LOG_SQRT_2PI))

    def gradient(self, action: Tensor, d_log_prob: Tensor, d_entropy: float | Tensor = 0) -> Tensor:
        """d loss / d output, given the loss's gradients for `log_prob(action)` and `entropy()`."""
        z = (action - self.mean) / self.std
        d_mean = d_log_prob * z / self.std
        d_log_std = d_log_prob * (z * z - 1) + d_entropy
        return concat([d_mean, d_log_std], axis=1)

    def divergence_from(self, old: Gaussian) -> Tensor:
        """KL(old ‖ self)"""
        quadratic = (old.std**2 + (old.mean - self.mean) ** 2) / (2 * self.std**2)
        return _summed(self.log_std - old.log_std + quadratic - 0.5)

    def fisher_product(self, change: Tensor) -> Tensor:
        """The Fisher matrix times `change`. It is the KL's Hessian in the output, at old = self."""
        mean_change, log_std_change = _halves(change)
        return concat([mean_change / self.std**2, 2 * log_std_change], axis=1)


class Categorical:
    """A softmax over logits of (batch, elements, choices). An action holds an index for each element."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        shifted = scores - scores.max(axis=2, keepdims=True)  # so that exp cannot overflow
        self.log_p = shifted - log(exp(shifted).sum(axis=2, keepdims=True))
        self.p = exp(self.log_p)

    def sample(self) -> Tensor:
        """One action for each row, by the Gumbel-max trick."""
        uniform = maximum(rand(self.p.shape, dtype=self.p.dtype), _LEAST_DRAW)
        noisy = self._scores - log(-log(uniform))
        action = noisy.argmax(axis=2).astype(noisy.dtype)
        # argmax hides a NaN logit. Adding 0 × the logits passes it on, so that divergence is noticed.
        return action + 0 * self._scores.sum(axis=2)

    def _one_hot(self, action: Tensor) -> Tensor:
        return (action[:, :, None] == arange(self.p.shape[2], dtype=action.dtype)).astype(self.p.dtype)

    def log_prob(self, action: Tensor) -> Tensor:
        """log π(action)"""
        return _summed(self._one_hot(action) * self.log_p)

    def entropy(self) -> Tensor:
        """−E[log π]"""
        return -_summed(self.p * self.log_p)

    def gradient(self, action: Tensor, d_log_prob: Tensor, d_entropy: float | Tensor = 0) -> Tensor:
        """d loss / d output, given the loss's gradients for `log_prob(action)` and `entropy()`."""
        d_scores = d_log_prob[:, :, None] * (self._one_hot(action) - self.p)
        if isinstance(d_entropy, Tensor) or d_entropy != 0:
            # d entropy / d logits = −(p log p − p Σ p log p)
            p_log_p = self.p * self.log_p
            d_scores = d_scores - d_entropy * (p_log_p - self.p * p_log_p.sum(axis=2, keepdims=True))
        return d_scores.reshape(len(action), -1)

    def divergence_from(self, old: Categorical) -> Tensor:
        """KL(old ‖ self)"""
        return _summed(old.p * (old.log_p - self.log_p))

    def fisher_product(self, change: Tensor) -> Tensor:
        """The Fisher matrix, diag(p) − p pᵀ, times `change`."""
        weighted = self.p * change.reshape(self.p.shape)
        return (weighted - self.p * weighted.sum(axis=2, keepdims=True)).reshape(change.shape)


class Mixed:
    """A `Gaussian` for an action's first elements, and an independent `Categorical` for the rest.

    The output is the means, then the logits, then the log stds.
    """

    def __init__(self, gaussian: Gaussian, categorical: Categorical) -> None:
        self.gaussian = gaussian
        self.categorical = categorical
        self._means = gaussian.mean.shape[1]

    def _in_output_order(self, of_gaussian: Tensor, of_categorical: Tensor) -> Tensor:
        of_means, of_log_stds = _halves(of_gaussian)
        return concat([of_means, of_categorical, of_log_stds], axis=1)

    def sample(self) -> Tensor:
        return concat([self.gaussian.sample(), self.categorical.sample()], axis=1)

    def log_prob(self, action: Tensor) -> Tensor:
        numbers, choices = action[:, : self._means], action[:, self._means :]
        return self.gaussian.log_prob(numbers) + self.categorical.log_prob(choices)

    def entropy(self) -> Tensor:
        return self.gaussian.entropy() + self.categorical.entropy()

    def gradient(self, action: Tensor, d_log_prob: Tensor, d_entropy: float | Tensor = 0) -> Tensor:
        numbers, choices = action[:, : self._means], action[:, self._means :]
        return self._in_output_order(
            self.gaussian.gradient(numbers, d_log_prob, d_entropy),
            self.categorical.gradient(choices, d_log_prob, d_entropy),
        )

    def divergence_from(self, old: Mixed) -> Tensor:
        return self.gaussian.divergence_from(old.gaussian) + self.categorical.divergence_from(old.categorical)

    def fisher_product(self, change: Tensor) -> Tensor:
        means = self._means
        return self._in_output_order(
            self.gaussian.fisher_product(concat([change[:, :means], change[:, -means:]], axis=1)),
            self.categorical.fisher_product(change[:, means:-means]),
        )


class SquashedSample:
    """SAC's reparameterised sample, action = tanh(mean + std · noise). The output is as for `Gaussian`."""

    def __init__(self, output: Tensor, noise: Tensor) -> None:
        mean, self._unclipped = _halves(output)
        self._log_std = self._unclipped.clip(*_LOG_STD_RANGE)
        self._offset = exp(self._log_std) * noise
        u = mean + self._offset
        self.action = tanh(u)
        # log(1 − tanh² u), in a form that stays finite where tanh u rounds to 1
        log_slope = 2 * (math.log(2) - abs(u) - log(1 + exp(-2 * abs(u))))
        self.log_prob = _summed(-0.5 * noise * noise - self._log_std - log_slope - _LOG_SQRT_2PI)

    def gradient(self, d_action: Tensor, d_log_prob: Tensor) -> Tensor:
        """d loss / d output. The derivative of −log(1 − tanh² u) is 2 tanh u."""
        d_u = d_action * (1 - self.action * self.action) + 2 * d_log_prob * self.action
        d_log_std = d_u * self._offset - d_log_prob
        is_unclipped = self._log_std == self._unclipped  # no gradient passes through the clip
        return concat([d_u, d_log_std * is_unclipped], axis=1)
