import re
from pathlib import Path

import numpy as np
import pytest

import minitensor as mt


class Product(mt.Layer):
    def __init__(self, slip=1.0):
        self.slip = slip

    def forward(self, a, b):
        self.a, self.b = a, b
        return a * b

    def compute_gradient(self, dy):
        return dy * self.b, dy * self.a * self.slip


class ProductOfPair(Product):
    def forward(self, pair):
        return super().forward(*pair)


class Powers(mt.Layer):
    def __init__(self, slip=1.0):
        self.slip = slip

    def forward(self, x):
        self.x = x
        return x * x, x * x * x

    def compute_gradient(self, dy):
        d_square, d_cube = dy
        return 2 * self.x * d_square + 3 * self.x * self.x * d_cube * self.slip


class PowersByArgument(Powers):
    def compute_gradient(self, d_square, d_cube):
        return super().compute_gradient((d_square, d_cube))


@pytest.mark.parametrize(
    "check",
    [
        lambda slip, a, b: mt.gradcheck(Product(slip), a, b),
        lambda slip, a, b: mt.gradcheck(Product(slip), (a, b)),
        lambda slip, a, b: mt.gradcheck(Product(slip), [a.numpy(), b.tolist()]),
        lambda slip, a, b: mt.gradcheck(ProductOfPair(slip), (a, b)),
        lambda slip, a, b: mt.gradcheck(Powers(slip), a),
        lambda slip, a, b: mt.gradcheck(PowersByArgument(slip), a),
    ],
)
def test_every_input_and_output_is_checked(check):
    a, b = mt.randn(2, 3), mt.randn(2, 3)
    assert check(1.0, a, b)
    with pytest.raises(AssertionError, match="wrong gradient for input"):
        check(1.01, a, b)


def test_a_float_input_needs_a_gradient_and_a_mask_does_not():
    class Masked(Product):
        def compute_gradient(self, dy):
            return dy * self.b

    x = mt.randn(3)
    assert mt.gradcheck(Masked(), x, x > 0)
    with pytest.raises(AssertionError, match=r"must return dx, of shape \(3,\) and \(3,\)"):
        mt.gradcheck(Masked(), x, x)


@pytest.mark.parametrize("x", [[-1.0, 1.0], [1.0, 2.0]])
def test_a_backward_pass_that_changes_dy_is_reported(x):
    class InPlace(mt.Layer):
        def forward(self, x):
            self.mask = x > 0
            return x * self.mask

        def compute_gradient(self, dy):
            dy *= self.mask
            return dy

    with pytest.raises(AssertionError, match="changed dy in place"):
        mt.gradcheck(InPlace(), x)


def test_a_layer_with_running_statistics_is_checked_at_one_state():
    class Scaled(mt.Layer):
        def __init__(self):
            self.scale = mt.ones(())

        def forward(self, x):
            self.scale *= 2
            return x * self.scale

        def compute_gradient(self, dy):
            return dy * self.scale

    assert mt.gradcheck(Scaled(), mt.randn(3))


def test_the_documented_layer_is_right_for_any_batch_shape():
    page = (Path(__file__).parents[1] / "docs/layers.md").read_text(encoding="utf-8")
    names = {"mt": mt}
    exec(re.search(r"(?s)class Scale.*?(?=```)", page)[0], names)
    layer = names["Scale"](3)
    layer(mt.Tensor([1.0, 2.0, 3.0]))
    layer.compute_gradient(mt.ones(3))
    assert layer.gain.grad.tolist() == [1, 2, 3]
    assert mt.gradcheck(layer, [1, 2, 3])
    assert mt.gradcheck(layer, np.ones((2, 4, 3)))


def test_a_term_that_broadcasts_into_a_gradient_warns():
    gain = mt.Parameter(mt.ones(3))
    with pytest.warns(UserWarning, match=r"shape \(\) was added to a gradient of shape \(3,\)"):
        gain.grad += mt.ones(3).sum(axis=0)


def test_a_layer_is_checked_in_its_own_mode():
    class WrongInTraining(mt.Layer):
        def forward(self, x):
            return x * (2 if self.training else 1)

        def compute_gradient(self, dy):
            return dy

    assert mt.gradcheck(WrongInTraining().eval(), [1.0])
    with pytest.raises(AssertionError, match="wrong gradient for input"):
        mt.gradcheck(WrongInTraining(), [1.0])


def test_state_resets_keywords_and_integers():
    x, h, c = mt.randn(3, 1, 2), mt.randn(1, 1, 2), mt.randn(1, 1, 2)
    resets = [[False], [True], [False]]
    assert mt.gradcheck(mt.GRU(2, 2), x, h, resets)
    assert mt.gradcheck(mt.GRU(2, 2), x, resets=mt.Tensor(resets, "float32"))
    assert mt.gradcheck(mt.LSTM(2, 2), x, resets=np.array(resets), state=(h.numpy(), c.numpy()))
    assert mt.gradcheck(mt.Conv2d(1, 1, 2), np.arange(9, dtype=np.uint8).reshape(1, 1, 3, 3))
    assert mt.gradcheck(mt.Sequential(mt.Embedding(3, 2), mt.Linear(2, 1)), np.array([2, 2, 0]))
    with pytest.raises(AssertionError, match="wrong gradient for input 1"):
        mt.gradcheck(Product(1.01), x, b=x)


@pytest.mark.parametrize("base", [object, mt.Layer])
def test_a_loss_of_the_users(base):
    class Quartic(base):
        factor = 4

        def forward(self, prediction, target):
            self.error = prediction - target
            return (self.error**4).sum()

        def __call__(self, prediction, target):
            return self.forward(prediction, target)

        def compute_gradient(self):
            return self.factor * self.error**3

    loss = Quartic()
    assert mt.gradcheck(loss, [1.0, 2.0], [0.5, 0.0])
    loss.factor = 3
    with pytest.raises(AssertionError, match=r"wrong gradient for prediction\[0\]"):
        mt.gradcheck(loss, [1.0, 2.0], [0.5, 0.0])


def test_the_built_in_losses():
    loss, logits = mt.CrossEntropyLoss(), mt.randn(2, 3)
    mt.capture(loss)(logits, mt.Tensor([2, 0]))
    assert mt.gradcheck(loss, logits, [2, 0])
    assert mt.gradcheck(mt.MSELoss(), logits, mt.randn(2, 3))
    with pytest.raises(TypeError, match="a Layer or a loss"):
        mt.gradcheck(mt.tanh, logits)
