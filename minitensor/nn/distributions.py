"""Distributions over actions, made from a network's output, each with its derivatives by that output.

Log-probabilities, entropies and divergences are (batch, 1), summed over an action's elements.
"""

from __future__ import annotations

import math

from minitensor.functions import arange, concat, exp, log, tanh
from minitensor.random import rand, randn
from minitensor.tensor import Tensor

_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)
_LOG_STD_RANGE = -10.0, 2.0  # of a squashed Gaussian, whose network could otherwise overflow it


def _summed(terms: Tensor) -> Tensor:
    rows = terms.reshape(len(terms), -1)
    return rows if rows.shape[1] == 1 else rows.sum(axis=1, keepdims=True)


def _halves(output: Tensor) -> tuple[Tensor, Tensor]:
    return output[:, : output.shape[1] // 2], output[:, output.shape[1] // 2 :]


class Gaussian:
    """The output is the means, then the logarithms of the deviations."""

    def __init__(self, output: Tensor) -> None:
        self.mean, self.log_std = _halves(output)
        self.std = exp(self.log_std)

    def sample(self) -> Tensor:
        """One action for each row."""
        return self.mean + self.std * randn(self.mean.shape, dtype=self.mean.dtype)

    def log_prob(self, action: Tensor) -> Tensor:
        """log π(action)"""
        z = (action - self.mean) / self.std
        return _summed(-0.5 * z * z - self.log_std - _LOG_ROOT_TAU)

    def entropy(self) -> Tensor:
        """−E[log π]"""
        return _summed(self.log_std + (0.5 + _LOG_ROOT_TAU))

    def gradient(self, action: Tensor, d_log_prob: Tensor, d_entropy: float | Tensor = 0) -> Tensor:
        """By the output, given a loss's derivatives by `log_prob(action)` and by `entropy()`."""
        z = (action - self.mean) / self.std
        return concat([d_log_prob * z / self.std, d_log_prob * (z * z - 1) + d_entropy], axis=1)

    def divergence_from(self, old: Gaussian) -> Tensor:
        """KL(old ‖ self)"""
        spread = (old.std**2 + (old.mean - self.mean) ** 2) / (2 * self.std**2)
        return _summed(self.log_std - old.log_std + spread - 0.5)

    def fisher_product(self, change: Tensor) -> Tensor:
        """The divergence's Hessian by the output, at old = self, times `change`."""
        of_mean, of_log_std = _halves(change)
        return concat([of_mean / self.std**2, 2 * of_log_std], axis=1)


class Categorical:
    """A softmax over each element's scores, (batch, elements, choices). An action holds their indices."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        shifted = scores - scores.max(axis=2, keepdims=True)  # so that exp cannot overflow
        self.log_p = shifted - log(exp(shifted).sum(axis=2, keepdims=True))
        self.p = exp(self.log_p)

    def sample(self) -> Tensor:
        """The best choice after Gumbel noise is a draw from the softmax. A NaN score gives a NaN."""
        noisy = self._scores - log(-log(rand(self.p.shape, dtype=self.p.dtype)))
        return noisy.argmax(axis=2).astype(noisy.dtype) + 0 * self._scores.sum(axis=2)

    def _one_hot(self, action: Tensor) -> Tensor:
        return (action[:, :, None] == arange(self.p.shape[2], dtype=action.dtype)).astype(self.p.dtype)

    def log_prob(self, action: Tensor) -> Tensor:
        """log π(action)"""
        return _summed(self._one_hot(action) * self.log_p)

    def entropy(self) -> Tensor:
        """−E[log π]"""
        return -_summed(self.p * self.log_p)

    def gradient(self, action: Tensor, d_log_prob: Tensor, d_entropy: float | Tensor = 0) -> Tensor:
        """By the output, given a loss's derivatives by `log_prob(action)` and by `entropy()`."""
        d_scores = d_log_prob[:, :, None] * (self._one_hot(action) - self.p)
        if isinstance(d_entropy, Tensor) or d_entropy:
            terms = self.p * self.log_p
            d_scores = d_scores - d_entropy * (terms - self.p * terms.sum(axis=2, keepdims=True))
        return d_scores.reshape(len(action), -1)

    def divergence_from(self, old: Categorical) -> Tensor:
        """KL(old ‖ self)"""
        return _summed(old.p * (old.log_p - self.log_p))

    def fisher_product(self, change: Tensor) -> Tensor:
        """(diag p − p pᵀ) change"""
        weighted = self.p * change.reshape(self.p.shape)
        return (weighted - self.p * weighted.sum(axis=2, keepdims=True)).reshape(change.shape)


class SquashedSample:
    """action = tanh(mean + std · noise), which is differentiable in the output: the means, then log std."""

    def __init__(self, output: Tensor, noise: Tensor) -> None:
        mean, self._unclipped = _halves(output)
        self._log_std = self._unclipped.clip(*_LOG_STD_RANGE)
        self._offset = exp(self._log_std) * noise
        u = mean + self._offset
        self.action = tanh(u)
        # log(1 − tanh² u), in a form that stays finite where tanh u rounds to 1
        log_slope = 2 * (math.log(2) - abs(u) - log(1 + exp(-2 * abs(u))))
        self.log_prob = _summed(-0.5 * noise * noise - self._log_std - log_slope - _LOG_ROOT_TAU)

    def gradient(self, d_action: Tensor, d_log_prob: Tensor) -> Tensor:
        """By the output. The derivative of −log(1 − tanh² u) is 2 tanh u."""
        d_u = d_action * (1 - self.action * self.action) + 2 * d_log_prob * self.action
        d_log_std = (d_u * self._offset - d_log_prob) * (self._log_std == self._unclipped)
        return concat([d_u, d_log_std], axis=1)
