"""Specialised Programs: fused ops, their generated kernels, and the switch to them."""

import os
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minitensor as mt
from minitensor.backends import fusion
from minitensor.backends.cpu import executor
from minitensor.backends.cpu.compiled_ops import Plan
from minitensor.backends.ops import COMPARISONS
from minitensor.rl import PPO, SAC
from minitensor.tensor import apply
from tests.backends.programs import program_of
from tests.plain_spaces import Box
from tests.processes import python


def specialized(captured, threads=1):
    run = program_of(captured).run
    run.compiled = executor.specialized(run.compiled.ops, run._results, threads)
    return run.compiled


def kinds_of(function, *arguments):
    captured = mt.capture(function)
    captured(*arguments)
    return [op.kind for op in specialized(captured).ops]


AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.49, 0.51, 9.5, -88.5, 104.0, 1e-40, 3e38, np.inf, -np.inf, np.nan]
UNARY = ("copy", "negative", "abs", "sign", "sqrt", "exp", "log", "tanh", "sigmoid", "erf")


@pytest.mark.parametrize("function", fusion.FUSIBLE)
def test_each_function_has_the_bits_of_the_general_kernel(function):
    count = 1 if function in UNARY else 3 if function in ("clip", "where", "lerp") else 2
    random = np.random.default_rng(0)
    values = np.concatenate([random.choice(AWKWARD, (3, 2000)), 4 * random.normal(size=(3, 1003))], axis=1)
    inputs = [mt.Tensor(row) for row in values[:count]]
    out = mt.zeros(3003, "bool" if function in COMPARISONS else "float32")
    step = mt.capture(lambda: apply(function, *inputs, out=out))
    expected = step().numpy()
    assert [op.kind for op in specialized(step).ops] == ["fused"]
    out[...] = 1
    actual = step().numpy()
    np.testing.assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


# a, b and c are state of shape (rows, columns). t and u are intermediates, and t is returned.
STATEMENTS = [
    "t = mt.tanh(a * b + 0.5)",
    "t, u = u - t, t",
    "u = mt.where(t > b, t, mt.exp(-abs(u)))",
    "u = (t - t.mean(axis=1, keepdims=True)) / mt.sqrt((t * t).mean(axis=1, keepdims=True) + 1)",
    "t = u * b[0] + c[:, :1]",
    "t = t * (a[:, -1:] * 0.5) - b[-1, -1] * 0.25",
    "t = t + mt.sin(u) * (u < 0.1)",
    "t = mt.tanh(t @ (b.T @ u) / t.size)",
    "t = t.copy(); t[::2] *= 0.5",
    "t = t.copy(); t += u; u = t * 0.5; t -= 1",
    "u = mt.concat([t[:, :1] * 2, u[:, 1:]], axis=1)",
    "u = t[::-1, ::-1] + a",
    "u = u - t.mean(axis=0)",
    "u = mt.tanh(t.reshape(-1) * 2).reshape(t.shape)",
    "u = mt.tanh(t.T * b.T).T",
    "u = (t.astype('float64') / 3).astype('float32') * (t > 0).astype('uint8')",
    "u = u + t.astype('int32').astype('float32') / 8",
    "u = t[[0] * len(t)] * 0.5",
    "a[...] = t.clip(-1, 1)",
    "a *= 0.5; t = t + a; a += 0.25",
    "a[::-1] -= 0.5 * u",
    "a[:, 0] = mt.tanh((t * b).sum(axis=1))",
    "a[0, 0] = (u * u).mean()",
    "a[0] = b[-1] * u[0]",
]


def run_statements(backend, lines, start, choose_plan=None):
    mt.set_backend(backend)
    state = [mt.Tensor(values) for values in start]

    @mt.capture
    def step():
        names = {"mt": mt, "t": state[0] * 1, "u": state[1] * 1}
        for statement, order in lines:
            names |= {name: state[at] for name, at in zip("abc", order, strict=True)}
            exec(statement, names)
        return names["t"]

    result = step()
    if choose_plan:
        compiled = specialized(step, threads=3)
        plan = choose_plan([Plan(1), *compiled.jobs])
        program_of(step).run = lambda repeats: compiled.run(plan, repeats)
        for tensor, values in zip(state, start, strict=True):
            tensor[...] = values
        result = step()
    return [tensor.numpy() for tensor in (result, *state)]


