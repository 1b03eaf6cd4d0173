import numpy as np
import pytest

import minitensor as mt
from tests.backends.programs import program_of


def test_a_training_step_is_fused_and_drops_the_first_input_gradient():
    net, loss = mt.MLP([3, 8, 2]), mt.MSELoss()

    @mt.capture
    def step(x, y):
        loss(net(x), y)
        net.compute_gradient(loss.compute_gradient())

    step(mt.randn(5, 3), mt.randn(5, 2))
    ops = program_of(step).ops
    products = [(op.function, op.outputs[0].shape, len(op.inputs)) for op in ops if op.kind == "matmul"]
    assert products == [
        ("relu", (5, 8), 3),
        ("identity", (5, 2), 3),
        ("identity", (2, 8), 3),
        ("gate", (5, 8), 3),
        ("identity", (8, 3), 3),
    ]


def test_intermediates_share_memory():
    @mt.capture
    def chain(x):
        for _ in range(20):
            x = mt.sin(x)
        return x

    chain(mt.randn(100))
    assert len({id(buffer.memory) for buffer in program_of(chain).touched}) <= 4


def accumulate_into_operand(x, w):
    x = x.copy()
    x += x @ w
    return x


def product_used_twice(x, w):
    z = x @ w
    return mt.maximum(z, 0) + z


def product_also_returned(x, w):
    z = x @ w
    return mt.stack([mt.tanh(z), z])


def add_into_transposed(x, w):
    total = mt.ones((6, 6))
    view = total.T
    view += x @ w
    return total


@pytest.mark.parametrize(
    "function",
    [
        accumulate_into_operand,
        product_used_twice,
        product_also_returned,
        add_into_transposed,
        lambda x, w: mt.concat([x @ w + w[0], x, (x @ w).astype("float64")], axis=1),
        lambda x, w: mt.stack([x @ w, w @ x], axis=2),
        lambda x, w: (x @ w) + w[:, :1],
        lambda x, w: (x @ w) + w.T,
        lambda x, w: (x @ w) + 1,
        lambda x, w: (x @ w) + w.astype("float64"),
        lambda x, w: (x @ w).T + w,
        lambda x, w: (x @ w)[:3] + w[0],
        lambda x, w: (x @ w) + mt.stack([w, w]),
        lambda x, w: mt.maximum(x @ w, 0) + w[0],
        lambda x, w: mt.maximum(x @ w, 1),
        lambda x, w: mt.tanh(x @ w + w[0] + w[1]),
        lambda x, w: x * (w[0] > 0),
        lambda x, w: 2 * (w > 0),
        lambda x, w: 0.5 * (w > 0),
        lambda x, w: x * (w > 0).T,
        lambda x, w: x * (w > 1),
        lambda x, w: (x @ w) * (w > 0),
        lambda x, w: (x @ w + w[0]) * (w > 0),
        lambda x, w: w * (x @ w > 0),
        lambda x, w: (x @ w) * (w.T > 0),
    ],
)
def test_near_misses_of_each_fusion_equal_eager(backend, function):
    x, w = mt.randn(6, 6), mt.randn(6, 6)
    np.testing.assert_allclose(mt.capture(function)(x, w), function(x, w), atol=1e-5)


def step_once(net, optimizer, x):
    net.compute_gradient(net(x))
    optimizer.step()


def accumulate_two_batches(net, optimizer, x):
    net.compute_gradient(net(2 * x))
    step_once(net, optimizer, x)


def clip_first(net, optimizer, x):
    net.compute_gradient(net(x))
    mt.optim.clip_grad_norm(net.parameters(), 0.1)
    optimizer.step()


def overwrite_the_input_first(net, optimizer, x):
    own = x.copy()
    net.compute_gradient(net(own))
    own *= 3
    optimizer.step()


def change_the_rate_first(net, optimizer, x):
    net.compute_gradient(net(x))
    optimizer.lr *= 0.5
    optimizer.step()


def step_twice(net, optimizer, x):
    step_once(net, optimizer, x)
    optimizer.step()


def discard_first(net, optimizer, x):
    net.compute_gradient(net(x))
    optimizer.zero_grad()
    optimizer.step()


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"weight_decay": 0.1}])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "step",
    [
        step_once,
        accumulate_two_batches,
        clip_first,
        overwrite_the_input_first,
        change_the_rate_first,
        step_twice,
        discard_first,
    ],
)
def test_sgd_straight_into_the_weights_equals_eager(backend, step, batch, options):
    def outcome(mode):
        mt.seed(0)
        net = mt.MLP([4, 20, 2])
        optimizer = mt.optim.SGD(net.parameters(), 0.1, **options)
        run = mode(lambda x: step(net, optimizer, x))
        run(mt.randn(batch, 4))
        net.compute_gradient(net(mt.randn(2, 4)))  # a gradient from outside the recording
        for _ in range(2):
            run(mt.randn(batch, 4))
        gradients = [parameter.grad.numpy() for parameter in net.parameters()]
        return [*net.state_dict().values(), *gradients, *optimizer.state_dict().values()]

    for got, expected in zip(outcome(mt.capture), outcome(lambda function: function), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_plain_sgd_never_stores_a_weights_gradient():
    net = mt.MLP([4, 20, 2])
    optimizer = mt.optim.SGD(net.parameters())
    step = mt.capture(lambda x: step_once(net, optimizer, x))
    step(mt.randn(1, 4))
    written = {op.outputs[0] for op in program_of(step).ops if op.kind == "matmul"}
    assert all(layer.weight.view in written and layer.weight.grad.view not in written for layer in net)


@pytest.mark.parametrize(("size", "is_fused"), [(8, True), (7, False)])  # no window covers the 7th row
def test_a_relu_between_a_convolution_and_pooling_needs_no_op_of_its_own(backend, size, is_fused):
    net = mt.Sequential(mt.Conv2d(2, 3, 3, padding=1), mt.ReLU(), mt.MaxPool2d(2))

    def gradient(x):
        return net.compute_gradient(mt.cos(net(x)))

    x = mt.randn(2, 2, size, size)
    captured = mt.capture(gradient)
    np.testing.assert_allclose(captured(x).numpy(), gradient(x).numpy(), atol=1e-6)
    functions = {op.function for op in program_of(captured).ops}
    assert "maximum" not in functions
    assert ("gate" not in functions) == is_fused
