"""Rules that only the emulator can watch, and proof that it notices when they are broken."""

import collections
import gc
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.backends import selection
from minitensor.backends.cuda import resident
from minitensor.backends.cuda.plan import parts_of, stages_of
from minitensor.backends.cuda.runtime import copy_op, shared_runtime
from minitensor.backends.dtypes import FLOAT32
from minitensor.backends.memory import View
from minitensor.cli import main
from minitensor.functions import empty
from tests.plain_spaces import Box
from tests.processes import ROOT, environment, python

pytestmark = pytest.mark.usefixtures("emulated")

PRELUDE = """
import numpy as np, minitensor as mt
from tests import emulator
from minitensor.backends.cuda import resident, runtime
emulator.install()
Device = emulator.EmulatedDevice

def check_product(backend="cuda", **options):
    mt.set_backend(backend, threads_per_block=64, **options)
    a = np.random.default_rng(0).normal(size=(70, 70))
    step = mt.capture(lambda x: ((x @ x) @ x).sum(axis=0))
    for x in (a, 2 * a):
        np.testing.assert_allclose(step(mt.Tensor(x)), ((x @ x) @ x).sum(axis=0), rtol=1e-3, atol=0.1)

def plant(old, new):
    def edit(source):
        assert source.count(old) == 1, "the line to remove has changed"
        return source.replace(old, new)
    Device.edit_source = staticmethod(edit)
"""


def script(code):
    return python("-c", PRELUDE + code)


def small_agent(**settings):
    agent = rl.DDPG(Box(-1, 1, 3), Box(-1, 1, 2), hidden=[8, 8], batch_size=8, seed=0, **settings)
    for step in range(5):
        agent.observe(np.full(3, step), np.zeros(2), -1, np.ones(3), False)
    return agent


def test_the_checks_pass_when_nothing_is_planted():
    result = script("check_product(); check_product('cuda-managed'); check_product(executor='persistent')")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "line",
    ["__syncthreads();  // the tiles are whole", "__syncthreads();  // everyone has finished with them"],
)
def test_a_missing_barrier_is_caught(line):
    assert "Not equal to tolerance" in script(f"plant({line!r}, ''); check_product()").stderr


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("cuda-managed", "host touched managed memory before a sync"),
        ("cuda-pinned", "Not equal to tolerance"),
    ],
)
def test_a_missing_sync_is_caught(name, complaint):
    planted = "mt.set_backend('cuda', threads_per_block=64); runtime.Runtime.synchronize = lambda self: None"
    assert complaint in script(f"{planted}; check_product({name!r})").stderr


@pytest.mark.parametrize(
    ("offence", "complaint"),
    [
        ("import ctypes; ctypes.string_at(x.view.buffer.memory.address, 4)", "host touched device memory"),
        ("gpu.capture(lambda: gpu.allocate('device', 8))", "an allocation during capture"),
        ("gpu.capture(x.numpy)", "a sync during capture"),
    ],
)
def test_the_other_rules_are_enforced(offence, complaint):
    start = "check_product(); x = mt.ones(4); x.numpy(); gpu = runtime.shared_runtime().device"
    assert complaint in script(f"{start}\n{offence}").stderr


def test_an_update_is_one_graph_launch_and_nothing_else(cuda):
    agent = small_agent(target_every=1)
    agent.update()
    calls = shared_runtime().device.calls
    calls.clear()
    agent.update(1)
    for_one = collections.Counter(calls)  # with the reading of its losses
    calls.clear()
    agent.update(8)
    assert calls == for_one + collections.Counter({"graph launch": 7})


def test_one_action_is_one_graph_launch_and_one_wait(cuda):
    network = mt.MLP([3, 8, 2])
    policy = mt.capture(network.predict)
    observations = np.random.default_rng(0).normal(size=(6, 1, 3)).astype(np.float32)
    expected = [network.predict(mt.Tensor(observation)).numpy() for observation in observations]
    policy(observations[0]).numpy()
    calls = shared_runtime().device.calls
    calls.clear()
    actions = [policy(observation).numpy() for observation in observations]
    assert calls == {"graph launch": 6, "synchronize": 6}
    np.testing.assert_allclose(actions, expected, atol=1e-6)


