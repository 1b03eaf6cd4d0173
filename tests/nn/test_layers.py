import numpy as np
import pytest

import minitensor as mt


class Scale(mt.Layer):
    """As a user would write it: no call to super(), and no word of `predict` or `parameters`."""

    def __init__(self, width):
        self.gain = mt.Parameter(1 + mt.rand(width))
        self.notes = {}

    def forward(self, x):
        self.notes["x"] = x
        return x * self.gain

    def compute_gradient(self, dy):
        self.gain.grad += (dy * self.notes["x"]).sum(axis=0)
        return dy * self.gain


class Residual(mt.Layer):
    def __init__(self, *inner):
        self.inner = list(inner)

    def forward(self, x):
        y = x
        for layer in self.inner:
            y = layer.forward(y)
        return x + y

    def compute_gradient(self, dy):
        dx = dy
        for layer in reversed(self.inner):
            dx = layer.compute_gradient(dx)
        return dy + dx


class Doubled(mt.Linear):
    def forward(self, x):
        return 2 * super().forward(x)

    def compute_gradient(self, dy, parameters=True):
        return super().compute_gradient(2 * dy, parameters)


class Dropout(mt.Layer):
    def forward(self, x):
        self.kept = mt.rand(x.shape) < 0.5
        return x * self.kept

    def compute_gradient(self, dy):
        return dy * self.kept


LAYERS = {
    "linear": lambda: mt.Linear(4, 3),
    "relu": lambda: mt.Linear(4, 3, "relu"),
    "tanh": lambda: mt.Linear(4, 1, "tanh"),
    "layer_norm": lambda: mt.Sequential(Scale(4), mt.LayerNorm(4)),
    "activations": lambda: mt.Sequential(mt.Tanh(), mt.ReLU()),
    "mlp": lambda: mt.MLP([4, 5, 3, 2], "relu", "tanh", layer_norm=True),
    "custom": lambda: Residual(Scale(4), mt.Linear(4, 4, "tanh")),
    "subclass": lambda: Doubled(4, 2, "tanh"),
}


@pytest.fixture(params=LAYERS)
def layer(request, backend):
    return LAYERS[request.param]()


def gradients(layer):
    return [parameter.grad.numpy() for parameter in layer.parameters()]


def test_finite_differences(layer):
    before = layer.state_dict()
    assert mt.gradcheck(layer, mt.randn(3, 4))
    np.testing.assert_equal(layer.state_dict(), before)
    assert not any(gradient.any() for gradient in gradients(layer))


def test_gradcheck_replays_a_layers_noise():
    assert mt.gradcheck(Dropout(), mt.randn(3, 4))


def test_gradcheck_names_the_wrong_entry():
    class Wrong(Scale):
        def compute_gradient(self, dy):
            self.gain.grad[2] += 1
            return super().compute_gradient(dy)

    class WrongInput(Scale):
        def compute_gradient(self, dy):
            return super().compute_gradient(dy) * 1.001

    with pytest.raises(AssertionError, match=r"wrong gradient for 1\.gain\[2\]"):
        mt.gradcheck(mt.Sequential(mt.Linear(4, 4), Wrong(4)), mt.randn(3, 4))
    with pytest.raises(AssertionError, match=r"wrong gradient for input\[0, 0\]"):
        mt.gradcheck(WrongInput(4), mt.randn(3, 4))


def test_predict_flag_and_repeated_backward(layer, mode):
    a, b = mt.randn(3, 4), mt.randn(7, 4)
    twin = layer.copy()
    dy = mt.randn(twin(a).shape)
    expected = twin.compute_gradient(dy)

    @mode
    def passes():
        y = layer(a)
        layer.predict(b)
        frozen = layer.compute_gradient(dy, parameters=False)
        layer.compute_gradient(dy)
        return y, frozen, layer.compute_gradient(dy)

    y, frozen, dx = passes()
    for got, wanted in ((y, twin.predict(a)), (frozen, expected), (dx, expected)):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    for twice, once in zip(gradients(layer), gradients(twin), strict=True):
        np.testing.assert_allclose(twice, 2 * once, atol=2e-5)


def test_backward_needs_a_forward(layer):
    y = layer.predict(mt.randn(3, 4))
    with pytest.raises(RuntimeError, match="no forward pass"):
        layer.compute_gradient(y)


def test_a_copy_shares_no_memory_even_after_capture(layer):
    mt.capture(layer)(mt.randn(3, 4))
    twin, before = layer.copy(), layer.state_dict()
    for parameter in twin.parameters():
        parameter += 1
    np.testing.assert_equal(layer.state_dict(), before)
    assert mt.gradcheck(twin, mt.randn(2, 4))


