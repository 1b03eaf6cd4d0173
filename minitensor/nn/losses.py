"""Losses. Calling one gives a scalar tensor, and `compute_gradient()` gives its gradient."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from minitensor.backends import dispatch, recording
from minitensor.checks import real_number, unknown, whole_number
from minitensor.functions import exp, log1p, maximum, sigmoid, sign, where
from minitensor.nn import bookkeeping
from minitensor.nn.layer import refuse_tuple
from minitensor.nn.softmax import log_softmax
from minitensor.tensor import Tensor, as_tensor, wrap

_BINARY_ADVICE = "For two classes with one logit a row, you want binary cross-entropy: use BCEWithLogitsLoss"
_AXIS_ADVICE = "Classes go on the last axis: transpose PyTorch's (N, C, H, W) with x.transpose(0, 2, 3, 1)"


class Loss(ABC):
    """Call it on a prediction and a target, then ask for the gradient of that call."""

    latest_forward_pass: bookkeeping.ForwardPass | None = None
    _takes_sum = False

    def __init__(self, *, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum"):
            raise unknown("reduction", reduction, ("mean", "sum"), similarity=0.8)
        self._takes_sum = reduction == "sum"

    def __call__(self, prediction: Any, target: Any) -> Tensor:
        """The mean loss, or with `reduction="sum"` the total, as a scalar tensor."""
        refuse_tuple(type(self).__name__, prediction)
        prediction = as_tensor(prediction)
        if prediction.dtype.kind != "f":
            raise TypeError(f"{type(self).__name__} needs a float prediction, got {prediction.dtype}")
        if prediction.size == 0:
            raise ValueError(f"{type(self).__name__} got an empty prediction, of shape {prediction.shape}")
        value = self._forward(prediction, as_tensor(target, like=prediction))
        self.latest_forward_pass = bookkeeping.ForwardPass(sources=prediction.view.buffer.sources)
        return value

    def compute_gradient(self) -> Tensor:
        """d(loss)/d(prediction) for the latest call."""
        forward = bookkeeping.pending(self)
        gradient = self._backward()
        # A layer can then tell whether this is the gradient of its own latest output.
        gradient.view.buffer.sources = {**forward.sources, bookkeeping.LOSS: 0}
        return gradient

    @abstractmethod
    def _forward(self, prediction: Tensor, target: Tensor) -> Tensor: ...

    @abstractmethod
    def _backward(self) -> Tensor: ...

    def _divisor(self, terms: int) -> int:
        return 1 if self._takes_sum else terms

    def _reduced(self, losses: Tensor) -> Tensor:
        return losses.sum() / self._divisor(losses.size)

    def _check_alike(self, prediction: Tensor, target: Tensor) -> None:
        name = type(self).__name__
        if prediction.shape != target.shape:  # broadcasting would compare every row with every other
            raise ValueError(
                f"{name} needs a target of the prediction's shape, {prediction.shape}, got {target.shape}"
            )
        if target.dtype != prediction.dtype:
            raise TypeError(
                f"{name} needs a target of the prediction's dtype, got {target.dtype}: "
                f"use target.astype('{prediction.dtype}')"
            )


class MSELoss(Loss):
    """The mean of (prediction − target)² over all elements."""

    def _forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        self._check_alike(prediction, target)
        self._error = prediction - target
        return self._reduced(self._error * self._error)

    def _backward(self) -> Tensor:
        return self._error * (2 / self._divisor(self._error.size))


class L1Loss(Loss):
    """The mean of |prediction − target| over all elements. Where they are equal, the gradient is 0."""

    def _forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        self._check_alike(prediction, target)
        self._error = prediction - target
        return self._reduced(abs(self._error))

    def _backward(self) -> Tensor:
        return sign(self._error) / self._divisor(self._error.size)


class HuberLoss(Loss):
    """Half the squared error up to `delta`, and linear beyond it, averaged over all elements."""

    def __init__(self, delta: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.delta = real_number("delta", delta, "(0, inf)")

    def _forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        self._check_alike(prediction, target)
        error = prediction - target
        self._slope = error.clip(-self.delta, self.delta)
        return self._reduced(self._slope * (error - 0.5 * self._slope))

    def _backward(self) -> Tensor:
        return self._slope / self._divisor(self._slope.size)


class BCEWithLogitsLoss(Loss):
    """Binary cross-entropy of logits z: the mean of −w t log σ(z) − (1 − t) log σ(−z) over all elements.

    The target t has the logits' shape, and holds probabilities, booleans, or the integers 0 and 1.
    `pos_weight`, w, is a number or one for each class along the last axis.
    """

    def __init__(self, *, pos_weight: Any = None, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        if pos_weight is not None and not isinstance(pos_weight, Tensor):
            pos_weight = np.array(pos_weight)
            if pos_weight.dtype.kind not in "fiu" or not (np.isfinite(pos_weight) & (pos_weight >= 0)).all():
                raise ValueError(f"pos_weight must hold finite numbers of at least 0, got {pos_weight}")
        self.pos_weight = pos_weight

    def _forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        target = self._probabilities(prediction, target)
        self._logits = z = prediction.copy()
        self._positive = target * self._pos_weight_for(z)  # w t
        self._negative = 1 - target
        # −log σ(z) = max(−z, 0) + log(1 + exp(−|z|)), in which exp cannot overflow.
        tail = log1p(exp(-abs(z)))
        losses = self._positive * (maximum(-z, 0) + tail) + self._negative * (maximum(z, 0) + tail)
        return self._reduced(losses)

    def _backward(self) -> Tensor:
        z = self._logits
        return (self._negative * sigmoid(z) - self._positive * sigmoid(-z)) / self._divisor(z.size)

    def _probabilities(self, logits: Tensor, target: Tensor) -> Tensor:
        if target.dtype.kind in "iu":
            target = _checked_labels(self, target, as_tensor(range(2), like=logits))
        if target.dtype.kind != "f":
            target = target.astype(logits.dtype)
        self._check_alike(logits, target)
        return target

    def _pos_weight_for(self, logits: Tensor) -> Tensor | float:
        if self.pos_weight is None:
            return 1.0
        weight = as_tensor(self.pos_weight, like=logits)
        lengths = zip(weight.shape[::-1], logits.shape[::-1], strict=False)
        if weight.ndim > logits.ndim or any(own not in (1, needed) for own, needed in lengths):
            raise ValueError(
                f"BCEWithLogitsLoss has a pos_weight of shape {weight.shape}, which does not broadcast to "
                f"the logits' shape, {logits.shape}"
            )
        return weight.astype(logits.dtype)


class CrossEntropyLoss(Loss):
    """Softmax over the last axis of the logits, then the mean negative log-likelihood.

    The target is either integer labels of shape (...), or probabilities of the logits' shape (..., classes).
    Rows whose label is `ignore_index` are left out. `label_smoothing` is the share of each target that is
    spread evenly over the classes.
    """

    _ignored_label: int | None = None
    _smoothing = 0.0

    def __init__(
        self, *, ignore_index: int | None = None, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(reduction=reduction)
        if ignore_index is not None:
            self._ignored_label = whole_number("ignore_index", ignore_index, least=-(2**63))
        self._smoothing = real_number("label_smoothing", label_smoothing, "[0, 1]")

    def _forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        if prediction.ndim == 0:
            raise ValueError("CrossEntropyLoss needs logits of shape (..., classes), got a scalar")
        if prediction.shape[-1] == 1:
            raise ValueError(
                f"CrossEntropyLoss got logits of shape {prediction.shape}. The softmax of one class is "
                f"always 1, so the loss would always be 0. {_BINARY_ADVICE}"
            )
        self._rows: Tensor | int = self._divisor(math.prod(prediction.shape[:-1]))
        if target.dtype.kind == "f" and target.shape == prediction.shape:
            self._check_probabilities(prediction, target)
            self._target = self._smoothed(target.copy())
        elif self._ignored_label is None:
            self._target = self._smoothed(self._one_hot(prediction, target))
        else:
            self._check_labels(prediction, target)
            is_counted = target.astype("int64") != self._ignored_label
            one_hot = self._one_hot(prediction, where(is_counted, target, 0))
            self._target = self._smoothed(one_hot) * is_counted[..., None]
            if not self._takes_sum:
                self._rows = maximum(is_counted.sum(), 1).astype(prediction.dtype)
        self._log_softmax = log_softmax(prediction)
        # A class masked out with a logit of −inf costs nothing unless it is the target.
        return where(self._target != 0, self._target * self._log_softmax, 0).sum() / -self._rows

    def _backward(self) -> Tensor:
        mass = self._target.sum(axis=-1, keepdims=True)  # 1, for a true distribution
        return (exp(self._log_softmax) * mass - self._target) / self._rows

    def _smoothed(self, target: Tensor) -> Tensor:
        if not self._smoothing:
            return target
        return (1 - self._smoothing) * target + self._smoothing / target.shape[-1]

    def _check_probabilities(self, logits: Tensor, target: Tensor) -> None:
        self._check_alike(logits, target)
        if recording.active() is not None or logits.ndim == 2 or _sums_to_one(target, axis=-1):
            return
        if logits.ndim == 1:
            warnings.warn(
                f"CrossEntropyLoss reads logits of shape {logits.shape} as one row of classes, but the "
                f"target's probabilities do not sum to 1. {_BINARY_ADVICE}",
                stacklevel=4,
            )
        elif _sums_to_one(target, axis=1):
            warnings.warn(
                f"CrossEntropyLoss got probabilities of shape {target.shape} that sum to 1 along axis 1, "
                f"and not along the last. {_AXIS_ADVICE}",
                stacklevel=4,
            )

    def _check_labels(self, logits: Tensor, target: Tensor) -> None:
        if target.dtype.kind in "iu" and target.shape == logits.shape[:-1]:
            return
        advice = ""
        if logits.ndim == 1:
            advice = f". {_BINARY_ADVICE}"
        elif logits.ndim > 2 and target.shape == (logits.shape[0], *logits.shape[2:]):
            advice = f". {_AXIS_ADVICE}"
        raise ValueError(
            f"CrossEntropyLoss needs integer labels of shape {logits.shape[:-1]} or probabilities of "
            f"shape {logits.shape}, got {target.dtype} of shape {target.shape}{advice}"
        )

    def _one_hot(self, logits: Tensor, target: Tensor) -> Tensor:
        self._check_labels(logits, target)
        classes = as_tensor(range(logits.shape[-1]), like=logits)
        labels = _checked_labels(self, target, classes)
        return (labels[..., None] == classes).astype(logits.dtype)


def _sums_to_one(probabilities: Tensor, axis: int) -> bool:
    return not (abs(probabilities.sum(axis) - 1) > 0.01).any()


def _checked_labels(loss: Loss, labels: Tensor, classes: Tensor) -> Tensor:
    """Looking each label up among the classes 0, 1, 2, ... checks its range, on replay too."""
    try:
        return wrap(dispatch.gather(classes.view, labels.view, "strict"))
    except IndexError as error:
        name = type(loss).__name__
        raise IndexError(f"{name} needs labels from 0 to {len(classes) - 1}: {error}") from None
