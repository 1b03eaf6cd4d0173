"""`predict` leaves nothing behind, and a backward pass is never silently of another forward pass."""

from types import SimpleNamespace

import numpy as np
import pytest

import minitensor as mt

pytestmark = pytest.mark.filterwarnings("error")

WRITES = {
    "assign": lambda layer, x: layer.mean.__setitem__(..., 0.9 * layer.mean + 0.1 * x.mean(axis=0)),
    "operator": lambda layer, x: layer.mean.__iadd__(x[0] / 10),
    "overlapping": lambda layer, x: (layer.mean[:1].__iadd__(5), layer.mean.__setitem__(..., 10)),
    "scatter": lambda layer, x: layer.mean.add_at([0, 1], 10),
    "mask": lambda layer, x: layer.mean.__setitem__(layer.mean == 0, 10),
    "captured": lambda layer, x: layer.bump(),
}


class Centre(mt.Layer):
    def __init__(self, write):
        self.mean = mean = mt.zeros(2)
        self.write = write
        self.bump = mt.capture(lambda: mean.__iadd__(10))

    def forward(self, x):
        self.write(self, x)
        return x - self.mean

    def compute_gradient(self, dy):
        return dy


@pytest.mark.parametrize("write", WRITES)
def test_predict_gives_the_same_output_and_changes_no_state(backend, mode, write):
    layer, x = Centre(WRITES[write]), mt.full((3, 2), 100.0)
    predict = mode(mt.Sequential(layer).predict)
    assert [predict(x).max().item() for _ in range(2)] == [90, 90]
    assert layer.mean.tolist() == [0, 0]
    assert (layer(x).max().item(), layer.mean.tolist()) == (90, [10, 10])
    predict(x)
    assert layer.compute_gradient(x).max().item() == 100


def test_predict_undoes_a_write_through_host_view_even_when_it_fails():
    def write(layer, x):
        with layer.mean.host_view() as array:
            array += 1
        raise KeyError

    layer = Centre(write)
    with pytest.raises(KeyError):
        layer.predict(mt.ones(2))
    assert layer.mean.tolist() == [0, 0]


def test_predict_restores_parameters_its_input_and_python_state():
    class Busy(mt.Layer):
        def __init__(self):
            self.gain = mt.Parameter([1.0])
            self.helper = SimpleNamespace(calls=0, total=mt.zeros(1))
            self.nested = {"seen": []}
            self.array = np.zeros(1)

        def forward(self, x):
            self.gain *= 2
            self.helper.calls += 1
            self.helper.total += x
            self.nested["seen"].append(x)
            self.array += 1
            x *= self.gain
            return x

    layer, x = Busy(), mt.ones(1)
    assert layer.predict(x).item() == 2
    assert (x.item(), layer.gain.item(), layer.helper.calls, layer.helper.total.item()) == (1, 1, 0, 0)
    assert (layer.nested, layer.array.tolist()) == ({"seen": []}, [0])


def test_predict_writes_to_a_state_that_its_caller_passes_and_draws_fresh_noise(mode):
    class Walk(mt.Layer):
        def forward(self, x, state):
            state += x
            return mt.rand(1)

    state = mt.zeros(1)
    predict = mode(lambda: Walk().predict(mt.ones(1), state))
    assert predict().item() != predict().item()
    assert state.item() == 2


MISMATCHES = {
    "validation": lambda net, loss, v, w: loss(net.predict(v), w),
    "scaled validation": lambda net, loss, v, w: loss(mt.tanh(net.predict(v)) * 2, w),
    "later pass": lambda net, loss, v, w: net(v),
    "another network": lambda net, loss, v, w: loss(mt.Tanh()(v), w),
}


@pytest.mark.parametrize("between", MISMATCHES)
def test_the_gradient_of_another_output_warns(mode, between):
    net, loss = mt.MLP([2, 3, 2]), mt.MSELoss()

    @mode
    def step(x, y, v, w):
        loss(net(x), y)
        MISMATCHES[between](net, loss, v, w)
        net.compute_gradient(0.5 * loss.compute_gradient())

    with pytest.warns(UserWarning, match="not on MLP's latest forward pass"):
        step(*(mt.randn(4, 2) for _ in range(4)))


def test_sound_uses_of_predict_and_losses_do_not_warn(mode):
    encoder, head = mt.MLP([2, 3, 2]), mt.Linear(2, 2)
    loss, validation = mt.MSELoss(), mt.MSELoss()
    optimizer = mt.optim.Adam(encoder.parameters() + head.parameters(), lr=0.01)

    @mode
    def step(x):
        validation(head.predict(encoder.predict(x)), x)
        code = encoder(x)
        value = loss(head(code) + 0.1 * encoder.predict(x), x + 0.1 * head.predict(x))
        encoder.compute_gradient(head.compute_gradient(loss.compute_gradient()))
        optimizer.step()
        return value

    x = mt.randn(8, 2)
    values = [step(x).item() for _ in range(20)]
    assert values[-1] < values[0]


@pytest.mark.parametrize("change", ["step", "replayed step", "assignment", "load"])
def test_a_backward_pass_after_the_weights_change_warns(change):
    net, x = mt.MLP([2, 3, 2]), mt.randn(4, 2)
    optimizer = mt.optim.SGD(net.parameters())
    replayed = mt.capture(optimizer.step)
    replayed()
    net.compute_gradient(net(x))
    {
        "step": optimizer.step,
        "replayed step": replayed,
        "assignment": lambda: net[1].weight.__imul__(2),
        "load": lambda: net.load_state_dict(mt.MLP([2, 3, 2]).state_dict()),
    }[change]()
    with pytest.warns(UserWarning, match=r"before optimizer\.step"):
        net.compute_gradient(x)


def test_a_step_that_skips_a_network_leaves_its_backward_pass_valid():
    first, second, x = mt.Linear(2, 2), mt.Linear(2, 2), mt.ones((1, 2))
    optimizer = mt.optim.SGD(first.parameters() + second.parameters())
    for _ in range(2):
        first(x), second.compute_gradient(second(x))
        optimizer.step()
        np.testing.assert_allclose(first.compute_gradient(x), x @ first.weight)
        optimizer.step()
