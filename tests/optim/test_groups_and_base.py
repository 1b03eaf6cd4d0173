"""Parameter groups, and optimisers that users write."""

import copy

import numpy as np
import pytest

import minitensor as mt
from minitensor import optim


class MyAdam(optim.Optimizer):
    """It assigns one moment and changes the other in place, as it does the gradient and the parameter."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), weight_decay=0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, state=["m", "v"])
        self.betas = betas

    def update(self, parameter, gradient, state, group):
        beta1, beta2 = group["betas"]
        gradient += group["weight_decay"] * parameter
        state["m"] = beta1 * state["m"] + (1 - beta1) * gradient
        state["v"] *= beta2
        state["v"] += (1 - beta2) * gradient**2
        m = state["m"] / (1 - beta1 ** state["step"])
        v = state["v"] / (1 - beta2 ** state["step"])
        parameter -= group["lr"] * m / (mt.sqrt(v) + 1e-8)
        return parameter


SECOND_GROUPS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True},
    "Adam": {"lr": 0.05, "amsgrad": True, "betas": (0.5, 0.9)},
    "AdamW": {"lr": 0.05, "weight_decay": 0.3, "maximize": True},
    "RMSprop": {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "maximize": True},
    "MyAdam": {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.1},
}


def groups_of(parameters, name):
    return [{"params": parameters[:2]}, {"params": parameters[2], **SECOND_GROUPS[name]}, {"params": []}]


def make(name, parameters):
    return (MyAdam if name == "MyAdam" else getattr(optim, name))(groups_of(parameters, name))


def three_parameters(dtype="float32"):
    return [mt.Parameter(mt.randn(shape), dtype) for shape in [(3, 5), (), (19,)]]


@pytest.mark.kernels
@pytest.mark.parametrize("name", SECOND_GROUPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_groups_match_pytorch(torch, backend, mode, name, dtype, tolerance):
    """Each parameter misses some gradients, the first step's among them, and one rate changes midway."""
    ours = three_parameters(dtype)
    theirs = [torch.from_numpy(parameter.numpy()) for parameter in ours]
    optimizer = make(name, ours)
    their_optimizer = getattr(torch.optim, name.removeprefix("My"))(groups_of(theirs, name))
    step = mode(optimizer.step)
    random = np.random.default_rng(0)
    for i in range(9):
        for position, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            their.grad = None
            if i % 4 != position:
                their.grad = torch.tensor(random.normal(size=our.shape), dtype=their.dtype)
                our.grad += their.grad.numpy()
        if i == 5:
            optimizer.param_groups[1]["lr"] *= 0.3
            their_optimizer.param_groups[1]["lr"] *= 0.3
        step()
        their_optimizer.step()
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our, their, atol=tolerance, rtol=tolerance)


def advance(optimizer):
    for _ in range(3):
        for parameter in optimizer.parameters():
            parameter.grad += parameter
        optimizer.step()
    return [parameter.tolist() for parameter in optimizer.parameters()]


@pytest.mark.parametrize("name", SECOND_GROUPS)
def test_a_state_dict_or_a_deep_copy_resumes_every_group(name):
    optimizer = make(name, three_parameters())
    optimizer.param_groups[1]["lr"] = 0.123
    advance(optimizer)
    resumed = make(name, [mt.Parameter(parameter) for parameter in optimizer.parameters()])
    resumed.load_state_dict(optimizer.state_dict())
    twin = copy.deepcopy(optimizer)
    assert advance(optimizer) == advance(resumed) == advance(twin)
    twin.param_groups[1]["lr"] = 0.5
    assert (twin.state_dict()["group1.lr"], optimizer.param_groups[1]["lr"]) == (0.5, 0.123)


def test_a_rate_changes_inside_a_captured_function(mode):
    a, b = mt.Parameter([0.0]), mt.Parameter([0.0])
    optimizer = optim.SGD([{"params": [a]}, {"params": [b], "lr": 8}], lr=1)

    @mode
    def step():
        a.grad = b.grad = -1
        optimizer.step()
        before = optimizer.param_groups[1]["lr"]
        for group in optimizer.param_groups:
            group["lr"] *= 0.5
        return before

    assert [float(step()) for _ in range(3)] == [8, 4, 2]
    assert (a.item(), b.item()) == (1.75, 14)


def test_lr_sets_every_group_and_never_hides_a_difference():
    optimizer = make("SGD", three_parameters())
    with pytest.raises(ValueError, match="param_groups"):
        optimizer.lr *= 0.5
    optimizer.lr = 0.25
    assert [group["lr"] for group in optimizer.param_groups] == [optimizer.lr] * 3 == [0.25] * 3