@settings(max_examples=100)
@given(
    lines=st.lists(st.tuples(st.sampled_from(STATEMENTS), st.permutations(range(3))), min_size=1, max_size=7),
    shape=st.sampled_from([(1, 1), (1, 70), (33, 1), (5, 3), (26, 32), (32, 32), (25, 41), (2, 2100)]),
    choice=st.integers(0, 11),
)
def test_random_programs_keep_their_bits_through_every_pass(lines, shape, choice):
    start = np.random.default_rng(choice).normal(size=(3, *shape)).astype(np.float32)
    general = run_statements("cpu", lines, start)
    generated = run_statements("cpu", lines, start, lambda plans: plans[choice % len(plans)])
    for actual, expected in zip(generated, general, strict=True):
        np.testing.assert_array_equal(actual, expected)
    for actual, expected in zip(generated, run_statements("numpy", lines, start), strict=True):
        assert np.isclose(actual, expected, 1e-3, 1e-3).mean() > 0.99  # rounding may tip a comparison


def test_a_layer_norm_and_its_activation_are_one_kernel():
    assert kinds_of(mt.Sequential(mt.LayerNorm(64), mt.ELU()).predict, mt.randn(9, 64)) == ["fused"]


def test_a_long_chain_is_cut():
    def chain(x):
        for number in range(2 * fusion.MOST_OPS):
            x = x.clip(-number, number + 0.5)
        return x

    assert kinds_of(chain, mt.randn(50)) == ["fused"] * 2


def test_no_write_to_state_passes_a_bad_index():
    count, table, index = mt.zeros(9), mt.ones((5, 9)), mt.zeros((), "int64")

    @mt.capture
    def step():
        count[...] += 1
        return count * table[index]

    step()
    specialized(step)
    index[...] = 5
    with pytest.raises(IndexError):
        step()
    assert set(count.tolist()) == {2}


@pytest.mark.parametrize("kind", [SAC, PPO])
def test_an_agent_learns_the_same_whenever_the_switch_comes(monkeypatch, kind):
    def trained():
        sizes = {"rollout": 64, "epochs": 4} if kind is PPO else {}
        options = {"hidden": [48, 40], "batch_size": 32, "activation": "elu", "layer_norm": True, **sizes}
        agent = kind(Box(-1, 1, 5), Box(-1, 1, 2), seed=0, **options)
        random = np.random.default_rng(0)
        for _ in range(3):
            for state, following in random.normal(size=(64, 2, 5)):
                agent.observe(state, random.uniform(-1, 1, 2), float(state[0]), following, False)
            agent.update()
        return agent.state_dict()

    expected = trained()
    monkeypatch.setattr(executor, "_HOT_SECONDS_PER_OP", 0)
    monkeypatch.setattr(executor.background, "try_to_start", lambda job: job())
    np.testing.assert_equal(trained(), expected)


def test_a_program_is_specialised_in_the_background_only_once_it_is_hot():
    x = mt.zeros(100_000)
    step = mt.capture(lambda: x.__iadd__(x * 0 + 1))
    step()
    run = program_of(step).run
    general = run.compiled
    assert not run._is_hot
    calls, deadline = 1, time.monotonic() + 60
    while run.compiled is general and time.monotonic() < deadline:
        step.repeat(10)
        calls += 10
    step()
    assert [op.kind for op in run.compiled.ops] == ["fused"]
    assert set(x.tolist()) == {calls + 1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_both_sides_of_a_fork_during_specialising_can_specialise():
    code = """
import os, time, minitensor as mt
from minitensor.backends.cpu import executor
executor._HOT_SECONDS_PER_OP = 0
def runner(size):
    step = mt.capture(lambda x: mt.tanh(x) + mt.exp(x))
    step(mt.zeros(size))
    return step, next(iter(step._replays.values())).program.run
runner(99)
child = os.fork()
step, run = runner(77)
while run.compiled.ops[0].kind != "fused":
    step(mt.zeros(77))
status = os.wait()[1] if child else 0
print(step(mt.zeros(77)).sum().item(), status)
"""
    result = python("-c", code)
    assert (result.stdout, result.returncode) == ("77.0 0\n" * 2, 0), result.stderr
