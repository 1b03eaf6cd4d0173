"""Small functions of tensors, from (batch, 6) to (batch, 6), that between them record every op."""

import numpy as np
from gymnasium import spaces

import minitensor as mt
from minitensor.functions import empty, erf, sigmoid
from minitensor.rl import Policy
from minitensor.spaces.actions import BoxActions
from minitensor.spaces.observations import Observations
from minitensor.tensor import apply

WIDTH = 6
BOUND = 2.0**20  # a power of two, so that scaling an action rounds nothing
MATRIX = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / 2


def whole(x):
    """Integers from −12 to 12 or so, zero among them."""
    return mt.floor(x.clip(-3, 3) * 4).astype("int64")


def rows(x):
    return mt.arange(len(x))[:, None]


def in_place(x):
    x += 1
    x[:, ::2] *= x[:, 1::2]
    x[:, 1:] = x[:, :-1]
    return x


def masked(x):
    y = x.copy()
    y[y < 0] = 0.5
    return y


def partly_filled(x):
    y = empty((len(x), 2, WIDTH))
    y[:, 1, 3:] = x[:, :3]
    y[:, 1, 2::-1] = x[:, 3:]
    return y[:, 1]


def changing_constant(x):
    weight = mt.Tensor(MATRIX)
    before = x @ weight
    weight *= 2
    weight[0] = 1
    return before - x @ weight.T


def scattered(x):
    y = x.copy()
    y[rows(x), whole(x[:, :1]) % WIDTH - 3] = 2.0
    y.add_at((rows(x), whole(x) % 3), x)
    y[:, [4, 0]] = x[:, 1:3]
    return y


def attention(x):
    tokens = x.reshape(-1, 3, 2)
    scores = tokens @ tokens.transpose(0, 2, 1) + np.triu(np.full((3, 3), -np.inf), 1)
    weights = mt.exp(scores - scores.max(axis=2, keepdims=True))
    return (weights / weights.sum(axis=2, keepdims=True) @ tokens).reshape(-1, WIDTH)


def convolution():
    """The image is (1, 2, 3), then (3, 3, 4), then (3, 1, 2)."""
    mt.seed(0)
    layers = mt.Sequential(mt.Conv2d(1, 3, 2, padding=1), mt.MaxPool2d(2))
    return lambda x: layers.predict(x.reshape(-1, 1, 2, 3)).reshape(-1, WIDTH)


def in_both_precisions(function):
    return lambda x: function(x) + function(x.astype("float64") / 3).astype("float32")


