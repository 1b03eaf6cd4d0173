"""A layer that is called more than once outside any layer."""

import pytest

import minitensor as mt

pytestmark = pytest.mark.filterwarnings("error")


def shared_activation(a, b):
    first, second, relu, loss = mt.Linear(3, 3), mt.Linear(3, 3), mt.ReLU(), mt.MSELoss()

    def step():
        loss(relu(second(relu(first(a)))), b)
        dy = loss.compute_gradient()
        for layer in (relu, second, relu, first):
            dy = layer.compute_gradient(dy)

    return step


def chain(a, b):
    cell = mt.Linear(3, 3, "tanh")

    def step():
        cell(cell(a))
        cell.compute_gradient(cell.compute_gradient(b))

    return step


def siamese(a, b):
    encoder, head = mt.MLP([3, 4, 2]), mt.Linear(2, 3)

    def step():
        head(encoder(a) - encoder(b))
        d_gap = head.compute_gradient(b)
        encoder.compute_gradient(-d_gap)
        encoder.compute_gradient(d_gap)

    return step


def chunks(a, b):
    gru = mt.GRU(3, 3)

    def step():
        _, h = gru(a[:, None], gru.zero_state(1))
        gru(b[:, None], h)
        _, dh = gru.compute_gradient(b[:, None])
        gru.compute_gradient(a[:, None], dh)

    return step


@pytest.mark.parametrize("run", [lambda step: step, mt.capture], ids=["eager", "captured"])
@pytest.mark.parametrize("make", [shared_activation, chain, siamese, chunks])
def test_a_gradient_for_an_earlier_call_warns(make, run):
    step = run(make(mt.randn(4, 3), mt.randn(4, 3)))
    with pytest.warns(UserWarning, match="forward_pass="):
        step()


def test_going_back_twice_is_silent_after_validation_with_a_carried_state():
    gru, x = mt.GRU(3, 3), mt.randn(2, 1, 3)
    h = gru.zero_state(1)
    for _ in range(3):
        gru(x)  # validation, which feeds nothing
        y, h = gru(x, h)
        gru.zero_grad()
        gru.compute_gradient(y)
        once = gru.weight_hh_l0.grad.numpy()
        gru.compute_gradient(y)
        assert gru.weight_hh_l0.grad.numpy() == pytest.approx(2 * once, abs=1e-6)


def test_going_back_twice_is_silent_if_the_earlier_call_was_named_or_predicted():
    net, x = mt.MLP([3, 4, 3]), mt.randn(4, 3)
    first = net(x)
    call = net.latest_forward_pass
    gap = first - net(2 * x) + net.predict(x)
    net.compute_gradient(gap, forward_pass=call)
    assert net.compute_gradient(gap).tolist() == net.compute_gradient(gap).tolist()
