"""Large arguments and results of a captured function, which the kernels use where they lie."""

import numpy as np
import pytest

import minitensor as mt
from minitensor.backends.cpu import executor
from minitensor.backends.cpu.compiled_ops import Plan
from minitensor.backends.cpu.tuning import Tuner
from tests.backends.programs import program_of

SIDE = 128


def mixed(x, y):
    product = mt.tanh(x @ y.T)
    return product * x[::-1] + y[3], product.sum(axis=1), product


def same_twice(x, y):
    return [z := x + y, z]


def views(x, y):
    return x, y[1:], (x * y).T, (x - y)[:-1]


def changes_one(x, y):
    x += y
    return x * 2


@pytest.mark.parametrize("function", [mixed, same_twice, views, changes_one])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_call_sees_its_own_arguments_and_keeps_its_own_results(monkeypatch, function, threads):
    monkeypatch.setattr(executor, "Tuner", lambda plans: Tuner([Plan(threads)]))
    monkeypatch.setattr(executor, "_WORK_PER_THREAD", 1)
    random = np.random.default_rng(0)
    layouts = [lambda t: t[:SIDE], lambda t: t[5:], lambda t: t[:SIDE].T, lambda t: t[:SIDE] * 1] * 2
    captured = mt.capture(function)
    calls = []
    for number, lay_out in enumerate(layouts):
        if number == len(layouts) // 2:
            program_of(captured).run.specialize()
        values = random.normal(size=(2, SIDE + 5, SIDE)) / 8
        ours, eager = ([lay_out(mt.Tensor(part, "float32")) for part in values] for _ in range(2))
        calls.append(([*captured(*ours), *ours], [*function(*eager), *eager]))
    for ours, eager in calls:
        for actual, expected in zip(ours, eager, strict=True):
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-4)


def test_nothing_large_is_copied(monkeypatch):
    captured = mt.capture(mixed)
    x = mt.randn(SIDE, SIDE)
    monkeypatch.setattr(type(x.view.buffer.backend), "copy", None)
    first, *_ = captured(x, x)
    second, *_ = captured(first, x)
    np.testing.assert_allclose(second.numpy(), mixed(first, x)[0].numpy(), atol=1e-3)


def test_an_argument_that_the_function_also_writes_by_another_name():
    state = mt.ones((SIDE, SIDE))

    @mt.capture
    def step(x):
        state[...] += 1
        return x * 1

    assert step(mt.zeros((SIDE, SIDE))).max().item() == 0
    assert step(state).min().item() == 3