@pytest.mark.parametrize(("size", "parts"), [(1, 1), (1024, 4), (7168, 16), (256 * 256, 32)])
def test_threads_take_several_elements_of_a_large_op_and_one_of_a_small_op(size, parts):
    view = View.new(selection.named("numpy"), (size,), FLOAT32)
    for kind in ("map", "sgd", "adam"):
        assert parts_of(copy_op(view, view)._replace(kind=kind), threads=256) == parts


def test_stages_respect_every_dependency_and_are_few():
    mt.set_backend("numpy")
    agent = small_agent()
    widths = {"observation": 3, "next_observation": 3, "action": 2, "reward": 1, "discount": 1}
    fields = {name: mt.ones((8, width)) for name, width in widths.items()}
    update = mt.capture(lambda: agent.learn(rl.Batch(**fields, weight=1.0, actor_is_due=True)))
    update()
    (replay,) = update._replays.values()
    ops = replay.program.ops
    stage_of = {id(op): number for number, stage in enumerate(stages_of(ops)) for op in stage}
    for position, later in enumerate(ops):
        for earlier in ops[:position]:
            pairs = ((earlier.outputs, later.views()), (later.outputs, earlier.views()))
            if any({view.buffer for view in a} & {view.buffer for view in b} for a, b in pairs):
                assert stage_of[id(earlier)] < stage_of[id(later)]
    assert max(stage_of.values()) < len(ops) / 3


def test_a_product_with_one_row_is_spread_over_blocks():
    step = mt.capture(mt.Linear(256, 256).predict)
    step(mt.ones((1, 256)))
    (product,) = next(iter(step._replays.values())).program.ops
    assert parts_of(product, threads=256) == 32


def test_acting_on_the_cpu_never_touches_the_gpu_and_is_one_round_behind(cuda):
    agent, observation = small_agent(act_on_cpu=True, actor_lr=0.1), np.ones(3)
    assert agent.update(5) == {}
    after_first_round = agent.policy()(observation)
    assert set(agent.update(5)) == {"critic_loss", "actor_loss"}
    runtime = shared_runtime()
    runtime.device.calls.clear()
    action = agent.act(observation, explore=False)
    assert (runtime.busy, runtime.device.calls) == (True, {})
    np.testing.assert_allclose(action, after_first_round, atol=1e-6)


def test_managed_memory_with_the_persistent_kernel():
    mt.set_backend("cuda-managed", executor="graph", threads_per_block=64)
    x = mt.ones(2)
    with pytest.raises(RuntimeError, match=r"lacks concurrent managed access.*Use 'cuda-pinned'"):
        mt.set_backend("cuda-managed", executor="persistent")
    mt.set_backend("cuda-pinned", executor="persistent")
    with pytest.raises(RuntimeError, match="lacks concurrent managed access"):
        x.numpy()
    mt.set_backend("cuda", executor="graph")
    assert x.tolist() == [1, 1]
    allowed = "Device.concurrent = True; check_product('cuda-managed', executor='persistent')"
    assert script(allowed).returncode == 0


def test_the_host_does_not_wait_for_ever():
    result = script(
        "resident.PATIENCE_SECONDS = 0.3\n"
        "Device.launch = lambda self, module, name, *rest, real=Device.launch: "
        "name == 'run_queue' or real(self, module, name, *rest)\n"
        "check_product(executor='persistent')"
    )
    assert "the persistent kernel made no progress" in result.stderr


