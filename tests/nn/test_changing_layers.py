"""Replacing, freezing and reloading parts of a network, eager and captured."""

import numpy as np
import pytest

import minitensor as mt

pytestmark = pytest.mark.filterwarnings("error")


class Model(mt.Layer):
    def __init__(self):
        self.body = mt.Sequential(mt.Linear(3, 3), mt.BatchNorm1d(3), mt.Dropout(1.0), mt.Linear(3, 3))
        self.heads = {"a": [mt.Linear(3, 2)]}
        self.scale = 1.0
        self.epoch = 0

    def forward(self, x):
        return self.heads["a"][0](self.body(x) + x) * self._factor()

    def _factor(self):
        return self.scale


CHANGES = {
    "dict": lambda m: m.heads.update(a=[mt.Linear(3, 2)]),
    "nested list": lambda m: m.heads["a"].insert(0, mt.Linear(3, 2)),
    "layers": lambda m: m.body.layers.pop(),
    "parameter": lambda m: setattr(m.body[3], "bias", mt.Parameter([1.0, 2.0, 3.0])),
    "no bias": lambda m: setattr(m.body[3], "bias", None),
    "dropout": lambda m: setattr(m.body[2], "p", 0),
    "own setting": lambda m: setattr(m, "scale", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_captured_function_notices(change):
    model, x = Model(), mt.randn(4, 3)
    run = mt.capture(lambda x: model(x))
    before = run(x).numpy()
    CHANGES[change](model)
    assert not np.allclose(run(x).numpy(), before)
    np.testing.assert_allclose(run(x).numpy(), model(x).numpy(), atol=1e-5)


def test_a_new_momentum_reaches_a_replay():
    norm, x = mt.BatchNorm1d(3), mt.randn(4, 3)
    run = mt.capture(norm)
    run(x)
    norm.momentum = 0
    mean = norm.running_mean.tolist()
    run(x + 5)
    assert norm.running_mean.tolist() == mean


def test_a_counter_or_a_repeated_setting_is_not_recorded_again(capsys):
    model, x = Model(), mt.randn(4, 3)
    run = mt.capture(lambda x: print("recorded") or model(x))
    for _ in range(6):
        model.epoch += 1
        model.scale = 2.0
        model.scale = 1.0
        run(x)
    assert capsys.readouterr().out.count("recorded") <= 2


@pytest.mark.parametrize("run", [lambda step: step, mt.capture], ids=["eager", "captured"])
def test_a_frozen_layer_neither_moves_nor_gathers_gradients(run):
    net, x = mt.MLP([3, 4, 1], "tanh"), mt.randn(4, 3)
    optimizer = mt.optim.AdamW(net.parameters())
    step = run(lambda: (net.compute_gradient(net(x)), optimizer.step()))
    for is_trained in (True, False, True):
        net[0].requires_grad_(is_trained)
        first, last = net[0].weight.tolist(), net[1].weight.tolist()
        step()
        assert (net[0].weight.tolist() != first) == is_trained
        assert net[1].weight.tolist() != last
        assert not net[0].weight.grad_sum.any()


def test_freezing_survives_a_copy_and_does_not_fail_gradcheck():
    layer = mt.Linear(2, 2).requires_grad_(False)
    assert not layer.copy().weight.requires_grad
    assert mt.gradcheck(layer, mt.randn(3, 2))
    with pytest.warns(UserWarning, match=r"requires_grad_\(True\)"):
        layer.requires_grad = True


def test_loading_without_strict():
    net = mt.MLP([2, 3, 1])
    head = net[1].weight.tolist()
    skipped = net.load_state_dict({"0.bias": np.ones(3), "other": 1}, strict=False)
    assert skipped.missing_keys == ["0.weight", "1.weight", "1.bias"]
    assert skipped.unexpected_keys == ["other"]
    assert net[0].bias.tolist() == [1, 1, 1]
    assert net[1].weight.tolist() == head
    with pytest.raises(ValueError, match="has shape"):
        net.load_state_dict({"1.bias": np.ones(5)}, strict=False)
