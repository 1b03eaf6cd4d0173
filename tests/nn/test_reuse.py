"""One layer used several times in a pass, and layers with several inputs and outputs."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import minitensor as mt
from minitensor.nn.bookkeeping import reporting_input_gradients
from minitensor.nn.tangents import tangent

pytestmark = pytest.mark.filterwarnings("error")


class Square(mt.Layer):
    """Keeps its input in one of the places that a user might choose."""

    def __init__(self, place):
        self.place = place
        self.x = None
        self.notes = {"deep": {}}
        self.stack = []
        self.helper = SimpleNamespace()

    def forward(self, x):
        if self.place == "attribute":
            self.x = x
        elif self.place == "dict":
            self.notes["deep"]["x"] = x
        elif self.place == "list":
            self.stack[:] = [x]
        else:
            self.helper.x = x
        return x * x

    def compute_gradient(self, dy):
        kept = [self.x, self.notes["deep"].get("x"), *self.stack, getattr(self.helper, "x", None)]
        return 2 * dy * next(x for x in kept if x is not None)


class Siamese(mt.Layer):
    def __init__(self, way):
        self.encoder = mt.MLP([3, 4, 3], "tanh")
        self.way = way

    def forward(self, a, b):
        first = self.encoder(a)
        self.first_call = self.encoder.latest_forward_pass
        return first - self.encoder(b)

    def compute_gradient(self, dy):
        back = self.encoder.compute_gradient
        if self.way == "named":
            return back(dy, forward_pass=self.first_call), back(-dy)
        if self.way == "forward":
            return back(dy), back(-dy)
        if self.way == "some":
            return back(dy), None
        if self.way == "too many":
            back(dy)
        db = back(-dy)
        da = back(dy)
        return (da, db) if self.way == "reverse" else (da * 1, db * 1)


class Unrolled(mt.Layer):
    def __init__(self):
        self.embed, self.cell, self.read = mt.Linear(3, 2), mt.Linear(2, 2, "tanh"), mt.Linear(2, 3)

    def forward(self, x):
        h, outputs = 0, []
        for row in x:
            h = self.cell(self.embed(row) + h)
            outputs.append(self.read(h))
        return mt.stack(outputs)

    def compute_gradient(self, dy):
        dh, dx = 0, []
        for row in dy[::-1]:
            dh = self.cell.compute_gradient(self.read.compute_gradient(row) + dh)
            dx.append(self.embed.compute_gradient(dh))
        return mt.stack(dx[::-1])


class Recomputing(mt.Layer):
    def __init__(self):
        self.inner = mt.Linear(3, 3, "tanh")

    def forward(self, x):
        self.inputs = [x, self.inner(x)]
        return self.inner(self.inputs[1])

    def compute_gradient(self, dy):
        for x in reversed(self.inputs):
            self.inner(x)
            dy = self.inner.compute_gradient(dy)
        return dy


def tied():
    net = mt.MLP([3, 3, 3], "tanh")
    net[1].weight = net[0].weight
    return net


def twice(layer):
    return mt.Sequential(layer, mt.Tanh(), layer)


def everywhere(layer):
    return mt.Sequential(layer, mt.Residual(layer, layer, shortcut=layer), layer)


NETWORKS = {
    "linear": lambda: twice(mt.Linear(3, 3, "tanh")),
    "nested": lambda: twice(twice(mt.LayerNorm(3))),
    "residual": lambda: everywhere(mt.Linear(3, 3, "tanh")),
    "batch norm": lambda: twice(mt.BatchNorm1d(3)),
    "tied": tied,
    "unrolled": Unrolled,
    "recomputing": Recomputing,
    **{place: lambda place=place: twice(Square(place)) for place in ("attribute", "dict", "list", "helper")},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_are_exact_eager_and_captured(name):
    mt.seed(0)
    net, x, dy = NETWORKS[name](), mt.randn(4, 3), mt.randn(4, 3)
    assert mt.gradcheck(net, x)
    twin = net.copy()
    twin(x)
    expected = twin.compute_gradient(dy)
    step = mt.capture(lambda x: (net(x), net.compute_gradient(dy))[1])
    step(x + 1)
    net.zero_grad()
    np.testing.assert_allclose(step(x), expected, atol=1e-3)
    for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad, theirs.grad, atol=1e-3)


def test_each_call_has_its_own_mask_and_mode():
    drop, x = mt.Dropout(), mt.ones(200)
    net = mt.Sequential(drop, drop)
    y = net(x)
    net.eval()
    np.testing.assert_array_equal(net.compute_gradient(x), y)
    assert 20 < (y == 4).sum().item() < 80


@pytest.mark.parametrize("way", ["reverse", "named"])
def test_a_siamese_encoder(way):
    assert mt.gradcheck(Siamese(way), mt.randn(2, 3), mt.randn(2, 3))


@pytest.mark.parametrize(
    ("way", "problem", "message"),
    [
        ("forward", RuntimeError, "must go back through them from last to first"),
        ("some", RuntimeError, "only some of the calls"),
        ("too many", RuntimeError, "called 2 times"),
        ("unknown", UserWarning, "right only if"),
    ],
)
def test_a_doubtful_order_is_never_silent(mode, way, problem, message):
    net = Siamese(way)
    with pytest.raises(problem, match=message):
        mode(lambda a, b: net.compute_gradient(net(a, b)))(mt.randn(2, 3), mt.randn(2, 3))


def test_two_networks_share_a_layer():
    shared, one = Square("attribute"), mt.ones(1)
    first, second = mt.Sequential(shared), mt.Sequential(shared)
    first(3 * one), second(5 * one)
    assert [net.compute_gradient(one).item() for net in (first, second, first, shared)] == [6, 10, 6, 10]


def test_naming_a_pass_at_top_level():
    layer, one = Square("attribute"), mt.ones(1)
    layer(3 * one)
    first = layer.latest_forward_pass
    layer(5 * one)
    assert layer.compute_gradient(one, forward_pass=first).item() == 6
    assert layer.compute_gradient(one).item() == 10
    with pytest.raises(ValueError, match="another layer"):
        mt.ReLU().compute_gradient(one, forward_pass=first)
    with pytest.raises(TypeError, match="latest_forward_pass"):
        layer.compute_gradient(one, forward_pass=one)


def test_an_earlier_pass_is_freed_without_the_collector():
    net = twice(Square("attribute"))
    gc.disable()
    try:
        x = mt.ones(1)
        kept = weakref.ref(x)
        for _ in range(2):
            x = net(x)
            net.compute_gradient(x)
        assert kept() is None
    finally:
        gc.enable()


def test_state_that_a_later_call_overwrote_cannot_be_read():
    class Buffered(mt.Layer):
        def __init__(self):
            self.x = mt.zeros(1)

        def forward(self, x):
            self.x[...] = x
            return x * x

        def compute_gradient(self, dy):
            return 2 * self.x * dy

    net = twice(Buffered())
    with pytest.raises(RuntimeError, match=r"Buffered\.x has been changed in place"):
        net.compute_gradient(net(mt.ones(1)))


def test_the_tangent_of_a_shared_layer():
    net = everywhere(mt.Linear(3, 3, "tanh", dtype="float64"))
    x, dx, dy = (mt.randn(2, 3, dtype="float64") for _ in range(3))
    moves = {id(p): mt.randn(p.shape, dtype="float64") for p in net.parameters()}
    net(x)
    forwards = (tangent(net, dx, moves) * dy).sum()
    backwards = (net.compute_gradient(dy) * dx).sum()
    backwards += sum((p.grad * moves[id(p)]).sum() for p in net.parameters())
    assert forwards.item() == pytest.approx(backwards.item())


class Split(mt.Layer):
    def forward(self, x):
        return x[:, :1] * 2, x[:, 1:] * 3

    def compute_gradient(self, d_left, d_right):
        return mt.concat([2 * d_left, 3 * d_right], axis=1)


class Product(mt.Layer):
    def forward(self, a, b):
        self.a, self.b = a, b
        return a * b

    def compute_gradient(self, dy):
        return (dy * self.b).sum(axis=1, keepdims=True), dy * self.a


def test_tuples_pass_through_a_sequential():
    assert mt.gradcheck(mt.Sequential(Split(), mt.Sequential(Product(), mt.Tanh())), mt.randn(2, 3))
    assert mt.gradcheck(mt.Sequential(Product(), Split()), mt.randn(2, 1), mt.randn(2, 3))
    with pytest.raises(TypeError, match="takes one Tensor, got a tuple of 2"):
        mt.Sequential(Split(), mt.Linear(1, 1))(mt.ones((2, 3)))


@pytest.mark.parametrize("make", [Split, lambda: mt.Sequential(Split())])
def test_the_gradients_of_several_outputs(make):
    net = make()
    left, right = net(mt.ones((1, 3)))
    assert net.compute_gradient(left, right, False).tolist() == [[4, 9, 9]]
    assert net.compute_gradient((left, None)).tolist() == [[4, 0, 0]]
    assert net.compute_gradient(None, right).tolist() == [[0, 9, 9]]
    with pytest.raises(ValueError, match=r"needs output\[1\]'s shape, \(1, 2\), got \(1, 1\)"):
        net.compute_gradient(left, left)


def test_an_optional_gradient_is_not_the_parameters_flag():
    gru = mt.GRU(2, 3)
    y, h = gru(mt.randn(4, 1, 2))
    both = gru.compute_gradient(y, h, False)
    parts = gru.compute_gradient(y, False) + gru.compute_gradient(d_state=h, parameters=False)
    np.testing.assert_allclose(both, parts, atol=1e-6)
    assert not gru.weight_hh_l0.grad.any()
    gru.compute_gradient(y, None)
    assert gru.weight_hh_l0.grad.any()


def test_a_listener_hears_of_outermost_passes_that_train():
    net, x, heard = mt.MLP([2, 3, 2]), mt.ones(2), []
    with reporting_input_gradients(lambda *report: heard.append(list(map(id, report)))):
        net.compute_gradient(net(x), parameters=False)
        dx = net.compute_gradient(x)
    assert heard == [[id(net), id(x), id(dx)]]
