"""A table of learnt vectors, looked up by index."""

from __future__ import annotations

from typing import Any

from minitensor.backends import dispatch
from minitensor.checks import whole_number
from minitensor.functions import where
from minitensor.nn.layer import Layer, check_tensor
from minitensor.nn.tangents import Moves
from minitensor.parameter import Parameter
from minitensor.random import randn
from minitensor.tensor import Tensor, wrap


class Embedding(Layer):
    """y = weight[indices]. The row `padding_idx` starts at zero and gets no gradient."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = None
    ) -> None:
        self.num_embeddings = whole_number("num_embeddings", num_embeddings)
        self.embedding_dim = whole_number("embedding_dim", embedding_dim)
        if padding_idx is not None:
            if whole_number("padding_idx", padding_idx, -self.num_embeddings) >= self.num_embeddings:
                raise ValueError(
                    f"padding_idx must be below num_embeddings, {num_embeddings}, got {padding_idx}"
                )
            padding_idx = int(padding_idx) % self.num_embeddings
        self.padding_idx = padding_idx
        self.weight = Parameter(randn(num_embeddings, embedding_dim, dtype=dtype), dtype)
        """(num_embeddings, embedding_dim). It starts standard normal."""
        if padding_idx is not None:
            self.weight[padding_idx] = 0

    def forward(self, x: Tensor) -> Tensor:
        """Integers of shape (...) to (..., embedding_dim)."""
        check_tensor(self, x)
        if x.dtype.kind not in "iu":
            raise TypeError(f"{self} takes integer indices, got {x.dtype}: use x.astype('int64')")
        self.indices = x
        try:  # a strict lookup refuses a negative index too, also on replay
            return wrap(dispatch.gather(self.weight.view, x.view, "strict"))
        except IndexError as error:
            raise IndexError(f"{self} takes indices from 0 to {self.num_embeddings - 1}: {error}") from None

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Any:
        """Each row of dW sums dy over the places that looked it up. Indices have no gradient."""
        if parameters:
            self.weight.grad.add_at(self.indices, self._without_padding(dy))

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return self._without_padding(moves[id(self.weight)][self.indices])

    def _without_padding(self, rows: Tensor) -> Tensor:
        if self.padding_idx is None:
            return rows
        return where(self.indices[..., None] == self.padding_idx, 0, rows)

    def __repr__(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"Embedding({self.num_embeddings}, {self.embedding_dim}{padding})"