def test_a_long_job_that_makes_progress_is_not_taken_for_a_hung_one(monkeypatch):
    mt.set_backend("cuda", executor="persistent", threads_per_block=64)
    x = mt.zeros(3)
    add_one = mt.capture(lambda: x.add_at((), 1))
    add_one.repeat(10**12)

    # The host's clock moves on a second at each look, and only after the kernel has had time to report.
    looks = []

    def sleep(_):
        looks.append(time.sleep(0.02))
        if len(looks) == 3 * resident.PATIENCE_SECONDS:
            raise KeyboardInterrupt

    monkeypatch.setattr(resident, "time", SimpleNamespace(monotonic=lambda: len(looks), sleep=sleep))
    monkeypatch.setattr(resident, "_SPIN_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        mt.synchronize()
    monkeypatch.undo()
    mt.set_backend("cuda", executor="graph")
    assert x.min().item() > 1


ENDLESS = """
import atexit
atexit.register(lambda: print("still resident:", emulator.machine().cooperative_running()))  # runs last
mt.set_backend("cuda-pinned", executor="persistent", threads_per_block=64)
x = mt.zeros(3)
mt.capture(lambda: x.add_at((), 1)).repeat(10**12)
print("started", flush=True)
"""


@pytest.mark.parametrize("ending", ["", "raise KeyError"])
def test_the_persistent_kernel_stops_at_exit(ending):
    assert script(ENDLESS + ending).stdout == "started\nstill resident: 0\n"


def test_the_persistent_kernel_stops_on_ctrl_c():
    command = [sys.executable, "-c", PRELUDE + ENDLESS + "x.numpy()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment(), **pipes) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
    assert (out, "KeyboardInterrupt" in errors) == ("still resident: 0\n", True)


def test_a_run_that_fails_leaves_no_kernel_and_restores_the_executor(tmp_path):
    from tests.toy_envs import Faulty

    mt.set_backend("cuda", executor="graph", threads_per_block=64)
    brief = {"hidden": [4], "batch_size": 4, "random_steps": 10, "update_every": 10, "out": tmp_path}
    with pytest.raises(ValueError, match="NaN"):
        rl.train(lambda: Faulty(at=25), backend="cuda-pinned", executor="persistent", **brief)
    assert (shared_runtime().device.finished(), shared_runtime().executor_name) == (True, "graph")


def test_an_example_and_the_commands_run_unchanged(cuda, tmp_path):
    def run(*arguments):
        result = python("-m", "tests.emulator", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    example = "examples/add3_times2.py", "--steps", 5, "--batch-size", 6
    error = float(run(*example, "--backend", cuda).split()[-1])
    assert error == pytest.approx(float(python(*example, "--backend", "numpy").stdout.split()[-1]), rel=1e-2)
    flags = [
        "--steps",
        "100",
        "--set",
        "updates_per_step=0.1",
        "--set",
        "eval_episodes=0",
        "--set",
        "threads_per_block=64",
    ]
    assert f"backend {cuda}" in run(
        "-m", "minitensor", "train", "FetchReach-v4", *flags, "--backend", cuda, "--out", tmp_path
    )
    assert mt.load_policy(tmp_path)(
        {"observation": np.ones(10), "achieved_goal": [1] * 3, "desired_goal": [1] * 3}
    ).shape == (4,)


def test_doctor_tries_managed_memory_only_when_asked(monkeypatch, capsys):
    def doctor(*flags):
        main(["doctor", *flags])
        return capsys.readouterr().out

    mt.set_backend("cuda", executor="graph", threads_per_block=64)
    pool = shared_runtime().pool
    kinds = set()
    allocate = pool.allocate
    monkeypatch.setattr(pool, "allocate", lambda kind, nbytes: kinds.add(kind) or allocate(kind, nbytes))
    monkeypatch.delenv("MINITENSOR_BACKEND", raising=False)

    report = doctor()
    for line in ("concurrent managed access: no", "cpu: works", "cuda-pinned, persistent executor: works"):
        assert line in report
    assert "cuda-managed: not tried" in report
    assert kinds == {"device", "pinned", "staging"}

    report = doctor("--backend", "cuda-managed")
    assert "cuda-managed, graph executor: works" in report
    assert "cuda-managed, persistent executor: does not work" in report
    monkeypatch.setenv("MINITENSOR_BACKEND", "cuda-managed")
    assert "cuda-managed, graph executor: works" in doctor()


def test_memory_that_only_garbage_holds_is_taken_back(emulated):
    mt.set_backend("cuda", executor="graph")
    gc.collect()
    floats = shared_runtime().device.free_bytes() // 6
    gc.disable()
    try:
        for _ in range(3):  # more than there is, in all
            cycle = [empty(floats)]
            cycle.append(cycle)
            assert cycle[0].size == floats
            del cycle
    finally:
        gc.enable()
