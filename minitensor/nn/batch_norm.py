"""Batch normalisation (Ioffe and Szegedy, 2015)."""

from __future__ import annotations

from typing import Any

from minitensor.backends import dtypes
from minitensor.checks import real_number, whole_number
from minitensor.functions import ones, sqrt, zeros
from minitensor.nn.layer import Layer, check_tensor
from minitensor.nn.tangents import Moves
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor


class _BatchNorm(Layer):
    """y = weight · (x − mean) / √(variance + eps) + bias, for each feature on axis 1.

    In training mode the mean and variance are the batch's, and the running ones move towards them.
    In evaluation mode they are the running ones.
    """

    input_shapes: dict[int, str]  # by the number of axes

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.num_features = whole_number("num_features", num_features)
        self.eps = real_number("eps", eps)
        self.momentum = None if momentum is None else real_number("momentum", momentum, "[0, 1]")
        self.track_running_stats = track_running_stats
        self.weight = Parameter(ones(num_features), dtype) if affine else None
        """(num_features,). It starts at 1."""
        self.bias = Parameter(zeros(num_features), dtype) if affine else None
        """(num_features,). It starts at 0."""
        if track_running_stats:
            self.running_mean = zeros(num_features, dtypes.parse_float(dtype))
            """(num_features,). It starts at 0."""
            self.running_var = ones(num_features, dtypes.parse_float(dtype))
            """(num_features,). It starts at 1."""
            self.num_batches_tracked = zeros((), "int64")

    def forward(self, x: Tensor) -> Tensor:
        """The output has the input's shape."""
        self._check(x)
        x = _features_last(x)  # (N, ..., features)
        self.uses_batch = self.training or not self.track_running_stats
        if self.uses_batch:
            count = x.size // self.num_features
            mean = _sums(x) / count
            self.centred = x - mean
            variance = _sums(self.centred * self.centred) / count
            if self.track_running_stats:
                self._track(mean, variance * (count / (count - 1)))
        else:
            self.centred = x - self.running_mean
            variance = self.running_var
        self.inverse_std = 1 / sqrt(variance + self.eps)  # (features,)
        self.gain = self.inverse_std if self.weight is None else self.inverse_std * self.weight
        y = self.centred * self.gain
        if self.bias is not None:
            y += self.bias
        return _features_second(y)

    def _track(self, mean: Tensor, unbiased_variance: Tensor) -> None:
        """With no momentum, every batch so far has the same weight."""
        self.num_batches_tracked += 1
        rate = 1 / self.num_batches_tracked.astype(mean.dtype) if self.momentum is None else self.momentum
        self.running_mean += rate * (mean - self.running_mean)
        self.running_var += rate * (unbiased_variance - self.running_var)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """With u = (x − mean) / std: dx = weight / std · (dy − mean(dy) − u · mean(dy · u))."""
        dy = _features_last(dy)
        d_bias = _sums(dy)
        d_weight = _sums(dy * self.centred) * self.inverse_std  # Σ dy · u
        if parameters and self.weight is not None and self.bias is not None:
            self.weight.grad += d_weight
            self.bias.grad += d_bias
        return _features_second(self._through_normalisation(dy, d_bias, d_weight))

    def _through_normalisation(self, change: Tensor, total: Tensor, along_unit: Tensor) -> Tensor:
        """x reaches y directly, and also through the batch's mean and variance if those were used."""
        if not self.uses_batch:
            return change * self.gain
        count = change.size // self.num_features
        # It works in place, since images are large.
        result = self.centred * (along_unit * self.inverse_std / -count)  # through the variance
        result -= total / count  # through the mean
        result += change
        result *= self.gain
        return result

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        dx = _features_last(dx)
        unit = self.centred * self.inverse_std
        dy = self._through_normalisation(dx, _sums(dx), _sums(dx * unit))  # its Jacobian is symmetric
        if self.weight is not None:
            dy = dy + unit * moves[id(self.weight)] + moves[id(self.bias)]
        return _features_second(dy)

    def _check(self, x: Tensor) -> None:
        check_tensor(self, x)
        if x.ndim not in self.input_shapes or x.shape[1] != self.num_features:
            wanted = " or ".join(self.input_shapes.values()).format(C=self.num_features)
            raise ValueError(f"{self} takes inputs of shape {wanted}, got shape {x.shape}")
        own = [tensor.dtype for tensor in (self.weight, vars(self).get("running_mean")) if tensor is not None]
        if x.dtype.kind != "f" or (own and x.dtype != own[0]):
            dtype = own[0] if own else dtypes.FLOAT32
            raise TypeError(f"{self} takes {dtype} inputs, got {x.dtype}: use x.astype('{dtype}')")
        if (self.training or not self.track_running_stats) and x.size <= self.num_features:
            raise ValueError(
                f"{self} needs two or more values of each feature for a variance, got shape {x.shape}: "
                "use a larger batch, or predict() or eval() for the running statistics"
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_features})"


class BatchNorm1d(_BatchNorm):
    """Normalises each feature of (N, C) or (N, C, L) over the batch, with PyTorch's arguments."""

    input_shapes = {2: "(N, {C})", 3: "(N, {C}, L)"}  # noqa: RUF012


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (N, C, H, W) over the batch and the pixels, with PyTorch's arguments."""

    input_shapes = {4: "(N, {C}, H, W)"}  # noqa: RUF012


def _features_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.ndim), 1)


def _features_second(x: Tensor) -> Tensor:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def _sums(x: Tensor) -> Tensor:
    """(N, ..., features) to (features,). Summing each sample first lets threads share the batch."""
    if x.ndim > 2:
        x = x.sum(axis=range(1, x.ndim - 1))
    return x.sum(axis=0)
