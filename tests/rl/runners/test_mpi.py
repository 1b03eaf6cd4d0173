"""Real MPI jobs. tests/mpi_jobs.py has the ranks' side."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.runs.metrics import read_metrics
from tests.conftest import needs
from tests.grid_model import shortfall
from tests.processes import environment, is_running, python, wait_until
from tests.runs import FLAGS

TRAIN = [sys.executable, "-m", "minitensor", "train"]
FAILING = [*TRAIN, "tests.mpi_jobs:Failing", "--out=run", "--set=checkpoint_every=100"]
AGENTS = {"ddpg": FLAGS, "a3c": ["--algo=a3c"], "impala": ["--algo=impala"]}


def job(*command, **variables):
    command, variables = list(map(str, command)), environment(**variables)
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)


def passes(*command):
    done = job(*command)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def saved_step():
    return int(mt.load("run/checkpoint.safetensors")["loop.step"])


@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [
        (2, ["gradients", "whole_runs", "pieces", "made_environments"]),
        (4, ["gradients", "whole_runs", "streams"]),
    ],
)
def test_ranks_give_the_one_rank_gradient_stay_identical_and_resume(mpiexec, ranks, jobs):
    passes(mpiexec, "-n", ranks, sys.executable, "-m", "tests.mpi_jobs", *jobs)


@pytest.mark.parametrize("ranks", [2, 4])
def test_asynchronous_ranks_solve_the_grid_world(mpiexec, ranks):
    passes(mpiexec, "-n", ranks, sys.executable, "-m", "tests.mpi_jobs", "asynchronous")
    for algo in ("a3c", "impala"):
        assert shortfall(mt.load_policy(algo)) < 0.1


def test_a_run_goes_on_with_any_number_of_ranks_and_learns(mpiexec):
    command = [*TRAIN, "tests.toy_envs:Point", "--out=run", "--set=hidden=32,32", "--set=eval_episodes=30"]
    for ranks, steps in [(1, 1105), (4, 1510), (2, 4000)]:
        text = passes(mpiexec, "-n", ranks, *command, f"--steps={steps}")
        assert text.count("DDPG+HER on") == text.count("To score it") == 1
        saved = mt.load("run/checkpoint.safetensors")
        tables = [rows for name, rows in saved.items() if name.endswith("replay.steps.float32")]
        assert len(tables) == ranks
        assert 0 <= sum(map(len, tables)) - steps < ranks
    metrics = read_metrics(Path("run"))
    assert metrics["eval_success"][-1] >= 0.9
    assert abs(metrics["updates"][-1] - 3050) < 50
    assert (np.diff(metrics["episodes"]) > 0).all()


def check_all_is_over_and_can_go_on():
    pids = [path.name[4:] for path in Path().glob("pid-*")]
    wait_until(lambda: not any(map(is_running, pids)), seconds=10)
    steps = (before := saved_step()) + 200
    assert before >= 100
    assert rl.train(config="run", out="run", steps=steps, eval_episodes=0).metrics[-1]["step"] == steps


@pytest.mark.parametrize(("algo", "fault"), [("ddpg", "raise"), ("ddpg", "SIGKILL"), ("impala", "raise")])
def test_a_rank_that_fails_ends_the_job(mpiexec, algo, fault):
    done = job(mpiexec, "-n", 2, *FAILING, *AGENTS[algo], "--steps=1e6", "--set=eval_every=0", FAULT=fault)
    assert done.returncode
    if fault == "raise":
        assert done.stderr.count("error on rank") == 1
        assert "error on rank 1: LookupError: the arm fell off" in done.stderr
        assert 'mpi_jobs.py", line' in done.stderr
    check_all_is_over_and_can_go_on()


@pytest.mark.parametrize("algo", ["ddpg", "a3c"])
def test_a_signal_to_one_rank_stops_them_all_with_a_checkpoint(mpiexec, algo):
    done = job(mpiexec, "-n", 2, *FAILING, *AGENTS[algo], "--steps=1e6", FAULT="SIGTERM")
    assert done.returncode
    assert "error" not in done.stderr
    assert done.stderr.count("stopping, with a checkpoint") == 1
    check_all_is_over_and_can_go_on()


@pytest.mark.parametrize(("algo", "ranks"), [("ddpg", 4), ("impala", 2)])
def test_ctrl_c_in_a_terminal(mpiexec, algo, ranks):
    command = [mpiexec, "-n", str(ranks), *FAILING[:-1], *AGENTS[algo], "--steps=1e6", "--set=eval_every=200"]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), start_new_session=True, **options) as process:
        wait_until(lambda: Path("run/policy.safetensors").exists() or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert errors.count("interrupted") == 1
    check_all_is_over_and_can_go_on()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set=gama=0.9"], "did you mean 'gamma'"),
        (["--algo=dqn", "--set=batch_size=1"], "batch_size=1 is too few for 2 ranks"),
        (["--algo=ga3c"], "as ga3c has, runs on one machine"),
    ],
)
def test_a_mistake_is_shown_once(mpiexec, flags, message):
    done = job(mpiexec, "-n", 2, *TRAIN, "CartPole-v1", *flags)
    assert done.returncode
    assert done.stderr.lower().count(message) == 1
    assert "Traceback" not in done.stderr
    assert not list(Path().glob("runs/*"))


def test_a_program_that_fails_between_two_runs_ends_the_job(mpiexec):
    run = "run = trained(Point, 'ddpg', steps=30)[0]"
    done = job(
        mpiexec, "-n", 2, sys.executable, "-c", f"from tests.mpi_jobs import *; {run}; run.metrics[0]; {run}"
    )
    assert done.returncode
    assert "IndexError" in done.stderr


def test_a_launcher_of_another_library_is_refused(mpiexec):
    variables = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}
    done = job(*TRAIN, "CartPole-v1", **variables)
    assert done.returncode == 1
    assert "started 4 processes, but MPI sees a world of 1" in done.stderr


def test_without_mpi4py_one_machine_works_and_a_launcher_is_refused():
    Path("mpi4py.py").write_text("raise ImportError('not here')")
    command = ["-m", "minitensor", "train", "CartPole-v1", "--algo=a3c", "--steps=500", "--set=workers=2"]
    launcher = {"PMI_SIZE": "2", "PMI_RANK": "0"}
    assert 'pip install ".[mpi]"' in python(*command, cwd=".", **launcher).stderr
    assert not python(*command, "--set=mpi=false", cwd=".", **launcher).returncode


@pytest.fixture
def two_hosts():
    """Network namespaces on one cable. Gives the words before and after mpiexec, and a count of bytes."""
    names, addresses = [f"minitensor-{os.getpid()}-{end}" for end in "ab"], ["10.77.0.1", "10.77.0.2"]
    if not (shutil.which("ip") and os.geteuid() == 0):
        pytest.skip("needs root and iproute2")
    needs(shutil.which("unshare"), "unshare")

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True, text=True, check=True).stdout

    try:
        ip("netns", "add", names[0])
    except subprocess.CalledProcessError as error:
        pytest.skip(f"needs network namespaces: {error.stderr}")
    try:
        ip("netns", "add", names[1])
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        for name, address in zip(names, addresses, strict=True):
            ip("-n", name, "addr", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        wait_until(lambda: all("state UP" in ip("-n", name, "link", "show", "cable") for name in names))
        Path("ssh").write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
            f'[ "$1" = {addresses[0]} ] && host={names[0]} || host={names[1]}\nshift\n'
            'exec ip netns exec $host unshare --uts --ipc sh -c "hostname $host; $*"\n'
        )
        Path("ssh").chmod(0o755)
        options = ["-launcher", "ssh", "-launcher-exec", Path("ssh").resolve(), "-localhost", addresses[0]]
        counter = "netns", "exec", names[1], "cat", "/sys/class/net/cable/statistics/tx_bytes"
        yield (
            ["ip", "netns", "exec", names[0]],
            [*options, "-hosts", ",".join(addresses)],
            lambda: int(ip(*counter)),
        )
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_job_across_two_hosts(mpiexec, two_hosts):
    on_the_first, options, bytes_sent = two_hosts
    jobs = sys.executable, "-m", "tests.mpi_jobs", "gradients", "pieces", "asynchronous"
    passes(*on_the_first, mpiexec, *options, "-n", 2, *jobs)
    assert bytes_sent() > 10**7  # A3C's changes to the weights went over the cable, not through memory
    for algo in ("a3c", "impala"):
        assert shortfall(mt.load_policy(algo)) < 0.1
