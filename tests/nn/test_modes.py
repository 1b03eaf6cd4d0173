"""Training mode and evaluation mode, eager and captured."""

import numpy as np
import pytest

import minitensor as mt


class Double(mt.Layer):
    """Doubles in training mode alone, and asks for the mode again on the way back."""

    def forward(self, x):
        return x * (2 if self.training else 1)

    def compute_gradient(self, dy):
        return dy * (2 if self.training else 1)


class Holder(mt.Layer):
    def __init__(self):
        self.parts = {"inner": [Double()]}

    def forward(self, x):
        return self.parts["inner"][0](x)


def one():
    return mt.ones(1)


def test_modes_reach_every_inner_layer():
    net = mt.Sequential(Holder(), Double())
    assert net.training is True and net(one()).item() == 4
    assert net.eval() is net and net(one()).item() == 1
    assert net.copy().training is False and not net.state_dict()
    assert net.train() is net and net.predict(one()).item() == 1
    assert net(one()).item() == 4
    with pytest.raises(TypeError, match="True or False"):
        net.train("eval")


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_captured_function_keeps_a_recording_for_each_mode(as_argument):
    net = mt.Sequential(Holder(), Double())
    inner = mt.capture(lambda x: net(x))
    run = mt.capture(lambda x, layer=None: layer(x) if layer else inner(x))
    arguments = (one(), net) if as_argument else (one(),)
    recordings = set()
    for _ in range(3):
        net.train()
        assert run(*arguments).item() == 4
        net[1].training = False
        assert run(*arguments).item() == 2
        net.eval()
        assert run(*arguments).item() == 1
        recordings |= set(run._replays.values())
    assert len(recordings) == 3


def test_a_captured_function_may_set_the_mode():
    net = Holder()

    @mt.capture
    def toggle(x):
        y = net(x)
        net.train(not net.training)
        return y

    assert [toggle(one()).item() for _ in range(4)] == [2, 1, 2, 1]
    assert toggle.repeat(2, one()).item() == 1 and net.training
    assert toggle.repeat(3, one()).item() == 2 and not net.training

    @mt.capture
    def validate(x):
        y = net.eval()(x)
        net.train()
        return y

    for mode in (True, False, True, False):
        net.train(mode)
        assert validate(one()).item() == 1 and net.training


@pytest.mark.parametrize("predict_first", [False, True])
def test_a_captured_function_inside_predict(predict_first):
    run = mt.capture(Double())

    class Outer(mt.Layer):
        def forward(self, x):
            return run(x)

    outer = Outer()
    for predicts in (predict_first, not predict_first) * 2:
        assert (outer.predict if predicts else outer)(one()).item() == (1 if predicts else 2)


def test_predict_leaves_modes_alone():
    class Restores(Holder):
        def forward(self, x):
            self.train(self.training)
            return super().forward(x)

    net = Restores()
    net.predict(one())
    assert net(one()).item() == 2


def test_an_overridden_train_is_called():
    class Frozen(Holder):
        def train(self, mode=True):
            super().train(mode)
            self.parts["inner"][0].eval()
            return self

    net = mt.Sequential(Frozen(), Double()).train()
    assert net[0].training and net(one()).item() == 2


def test_a_subclass_may_use_the_names_for_something_else():
    class Model(Holder):
        def __init__(self):
            super().__init__()
            self.training = mt.ones(2)

        def train(self, data, epochs):
            return "trained"

    class StartsOff(Double):
        training = False

    class HasMethod(Double):
        def training(self):
            return "mine"

    net = mt.Sequential(Model(), StartsOff(), HasMethod())
    assert net[1].training is False
    net.eval().train()
    assert net[0].eval().train([], 1) == "trained" and not net[0].parts["inner"][0].training
    np.testing.assert_array_equal(net.state_dict()["0.training"], [1, 1])
    assert net[1].training is True and net[2].training() == "mine"


def test_the_forward_pass_decides_the_mode_of_its_backward_pass(mode):
    net = mt.Sequential(Double())

    @mode
    def step(x):
        net(x)
        net.train(not net.training)
        return net.compute_gradient(x)

    assert [step(one()).item() for _ in range(4)] == [2, 1, 2, 1]
