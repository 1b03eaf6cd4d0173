"""The examples run as a user would run them."""

import re

import pytest

from tests.processes import ROOT, python


def output(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--backend numpy", "--optimizer sgd", "--batch-size 1", "--optimizer sgd --batch-size 1"]
)
def test_add3_times2(flags):
    assert float(output("examples/add3_times2.py", *flags.split()).split()[-1]) < 0.2


def test_custom_layer():
    text = output("examples/custom_layer.py")
    assert "ForgetfulSwish does not: wrong gradient for input" in text
    assert float(text.split()[-1]) == pytest.approx(0.84, abs=0.05)


@pytest.mark.slow
def test_own_loop():
    assert int(re.search(r"(\d+)%", output("examples/own_loop.py"))[1]) >= 90


@pytest.mark.slow
def test_tensor_env(tmp_path):
    assert int(re.search(r"(\d+)%", output(ROOT / "examples/tensor_env.py", cwd=tmp_path))[1]) >= 90


@pytest.mark.slow
def test_pick_and_place():
    assert output("examples/pick_and_place.py").startswith("10 of 10")


@pytest.mark.slow
def test_camera_reach():
    """Random actions end near the ball in about 2% of episodes."""
    text = output("examples/camera_reach.py", "--steps", "50000")
    assert int(re.findall(r"(\d+)%", text)[-1]) >= 30


def test_alphazero_never_loses_at_tic_tac_toe():
    assert " loses 0 of " in output("examples/alphazero.py", "tic-tac-toe")


@pytest.mark.slow
def test_alphazero_beats_a_policy_of_pettingzoos_connect_four(tmp_path):
    pytest.importorskip("pettingzoo")
    output(
        "-m",
        "minitensor",
        "train",
        "pettingzoo.classic.connect_four_v3:env",
        "--steps=128",
        f"--out={tmp_path}",
    )
    text = output(
        "examples/alphazero.py", "connect-four", "--rounds=1", "--simulations=50", "--opponent", tmp_path
    )
    assert int(re.search(r"(\d+) wins", text)[1]) >= 170


@pytest.mark.slow
def test_federated_robots_beat_each_robot_alone():
    *alone, federated = map(int, re.findall(r": (-\d+)", output("examples/federated.py")))
    assert len(alone) == 4 and federated > max(alone)
