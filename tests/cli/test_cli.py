import os
import pty
import re
import signal
import subprocess
import sys

import pytest

import minitensor as mt
from tests.processes import environment, python

BRIEF = ["--steps", "200", "--set", "hidden=8", "--set", "random_steps=50", "--set", "log_every=50"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_fetch_reach_is_solved(cli, seed):
    assert (
        cli("train", "FetchReach-v4", "--seed", str(seed), "--out", "run", "--set", "eval_episodes=0")[0] == 0
    )
    status, out, _ = cli("eval", "run")
    assert (status, out.splitlines()[0]) == (0, "FetchReach-v4, 100 episodes")
    assert float(re.search(r"success (.*)%", out)[1]) >= 95


@pytest.mark.filterwarnings("ignore:.*share an object")
@pytest.mark.parametrize("env", ["tests.toy_envs:Point", "tests.toy_envs:ToyPoint-v0"])
def test_a_users_environment_with_arguments(cli, env):
    status, out, _ = cli("train", env, *BRIEF, "--set", "env.length=4", "--out", "run", "--backend", "numpy")
    assert status == 0
    assert "backend numpy" in out
    assert re.search(r"step 200/200 +[\d,]+/s +success \d+%.* left", out)
    assert "\x1b" not in out
    assert "length 4.0" in cli("eval", "run", "--episodes", "2")[1]
    assert "length 6.0" in cli("eval", "run", "--episodes", "2", "--set", "env.length=6")[1]
    assert "length 15.0" in cli("eval", "run/policy.safetensors", "--episodes", "2", "--env", env)[1]
    assert "was trained with observation" in cli("eval", "run", "--env", "Pendulum-v1")[2]


def test_a_module_beside_the_user(tmp_path):
    (tmp_path / "mine.py").write_text("import gymnasium\ndef make(): return gymnasium.make('Pendulum-v1')")
    result = python("-m", "minitensor", "train", "mine:make", *BRIEF, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "runs" / "Pendulum-v1-tqc-seed0" / "policy.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian Pendulum-v1", "Did you mean 'train'"),
        ("train FetchReech-v4", "Did you mean 'FetchReach-v4'"),
        ("train FetchReach-v2", "Did you mean 'FetchReach-v4'"),
        ("train nowhere:make", "No module named 'nowhere'"),
        ("train tests.toy_envs:Piont", "Did you mean 'Point'"),
        ("train os:getcwd", "must give a gymnasium.Env or VectorEnv"),
        ("train CartPole-v1 --algo sac", "SAC needs Box actions, and the action space is Discrete(2)"),
        ("train Pendulum-v1 --algo dqn", "DQN needs Discrete actions"),
        ("train Pendulum-v1 --set noise=1", "tqc, which was chosen for Box actions, has no setting 'noise'"),
        (
            "train CartPole-v1 --algo ppo --set n_step=3",
            "It is for algo=ddpg, td3, sac, tqc, d4pg, dqn, rainbow",
        ),
        ("train minitensor/Pendulum-v0 --set workers=1", "workers does not apply"),
        ("train Pendulum-v1 --algo d4pg --set critic_embedding=4", "needs quantiles"),
        ("train Pendulum-v1 --algo dddpg", "Did you mean 'ddpg'"),
        ("train Pendulum-v1 --backend cpuu", "Did you mean 'cpu'"),
        ("train Pendulum-v1 --preset refrence", "Did you mean 'reference'"),
        ("train Pendulum-v1 --set batchsize=3", "Did you mean 'batch_size'"),
        ("train Pendulum-v1 --set her=finall", "Did you mean 'final'"),
        ("train Pendulum-v1 --set env=3", "env.KEY"),
        ("train Pendulum-v1 --set env.gravity=3", "unexpected keyword argument 'gravity'"),
        ("train Pendulum-v1 --steps 0", "steps must be at least 1"),
        ("train Pendulum-v1 --seed -1", "seed must be at least 0"),
        ("train tests.toy_envs:Faulty --set env.fault=raise", "toy_envs.py, line"),
        ("eval nowhere", "nowhere: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, tmp_path, arguments, message):
    status, _, errors = cli(*arguments.split())
    assert status != 0
    assert message in errors
    assert errors.count("\n") == 1
    assert not list(tmp_path.glob("runs/*"))


def test_a_terminal_gets_a_live_bar_and_ctrl_c_keeps_the_policy(tmp_path):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "minitensor",
        "train",
        "Pendulum-v1",
        *BRIEF,
        "--steps",
        "1e8",
        "--out",
        tmp_path,
    ]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=subprocess.PIPE, env=environment(TERM="xterm"), text=True
    )
    os.close(theirs)
    try:
        screen = b""
        while b" left" not in screen:
            screen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    finally:
        process.kill()
        os.close(ours)
    assert b"\x1b[" in screen
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert mt.load_policy(tmp_path)([1, 0, 0]).shape == (1,)
