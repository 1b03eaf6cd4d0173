"""Several threads. test_ops.py holds each shared op to the reference; these are about whole Programs."""

import os
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minitensor as mt
from minitensor.backends import limits
from minitensor.backends.cpu import executor, scheduling, sharing
from minitensor.backends.cpu.compiled_ops import Plan
from minitensor.backends.cpu.loops import NEEDS, NUMBER
from minitensor.backends.cpu.tuning import Tuner
from minitensor.rl import DDPG, PPO
from tests.backends.programs import program_of
from tests.plain_spaces import Box
from tests.processes import python


def force(monkeypatch, threads, place=sharing.by_rows):
    def run(self, count):
        plan = Plan(threads)
        if threads > 1 and plan not in self.compiled.jobs:
            self.compiled.prepare(plan, place(self.compiled.ops, threads))
        self.compiled.run(plan, count, self._shifts)

    monkeypatch.setattr(executor.Executor, "__call__", run)


def trained(updates=20, **settings):
    agent = DDPG(Box(-1, 1, 9), Box(-1, 1, 2), hidden=[70, 130, 33], batch_size=75, seed=0, **settings)
    random = np.random.default_rng(0)
    for state, following in random.normal(size=(100, 2, 9)):
        agent.observe(state, random.uniform(-1, 1, 2), -float(state[0] > 0), following, False)
    agent.update(updates)
    return agent


@pytest.mark.parametrize("layer_norm", [False, True])
def test_any_number_of_threads_gives_the_same_bits(monkeypatch, layer_norm):
    as_tuned = trained(layer_norm=layer_norm).state_dict()
    for threads in (1, 2, 3, 4):
        force(monkeypatch, threads)
        np.testing.assert_equal(trained(layer_norm=layer_norm).state_dict(), as_tuned)


def as_whole_ops(ops, threads):
    return scheduling.schedule(ops).placed


def test_scheduling_whole_ops_gives_the_same_bits(monkeypatch):
    expected = trained().state_dict()
    force(monkeypatch, 2, as_whole_ops)
    np.testing.assert_equal(trained().state_dict(), expected)


def test_an_actor_and_its_critic_learn_on_a_thread_each():
    agent = PPO(Box(-1, 1, 3), Box(-1, 1, 1), rollout=256, batch_size=256, epochs=1)
    for state in np.random.default_rng(0).normal(size=(256, 3)):
        agent.observe(state, [0.0], 1.0, state, False)
    agent.update()
    ops = program_of(agent._recorded_learn).ops
    placed = as_whole_ops(ops, 2)
    assert [len(op) for op in placed] == [1] * len(ops)
    wide = [thread for op in placed for thread in op if op[thread][:2] == ("matmul", "gate")]
    assert sorted(wide) == [0, 0, 1, 1]


def test_a_forward_pass_needs_no_wait():
    step = mt.capture(mt.MLP([20, 64, 64, 64, 3]).predict)
    step(mt.ones((64, 20)))
    for own, sync in sharing.share(sharing.by_rows(program_of(step).ops, 2), 2):
        assert len(own) == 4
        assert not sync[:-1, NEEDS:].any()


def run_in_the_worst_order(shares, random):
    """One thread runs as far ahead as its waits allow, then another."""
    backend, at, progress = mt.ones(1).view.buffer.backend, [0] * len(shares), [0] * len(shares)
    while any(position < len(share.ops) for position, share in zip(at, shares, strict=True)):
        ops, sync = shares[me := random.integers(len(shares))]
        while at[me] < len(ops) and (sync[at[me], NEEDS:] <= progress).all():
            backend.execute(ops[at[me]])
            progress[me], at[me] = sync[at[me], NUMBER], at[me] + 1


STATEMENTS = [
    "a += b.T",
    "a[...] = mt.tanh(b @ c)",
    "a[:20] = b[20:]",
    "a[::-1] -= b",
    "a[:, :17] = b[:, 23:]",
    "a -= b.mean(axis=0)",
    "a[0] = b.max(axis=1)",
    "a[...] = b[[3, 39] * 20]",
    "a.add_at([1, 38], b[:2])",
    "a[...] = mt.sin(mt.sin(b.T) * c.sum())",
    "a[:2] = mt.tanh(b[:2] @ c.T)",
]


@pytest.mark.parametrize("place", [sharing.by_rows, as_whole_ops])
@settings(max_examples=60)
@given(
    lines=st.lists(st.tuples(st.sampled_from(STATEMENTS), st.permutations(range(3))), min_size=2, max_size=8),
    threads=st.integers(2, 4),
    seed=st.integers(0, 99),
)
def test_the_waits_are_enough_whatever_the_timing(place, lines, threads, seed):
    random = np.random.default_rng(seed)
    start = random.normal(size=(3, 40, 40)) / 4
    tensors = [mt.Tensor(values, "float64") for values in start]

    @mt.capture
    def step():
        for statement, order in lines:
            exec(statement, {"mt": mt, **{name: tensors[at] for name, at in zip("abc", order, strict=True)}})

    step()
    expected = [tensor.numpy() for tensor in tensors]
    for tensor, values in zip(tensors, start, strict=True):
        tensor[...] = values
    run_in_the_worst_order(sharing.share(place(program_of(step).ops, threads), threads), random)
    np.testing.assert_allclose([tensor.numpy() for tensor in tensors], expected, atol=1e-9)


