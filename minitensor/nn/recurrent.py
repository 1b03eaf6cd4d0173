"""GRU and LSTM, with backpropagation through time.

Only the product with h has to wait for the step before. The product with x, and every parameter's gradient,
are single products over the whole sequence.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minitensor.functions import sigmoid, stack, tanh, where
from minitensor.nn.recurrent_stack import Recurrent, Resets, State, Sweep, Weights
from minitensor.nn.windows import empty_beside
from minitensor.tensor import Tensor, apply

_FLUSH_EVERY = 8  # steps


class _GRUStep(NamedTuple):
    r: Tensor
    z: Tensor
    n: Tensor
    b_n: Tensor
    h_before: Tensor


class GRU(Recurrent):
    """Gated recurrent units (Cho et al., 2014), with PyTorch's arguments and arithmetic. The state is h.

    With a = x W_ihᵀ + b_ih and b = h W_hhᵀ + b_hh, each cut into three parts, a step is

        r = σ(a_r + b_r)      z = σ(a_z + b_z)      n = tanh(a_n + r b_n)      h′ = (1 − z) n + z h
    """

    gate_count = 3
    state_names = ("h",)

    def sweep(self, weights: Weights, x: Tensor, state: State, resets: Resets | None) -> tuple[Sweep, State]:
        (h,) = state
        a = _project(x, weights.weight_ih.T, weights.bias_ih)  # (T, N, 3H)
        weight_hh = _transposed(weights.weight_hh, len(x))
        hidden = [h]
        steps = []
        for t in range(len(x)):
            h = _reset(h, resets, t)
            a_r, a_z, a_n = _gates(a[t], 3)
            b_r, b_z, b_n = _gates(_project(h, weight_hh, weights.bias_hh), 3)
            r = sigmoid(a_r + b_r)  # the reset gate
            z = sigmoid(a_z + b_z)  # the update gate
            n = tanh(a_n + r * b_n)  # the candidate
            steps.append(_GRUStep(r, z, n, b_n, h))
            h = _lerp(n, h, z)
            hidden.append(h)
        return Sweep(x, resets, stack(hidden), steps), (h,)

    def sweep_gradient(
        self, weights: Weights, sweep: Sweep, d_output: Tensor | None, d_state: State, parameters: bool
    ) -> tuple[Tensor, State]:
        (dh,) = d_state
        da = empty_beside(dh, (*sweep.x.shape[:2], 3 * self.hidden_size))  # (T, N, 3H)
        db = empty_beside(dh, da.shape)
        for t in reversed(range(len(sweep.x))):
            r, z, n, b_n, h_before = sweep.steps[t]
            da_r, da_z, da_n = _gates(da[t], 3)
            db_r, db_z, db_n = _gates(db[t], 3)
            if d_output is not None:  # h went to the output, as well as to the next step
                dh = dh + d_output[t]

            # Back through h′ = (1 − z) n + z h.
            dn = _times_one_minus(dh, z)
            dz = dh * (h_before - n)

            # Back through the three gates.
            d_sum = _tanh_gradient(n, dn)  # of a_n + r b_n
            da_n[...] = d_sum
            db_n[...] = d_sum * r
            da_r[...] = db_r[...] = _sigmoid_gradient(r, d_sum * b_n)
            da_z[...] = db_z[...] = _sigmoid_gradient(z, dz)

            # The old h reached h′ directly, and through b.
            dh = _passed_back(dh * z + db[t] @ weights.weight_hh, sweep.resets, t)

        if parameters:
            weights.weight_ih.grad += _rows(da).T @ _rows(sweep.x)
            weights.weight_hh.grad += _rows(db).T @ _rows(_hidden_before(sweep))
        if parameters and weights.bias_ih is not None and weights.bias_hh is not None:
            weights.bias_ih.grad += _rows(da).sum(axis=0)
            weights.bias_hh.grad += _rows(db).sum(axis=0)
        return da @ weights.weight_ih, (dh,)


class _LSTMStep(NamedTuple):
    i: Tensor
    f: Tensor
    g: Tensor
    o: Tensor
    c_before: Tensor
    tanh_c: Tensor


class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), with PyTorch's arguments and arithmetic.

    The state is a pair (h, c). With a = x W_ihᵀ + b_ih + h W_hhᵀ + b_hh, cut into four parts, a step is

        i = σ(a_i)      f = σ(a_f)      g = tanh(a_g)      o = σ(a_o)      c′ = f c + i g      h′ = o tanh(c′)
    """

    gate_count = 4
    state_names = ("h", "c")

    def sweep(self, weights: Weights, x: Tensor, state: State, resets: Resets | None) -> tuple[Sweep, State]:
        h, c = state
        bias = None if weights.bias_ih is None else weights.bias_ih + weights.bias_hh
        from_input = _project(x, weights.weight_ih.T, bias)  # (T, N, 4H)
        weight_hh = _transposed(weights.weight_hh, len(x))
        hidden = [h]
        steps = []
        for t in range(len(x)):
            h = _reset(h, resets, t)
            c_before = _reset(c, resets, t, part=1)
            a_i, a_f, a_g, a_o = _gates(h @ weight_hh + from_input[t], 4)
            i = sigmoid(a_i)  # the input gate
            f = sigmoid(a_f)  # the forget gate
            g = tanh(a_g)  # the candidate
            o = sigmoid(a_o)  # the output gate
            c = f * c_before + i * g
            tanh_c = tanh(c)
            h = o * tanh_c
            steps.append(_LSTMStep(i, f, g, o, c_before, tanh_c))
            hidden.append(h)
        return Sweep(x, resets, stack(hidden), steps), (h, c)

    def sweep_gradient(
        self, weights: Weights, sweep: Sweep, d_output: Tensor | None, d_state: State, parameters: bool
    ) -> tuple[Tensor, State]:
        dh, dc = d_state
        da = empty_beside(dh, (*sweep.x.shape[:2], 4 * self.hidden_size))  # (T, N, 4H)
        for t in reversed(range(len(sweep.x))):
            i, f, g, o, c_before, tanh_c = sweep.steps[t]
            da_i, da_f, da_g, da_o = _gates(da[t], 4)
            if d_output is not None:  # h went to the output, as well as to the next step
                dh = dh + d_output[t]

            # Back through h′ = o tanh(c′). The next step also read c′.
            da_o[...] = _sigmoid_gradient(o, dh * tanh_c)
            dc = dc + _tanh_gradient(tanh_c, dh * o)

            # Back through c′ = f c + i g.
            da_i[...] = _sigmoid_gradient(i, dc * g)
            da_f[...] = _sigmoid_gradient(f, dc * c_before)
            da_g[...] = _tanh_gradient(g, dc * i)
            dc = _passed_back(dc * f, sweep.resets, t)

            # The old h reached this step only through a.
            dh = _passed_back(da[t] @ weights.weight_hh, sweep.resets, t)

        if parameters:
            weights.weight_ih.grad += _rows(da).T @ _rows(sweep.x)
            weights.weight_hh.grad += _rows(da).T @ _rows(_hidden_before(sweep))
        if parameters and weights.bias_ih is not None and weights.bias_hh is not None:
            d_bias = _rows(da).sum(axis=0)
            weights.bias_ih.grad += d_bias
            weights.bias_hh.grad += d_bias
        return da @ weights.weight_ih, (dh, dc)