SMOOTH = {
    "arithmetic": lambda x: -x * abs(x) + x / (2 + x * x) - 1,
    "roots": in_both_precisions(lambda x: mt.sqrt(abs(x) + 0.1) + (abs(x) + 0.5) ** x.clip(-2, 2) / 9),
    "powers": in_both_precisions(lambda x: mt.tanh(x) ** 3 + (abs(x) + 1) ** -2.0),
    "logs": in_both_precisions(lambda x: mt.log(mt.exp(x.clip(-9, 9)) + 1) - mt.log1p(x * x)),
    "waves": in_both_precisions(lambda x: mt.sin(3 * x) + mt.cos(x)),
    "squashes": in_both_precisions(lambda x: sigmoid(2 * x) + erf(x)),
    "bounds": lambda x: mt.maximum(x, x[:, ::-1]) + mt.minimum(x, 0.3) + x.clip(-abs(x[:, :1]), MATRIX[0]),
    "lerp": lambda x: apply("lerp", x, x[:, ::-1], 0.25) + apply("gate", x, x),
    "strides": lambda x: x.reshape(-1, 2, 3).transpose(0, 2, 1)[:, ::-1].reshape(-1, WIDTH),
    "batch last": lambda x: (mt.Tensor(MATRIX) @ x.T + MATRIX[:, :1]).T,
    "joins": lambda x: mt.concat([x[:, 4:], mt.stack([x[:, 0], x[:, 3]], axis=1), mt.ones((len(x), 2))], 1),
    "moments": lambda x: (x - x.mean(axis=1, keepdims=True)) / (1 + x.std(axis=1, keepdims=True)),
    "extremes": lambda x: mt.concat([x.reshape(-1, 2, 3).max(axis=1), x.reshape(-1, 3, 2).min(axis=2)], 1),
    "products": lambda x: (
        (x.reshape(-1, 3, 2) @ MATRIX[:2, :2]).reshape(-1, WIDTH) + (x @ MATRIX[0])[:, None]
    ),
    "picks": lambda x: x[:, [5, 0, 0, -2, 3, 1]],
    "in place": in_place,
    "partly filled": partly_filled,
    "changing constant": changing_constant,
    "attention": attention,
}
# A rounding error in the input of one of these may change its result by much.
STEPPED = {
    "comparisons": lambda x: mt.where((x < 0.5) & (x >= -1) | (x == 2) ^ ~(x != x[:, :1]), mt.sign(x), x),
    "float division": in_both_precisions(lambda x: x // 0.7 + x % -0.7 + (5 * x) % (abs(x[:, ::-1]) + 1)),
    "integer division": lambda x: (whole(x) // whole(x[:, ::-1]) + whole(x) % whole(x[:, :1])) * 1.0,
    "integers": lambda x: (abs(whole(x)).clip(1, 7) * mt.sign(-whole(x)) - mt.maximum(whole(x), 2)) / 2,
    "integer extremes": lambda x: x + (whole(x).max(axis=1) - whole(x).argmin(axis=1))[:, None],
    "bits": lambda x: ((whole(x) & 5) + (whole(x) | whole(x[:, ::-1])) + ~whole(x)).astype("float32"),
    "narrow": lambda x: (
        (abs(x).clip(0, 9).astype("uint8") + 250) * 0.1 + x.astype("int32") + x.astype("bool")
    ),
    "counts": lambda x: x * (x > 0).sum(axis=1, keepdims=True) + (x > 1).any(axis=1, keepdims=True),
    "ranks": lambda x: x[rows(x), x.argmax(axis=1)[:, None]] + x.reshape(-1, 1, WIDTH).argmin(axis=2) + x,
    "table": lambda x: mt.Tensor(MATRIX)[whole(x[:, 0]) % 12 - 6],
    "masked": masked,
    "scattered": scattered,
    "constant": lambda x: mt.zeros((len(x), WIDTH)) + MATRIX[1],
}
STEPS = SMOOTH | STEPPED


class Chain(mt.Layer):
    """A custom layer: a random step of any kind, then random smooth ones between built-in layers."""

    def __init__(self, seed):
        generator = np.random.default_rng(seed)
        self.first = str(generator.choice(list(STEPS)))
        self.rest = generator.choice(list(SMOOTH), 3).tolist()
        mt.seed(seed)
        self.between = [mt.Linear(WIDTH, WIDTH, "tanh"), mt.LayerNorm(WIDTH, 0.1), mt.MLP([WIDTH, 9, WIDTH])]

    def forward(self, x):
        x = STEPS[self.first](x)
        for layer, name in zip(self.between, self.rest, strict=True):
            x = SMOOTH[name](layer(x))
        return x


CASES = [*STEPS, "convolution", *range(12)]


def function_of(case):
    if case == "convolution":
        return convolution()
    return STEPS[case] if case in STEPS else Chain(case).predict


def policy_of(function):
    """Its actions are the function's own results."""
    observations = Observations.of(spaces.Box(-9, 9, (WIDTH,)))
    actions = BoxActions([-BOUND] * WIDTH, [BOUND] * WIDTH, "float32")
    return Policy.traced(observations, actions, lambda x: function(x) / BOUND)


def observations(count):
    return np.random.default_rng(count).normal(0, 1.5, (count, WIDTH)).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=3e-5, atol=3e-5)