def test_rmsprop_leaves_no_denormal_and_no_nan(backend):
    p = mt.Parameter(np.ones(4))
    optimizer = optim.RMSprop([p], alpha=0.6, momentum=0.6, centered=True)

    @mt.capture
    def step(gradient):
        p.grad += gradient * mt.Tensor([1, 3, 7, 11])
        optimizer.step()

    step.repeat(40, 0.1)  # a constant gradient has no variance, and rounding may take it below 0
    for _ in range(12):
        step.repeat(20, 0.0)
        for moment in optimizer.state_dict().values():
            assert not ((moment != 0) & (np.abs(moment) < np.finfo(np.float32).tiny)).any()
    assert np.isfinite(p.numpy()).all()
    assert not optimizer.state_dict()["0.square_avg"].any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), "more than one parameter group: 0 and 1"),
        (lambda p: optim.Adam([{"params": [p], "weight_decy": 0}]), "Did you mean 'weight_decay'"),
        (lambda p: optim.Adam([{"lr": 0.1}]), 'needs the key "params"'),
        (lambda p: optim.Adam([{"params": []}]), "empty"),
        (lambda p: optim.Adam([{"params": [p]}, p]), "only dicts"),
        (lambda p: optim.Adam([{"params": mt.Linear(1, 1)}]), "got Linear"),
        (lambda p: optim.Adam([{"params": [p], "lr": -1}]), "lr must lie in"),
        (lambda p: optim.RMSprop([p], alpha=1.5), "alpha must lie in"),
        (lambda p: optim.SGD([p]).param_groups[0].update(momentum=0.9), "momentum is fixed"),
        (lambda p: optim.SGD([p]).param_groups[0].update(LR=0.9), "Did you mean 'lr'"),
        (lambda p: optim.Optimizer([p], 0.1), "dict of settings"),
        (lambda p: optim.Optimizer([p], {"lr": 1}, ["step"]), "is there already"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(mt.Parameter([1.0]))


def with_update(update):
    kind = type("Mine", (optim.Optimizer,), {"update": update, "__module__": __name__})
    p = mt.Parameter([1.0, 2.0])
    p.grad += 1
    return p, kind([p], {"lr": 0.5, "count": 0}, state=["m"])


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, p, g, state, group: None, "must return the parameter's new value"),
        (lambda self, p, g, state, group: p.sum(), r"shape \(2,\), got shape \(\)"),
        (lambda self, p, g, state, group: state.update(t=1) or p, r"state=\['t'\]"),
        (lambda self, p, g, state, group: state.update(m=1) or p, r"state\['m'\] as a Tensor"),
        (lambda self, p, g, state, group: state.update(step=state["step"] + 1) or p, "already counts"),
    ],
)
def test_a_mistake_in_update_is_named(mode, update, message):
    p, optimizer = with_update(update)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mode(optimizer.step)()
    assert p.tolist() == [1, 2]


@pytest.mark.parametrize("start", [lambda: 0, lambda: mt.zeros(2)])
def test_state_in_an_attribute_is_refused_under_capture(start):
    def update(self, parameter, gradient, state, group):
        self.total = self.total + 1
        return parameter - gradient / self.total

    _, optimizer = with_update(update)
    optimizer.total = start()
    with pytest.raises(RuntimeError, match=r"changes \w+\.total"):
        mt.capture(lambda: optimizer.step())()


def test_update_gets_the_parameter_itself_and_may_keep_its_old_value(mode):
    def update(self, parameter, gradient, state, group):
        assert parameter is p
        state["m"] = parameter
        return parameter - gradient

    p, optimizer = with_update(update)
    mode(optimizer.step)()
    assert (p.tolist(), optimizer.state_dict()["0.m"].tolist()) == ([0, 1], [1, 2])


def test_state_of_another_shape_and_dtype(mode):
    class Averaging(optim.Optimizer):
        def initial_state(self, parameter, group):
            return {"start": parameter, "rises": mt.zeros((), "int64")}

        def update(self, parameter, gradient, state, group):
            state["rises"] += (gradient < 0).sum()
            return (parameter - group["lr"] * gradient + state["start"]) / 2

    p = mt.Parameter([4.0])
    optimizer = Averaging([p], {"lr": 1})
    step = mode(optimizer.step)
    for gradient in (-4, None, -2):
        p.grad = gradient
        step()
    saved = optimizer.state_dict()
    assert (p.item(), saved["0.start"], saved["0.rises"], saved["0.step"]) == (6, 4, 2, 2)