def _rows(x: Tensor) -> Tensor:
    """(T, N, F) as (T · N, F), so that one product serves every step."""
    return x.reshape(-1, x.shape[-1])


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight + bias, over the last axis."""
    y = _rows(x) @ weight
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], weight.shape[1])


def _transposed(weight: Tensor, steps: int) -> Tensor:
    """A product is faster when its right side has contiguous rows, which repays a copy over several steps."""
    return weight.T.copy() if steps > 1 else weight.T


def _gates(values: Tensor, count: int) -> list[Tensor]:
    """(N, count · H) as `count` views of shape (N, H)."""
    width = values.shape[1] // count
    return [values[:, gate * width : (gate + 1) * width] for gate in range(count)]


def _reset(state: Tensor, resets: Resets | None, t: int | slice, part: int = 0) -> Tensor:
    """Replace the rows whose sequence starts anew at step t. Multiplying by 0 would let a NaN through."""
    if resets is None:
        return state
    return where(resets.flags[t], 0 if resets.states is None else resets.states[part][t], state)


def _passed_back(gradient: Tensor, resets: Resets | None, t: int) -> Tensor:
    """What the step before t gets of a state's gradient.

    A vanishing gradient would turn into denormals, which slow a CPU severalfold. So every few steps, values
    that are getting near them (below 10⁻²⁴ in float32) become zero.
    """
    if t % _FLUSH_EVERY == _FLUSH_EVERY - 1:
        limits = np.finfo(gradient.dtype)
        gradient = where(abs(gradient) < float(limits.tiny / limits.eps**2), 0, gradient)
    return gradient if resets is None else where(resets.flags[t], 0, gradient)


def _hidden_before(sweep: Sweep) -> Tensor:
    """The h that each step started from: (T, N, H)."""
    return _reset(sweep.hidden[:-1], sweep.resets, slice(None))


def _lerp(start: Tensor, end: Tensor | float, weight: Tensor) -> Tensor:
    """(1 − weight) · start + weight · end, as one op."""
    return apply("lerp", start, end, weight)


def _times_one_minus(x: Tensor, y: Tensor) -> Tensor:
    """x (1 − y), as one op."""
    return _lerp(x, 0, y)


def _sigmoid_gradient(y: Tensor, dy: Tensor) -> Tensor:
    """dy · y (1 − y), where y is the sigmoid's output."""
    return _times_one_minus(dy * y, y)


def _tanh_gradient(y: Tensor, dy: Tensor) -> Tensor:
    """dy · (1 − y²), where y is the tanh's output."""
    return _times_one_minus(dy, y * y)