def test_a_shared_layer_has_exact_gradients():
    shared, x = mt.Linear(4, 4, "tanh"), mt.randn(3, 4)
    for net in (mt.Sequential(shared, shared), mt.Sequential(shared, Residual(shared))):
        assert len(net.parameters()) == 2
        assert mt.gradcheck(net, x)
    first, second = mt.Sequential(shared), mt.Sequential(shared)
    first(x)
    expected = first.compute_gradient(x).numpy()
    second(x + 1)
    np.testing.assert_array_equal(first.compute_gradient(x).numpy(), expected)


def test_changing_what_a_layer_kept_raises():
    layer, x = mt.Linear(4, 4, "relu"), mt.randn(3, 4)
    y = layer(x)
    y += x
    with pytest.raises(RuntimeError, match="changed in place"):
        layer.compute_gradient(y)
    layer(x)
    x[0] = 0
    with pytest.raises(RuntimeError, match="changed in place"):
        layer.compute_gradient(y)


def test_initialisation_and_names():
    net = mt.MLP([100, 50, 2], layer_norm=True)
    shapes = {name: value.shape for name, value in net.state_dict().items()}
    assert list(shapes.items()) == [
        *(("0.weight", (50, 100)), ("0.bias", (50,)), ("1.weight", (50,)), ("1.bias", (50,))),
        *(("3.weight", (2, 50)), ("3.bias", (2,))),
    ]
    assert 0.099 < abs(net[0].weight).max().item() <= 0.1
    assert list(Residual(Scale(2)).state_dict()) == ["inner.0.gain"]


def backward_with(dy):
    layer = mt.Linear(3, 2)
    layer(mt.ones((4, 3)))
    layer.compute_gradient(dy)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: mt.Linear(3, 2)(mt.ones((4, 5))),
            r"Linear\(3, 2\) takes inputs of shape \(\.\.\., 3\), got",
        ),
        (lambda: mt.Linear(3, 2)(mt.ones((4, 3), "int64")), r"got int64: use x\.astype\('float32'\)"),
        (lambda: mt.Linear(3, 2)([1, 2, 3]), "takes a Tensor, got list"),
        (lambda: backward_with(mt.ones((1, 2))), r"latest output's shape, \(4, 2\), got \(1, 2\)"),
        (lambda: backward_with(mt.ones((4, 2), "float64")), "needs a float32 tensor"),
        (lambda: mt.Linear(3, 2, "rellu"), "Did you mean 'relu'"),
        (lambda: mt.Linear(0, 2), "in_features must be at least 1"),
        (lambda: mt.MLP([3]), "at least an input and an output"),
        (lambda: mt.Sequential(mt.ReLU), "takes Layer instances"),
        (lambda: setattr(mt.Linear(3, 2), "bias", mt.ones(2)), r"layer\.bias\[\.\.\.\] = value"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


class Centre(mt.Layer):
    def __init__(self, in_place):
        self.mean, self.in_place = mt.rand(1), in_place

    def forward(self, x):
        if self.in_place:
            self.mean[...] = (self.mean + x) / 2
        else:
            self.mean = (self.mean + x) / 2
        return x - self.mean

    def compute_gradient(self, dy):
        return dy / 2


def test_a_tensor_that_a_layer_is_built_with_is_state():
    layer, other = Centre(in_place=True), Centre(in_place=True)
    mt.capture(layer)(mt.ones(1))
    other.load_state_dict(layer.state_dict())
    assert (list(layer.state_dict()), layer.parameters(), other.mean.item()) == (
        ["mean"],
        [],
        layer.mean.item(),
    )
    layer(mt.ones(1))
    layer.mean += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        layer.compute_gradient(mt.ones(1))


def test_rebinding_state_under_capture_raises():
    with pytest.raises(RuntimeError, match=r"self\.mean\[\.\.\.\] = value"):
        mt.capture(Centre(in_place=False))(mt.ones(1))


def test_predict_through_a_stored_method():
    class Square(mt.Layer):
        def __init__(self):
            self.function = self.square

        def square(self, x):
            self.x = x
            return x * x

        def forward(self, x):
            return self.function(x)

        def compute_gradient(self, dy):
            return 2 * self.x * dy

    layer = Square()
    layer(mt.Parameter([1.0])), layer.predict(mt.Tensor([5.0]))
    assert (layer.compute_gradient(mt.ones(1)).item(), layer.state_dict()) == (2, {})


def test_gradcheck_catches_a_gradient_that_is_overwritten():
    class Overwrites(Scale):
        def compute_gradient(self, dy):
            self.gain.grad = None
            return super().compute_gradient(dy)

    with pytest.raises(AssertionError, match=r"gain\.grad: add to it"):
        mt.gradcheck(Overwrites(4), mt.randn(3, 4))