@pytest.mark.parametrize("place", [sharing.by_rows, as_whole_ops])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_bad_index_stops_every_thread_at_the_same_op(monkeypatch, threads, place):
    force(monkeypatch, threads, place)
    before, after, index, table = mt.zeros(99), mt.zeros(99), mt.zeros((), "int64"), mt.ones((5, 99))

    @mt.capture
    def step():
        before[...] += 1
        row = table[index]
        after[...] += 1
        index[...] += row.sum().astype("int64") // 99

    with pytest.raises(IndexError, match="index 5 is out of range"):
        step.repeat(100)
    assert (set(before.tolist()), set(after.tolist())) == ({6}, {5})
    index[...] = 0
    step.repeat(5)
    assert set(after.tolist()) == {10}


def test_workers_go_to_sleep_and_wake_again(monkeypatch):
    force(monkeypatch, 3)
    x = mt.zeros(100)
    step = mt.capture(lambda: x.__iadd__(x[::-1] * 0 + 1))
    for pause in np.linspace(0, 1e-3, 200):  # some calls come just as a worker is dropping off
        step()
        time.sleep(pause)
    assert set(x.tolist()) == {200}
    from minitensor.backends.cpu.loops import ASLEEP
    from minitensor.backends.cpu.thread_pool import pool

    deadline = time.monotonic() + 30
    while not pool._slots[1:3, ASLEEP].all() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pool._slots[1:3, ASLEEP].all()


def test_python_threads_can_train_at_once(monkeypatch):
    force(monkeypatch, 2)
    states = []
    trainers = [threading.Thread(target=lambda: states.append(trained().state_dict())) for _ in range(3)]
    for method in (threading.Thread.start, threading.Thread.join):
        for trainer in trainers:
            method(trainer)
    np.testing.assert_equal(states, [trained().state_dict()] * 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_both_sides_of_a_fork_go_on():
    code = """
import os, sys, threading, minitensor as mt
from minitensor.backends.cpu.executor import Executor, Plan
Executor.__call__ = lambda self, count: self.compiled.run(Plan(2), count)
x = mt.zeros(100)
step = mt.capture(lambda: x.__iadd__(x[::-1] * 0 + 1))
step()
child = os.fork()
step.repeat(9)
status = os.wait()[1] if child else 0
print(x.sum().item(), threading.active_count(), status)
"""
    result = python("-c", code)
    assert (result.stdout, result.returncode) == ("1000.0 2 0\n" * 2, 0), result.stderr


def tuned(tuner, seconds_with, duration):
    """The share of the best possible work that it gets done on a machine with these times for a repeat."""
    elapsed = done = 0
    while elapsed < duration:
        count = tuner.repeats_at_once()
        seconds = count * seconds_with[tuner.plan.threads if tuner.plan.by_rows else "whole ops"]
        tuner.record(count, seconds)
        elapsed, done = elapsed + seconds, done + count
    return done * min(seconds_with.values()) / elapsed


def test_the_tuner_finds_the_best_number_and_follows_a_change():
    tuner, quiet = Tuner([Plan(1), Plan(2), Plan(4), Plan(6)]), {1: 4e-4, 2: 2.2e-4, 4: 1.3e-4, 6: 1.6e-4}
    assert tuned(tuner, quiet, 5) > 0.95
    assert tuned(tuner, {1: 4e-4, 2: 9e-4, 4: 5e-3, 6: 2e-2}, 5) > 0.9  # the other cores are taken
    assert tuned(tuner, quiet, 20) > 0.9


@pytest.mark.parametrize(("by_rows", "whole_ops"), [(6e-4, 3e-4), (3e-4, 6e-4)])
def test_the_tuner_finds_either_way_to_use_two_threads(by_rows, whole_ops):
    tuner = Tuner([Plan(1), Plan(2), Plan(2, by_rows=False)])
    assert tuned(tuner, {1: 4e-4, 2: by_rows, "whole ops": whole_ops}, 5) > 0.95


@pytest.mark.slow
def test_small_steps_and_a_limit_of_one_stay_on_one_thread():
    code = """
import threading, minitensor as mt
def run(width, repeats):
    mt.capture(mt.MLP([width] * 3).predict).repeat(repeats, mt.ones((width, width)))
    print(sum(thread.name != "minitensor-compiler" for thread in threading.enumerate()))
run(256, 300)
mt.set_backend("cpu", threads=2)
run(8, 10**5)
run(256, 1000)
"""
    assert python("-c", code, MINITENSOR_THREADS="1").stdout.split() == ["1", "1", "2"]


def test_bad_limits():
    with pytest.raises(ValueError, match="threads must be at least 1"):
        mt.set_backend("cpu", threads=0)
    with pytest.raises(ValueError, match="threads is for the 'cpu' backend, not for 'numpy'"):
        mt.set_backend("numpy", threads=2)
    result = python("-c", "import minitensor as mt; mt.ones(1)", MINITENSOR_THREADS="many")
    assert "MINITENSOR_THREADS must be a whole number" in result.stderr


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/f00",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (None, {}, 8),
    ],
)
def test_affinity_and_quotas(monkeypatch, tmp_path, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in (files | ({"groups": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    assert limits.available_cores() == cores
