"""The release's run folders act, export and go on training as they did."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import minitensor as mt
from tests.conftest import needs, needs_minari
from tests.processes import ROOT, environment
from tests.release.frozen import (
    AFTER_TRAINING,
    FROZEN,
    RUNS,
    SAME_WEIGHTS,
    assert_actions,
    columns_of,
    decoded,
    read,
    user_code,
)

EVERY_RUN = pytest.mark.parametrize("name", RUNS)


def copy_run(name):
    """Puts it in the folder "run", and gives what the release did with it."""
    shutil.copytree(FROZEN / "trained" / name, "run")
    return read(f"trained/{name}")


def dataset_flags(expected):
    """The dataset has moved since the run was saved."""
    if "--demos" not in expected["arguments"]:
        return []
    needs_minari()
    return ["--demos", "demos"]


def assert_went_on_as(resumed, observations, policy):
    """Losses and actions depend on all of the buffer, the optimisers' moments and the random streams."""
    columns = columns_of(Path("run/metrics.csv").read_text())
    for name, values in columns_of(resumed["metrics"]).items():
        tolerance = 0 if name in ("step", "episodes", "updates") else AFTER_TRAINING
        np.testing.assert_allclose(columns[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
    assert_actions(policy, observations, resumed["actions"], AFTER_TRAINING)


def test_every_agent_has_a_run():
    texts = [(FROZEN / "trained" / name / "settings.toml").read_text() for name in RUNS]
    algorithms = {re.search(r'algo = "(\w+)"', text)[1] for text in texts}
    assert algorithms == {name.lower() for name in user_code.AGENTS}


@EVERY_RUN
@pytest.mark.parametrize("compile", [False, True])
def test_the_policy_gives_the_same_actions(name, compile):
    expected = copy_run(name)
    policy = mt.load_policy("run", compile=compile)
    assert_actions(policy, expected["observations"], expected["actions"], SAME_WEIGHTS)


@EVERY_RUN
def test_a_policy_that_is_saved_again_gives_the_same_actions(name):
    expected = copy_run(name)
    mt.load_policy("run").save("again.safetensors")
    policy = mt.load_policy("again.safetensors")
    assert_actions(policy, expected["observations"], expected["actions"], SAME_WEIGHTS)


@EVERY_RUN
def test_the_onnx_model_has_the_same_inputs_and_actions(cli, name):
    expected = copy_run(name)
    cli("export", "run", "--format", "onnx")
    fields = {field: decoded(batch) for field, batch in expected["fields"].items()}
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(["action"], fields)
    wanted = decoded(expected["actions"])
    assert actions.dtype == (np.float32 if wanted.dtype.kind == "f" else np.int64)
    np.testing.assert_allclose(actions, wanted, rtol=SAME_WEIGHTS, atol=SAME_WEIGHTS)


@pytest.mark.slow
@EVERY_RUN
def test_the_c_header_has_the_same_layout_and_actions(cli, name):
    needs(shutil.which("gcc"), "gcc")
    expected = copy_run(name)
    cli("export", "run", "--format", "c")
    lines = ['#include "run/policy.h"', "int act(const float *x, float *y) { return policy_act(x, y); }"]
    lines += [f'_Static_assert({macro} == {value}, "moved");' for macro, value in expected["macros"].items()]
    Path("robot.c").write_text("\n".join(lines) + "\n")
    subprocess.run(["gcc", "-shared", "-fPIC", "robot.c", "-o", "robot.so"], check=True)
    robot = ctypes.CDLL(str(Path("robot.so").resolve()))

    wanted = decoded(expected["actions"])
    fields = [decoded(batch).reshape(len(wanted), -1) for batch in expected["fields"].values()]
    observations = np.hstack(fields).astype(np.float32)
    actions = np.zeros((len(wanted), expected["macros"]["POLICY_ACTION_SIZE"]), np.float32)
    for observation, action in zip(observations, actions, strict=True):
        assert robot.act(observation.ctypes, action.ctypes) == 0
    np.testing.assert_allclose(actions.reshape(wanted.shape), wanted, rtol=SAME_WEIGHTS, atol=SAME_WEIGHTS)


@EVERY_RUN
def test_eval_gives_the_same_return(cli, name):
    def return_in(text):
        return float(re.search(r"return (\S+)", text)[1])

    expected = return_in(copy_run(name)["eval"])
    assert return_in(cli("eval", "run", "--episodes", 2)) == pytest.approx(expected, rel=1e-3, abs=0.011)


def test_they_are_plotted(cli):
    shutil.copytree(FROZEN / "trained", "runs")
    cli("plot", "runs/ddpg-her", "runs/dqn-her", "runs/trpo", "--out", "plot.svg")
    assert "<svg" in Path("plot.svg").read_text()


@EVERY_RUN
def test_the_command_that_began_it_goes_on_as_the_release_did(cli, name):
    expected = copy_run(name)
    resumed = expected["resumed"]
    flags = [*resumed["flags"], *dataset_flags(expected)]
    cli("train", *expected["arguments"], "--out", "run", "--steps", expected["later_steps"], *flags)
    assert_went_on_as(resumed, expected["observations"], mt.load_policy("run"))


@EVERY_RUN
def test_its_own_settings_go_on_as_the_release_did(cli, name):
    expected = copy_run(name)
    resumed = expected["resumed"]
    flags = [*resumed["flags"], *dataset_flags(expected)]
    cli("train", "--config", "run", "--out", "run", "--steps", expected["later_steps"], *flags)
    assert_went_on_as(resumed, expected["observations"], mt.load_policy("run"))


@pytest.mark.parametrize("name", ["ddpg-her", "rainbow", "ppo-built-in"])
def test_the_checkpoint_that_replaces_the_releases_loses_nothing(cli, name):
    expected = copy_run(name)
    settings = {"config": "run/settings.toml", "out": "run", "steps": expected["later_steps"]}
    stopped = mt.rl.train(callback=lambda row: True, **settings)
    assert expected["steps"] < stopped.metrics[-1]["step"] < expected["later_steps"]
    assert_went_on_as(expected["resumed"], expected["observations"], mt.rl.train(**settings).policy)


@pytest.mark.parametrize("name", ["a3c", "impala", "ga3c"])
def test_an_asynchronous_run_goes_on_with_its_workers(cli, name):
    expected = copy_run(name)
    before = columns_of(Path("run/metrics.csv").read_text())
    cli("train", "--config", "run", "--out", "run", "--steps", 200, "--set", "workers=2")
    after = columns_of(Path("run/metrics.csv").read_text())
    for column, values in before.items():
        np.testing.assert_array_equal(after[column][: len(values)], values, err_msg=column)
    assert after["step"][-1] == 200 > expected["steps"]
    for counter in ("episodes", "updates"):
        assert (np.diff(after[counter]) >= 0).all()
        assert after[counter][-1] > before[counter][-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddpg-two-ranks", "ppo-two-ranks"])
def test_two_ranks_go_on_as_the_release_did(name):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    needs(mpiexec and importlib.util.find_spec("mpi4py"), "the mpi extra")
    expected = copy_run(name)
    train = ["train", *expected["arguments"], "--out", "run", "--steps", str(expected["later_steps"])]
    subprocess.run(
        [mpiexec, "-n", "2", sys.executable, "-m", "minitensor", *train],
        env=environment(PYTHONPATH=f"{ROOT}{os.pathsep}{FROZEN}"),
        check=True,
        timeout=600,
    )
    assert_went_on_as(expected["resumed_on_two_ranks"], expected["observations"], mt.load_policy("run"))


def test_a_run_with_a_custom_actor_acts_and_goes_on_from_python():
    shutil.copytree(FROZEN / "python-run", "run")
    expected = read("python-run")
    policy = mt.load_policy("run", actor=user_code.custom_actor(7, 2))
    assert_actions(policy, expected["observations"], expected["actions"], SAME_WEIGHTS)
    run = user_code.train_in_python("run", 101)
    assert_went_on_as(expected["resumed"], expected["observations"], run.policy)
