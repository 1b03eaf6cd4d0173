"""The command under launchers, with odd output streams, and when it is killed."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from minitensor.config.parsing import parse_toml
from minitensor.processes.launcher import launched
from tests.processes import environment, is_running, wait_until
from tests.runs import FLAGS

MINITENSOR = [sys.executable, "-m", "minitensor"]
TRAIN = ["train", "tests.toy_envs:Target", "--backend=numpy", *FLAGS]
RECORD = ["record", "tests.toy_envs:walk_to_the_goal", "--env=tests.toy_envs:Point", "--episodes=2"]
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_a_command_typed_into_slurms_shell_trains_alone(tmp_path):
    keyboard, terminal = pty.openpty()
    variables = environment(**SLURM, SLURM_PTY_PORT="45418", SLURM_TASK_PID="1")
    done = subprocess.run(
        [*MINITENSOR, *TRAIN], stdin=terminal, cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == 0, done.stderr
    assert "step 200/200" in done.stdout


def test_ranks_started_from_slurms_shell_are_still_ranks(monkeypatch):
    set_variables(monkeypatch, {**SLURM, "SLURM_PTY_PORT": "45418"})
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    assert launched() == (0, 4)


def test_without_mpi4py_the_error_says_how_to_train_alone(cli, monkeypatch):
    set_variables(monkeypatch, SLURM)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    status, _, error = cli(*TRAIN)
    assert status == 1
    assert "mpi=false" in error


def test_open_mpis_terminal_gets_plain_lines(cli, monkeypatch):
    set_variables(monkeypatch, {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0", "TERM": "xterm"})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, output, _ = cli(*TRAIN)
    assert status == 0
    assert "\nstep 200/200" in output
    assert "\x1b" not in output


def test_ranks_record_one_dataset_for_each_folder_that_they_name(cli, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setattr("minitensor.cli.record._SECONDS_FOR_RANK_ZERO", 0)
    outputs = []
    for rank, out in enumerate(["demos", "demos", "own"]):
        set_variables(monkeypatch, {"PMI_SIZE": "3", "PMI_RANK": str(rank)})
        status, output, error = cli(*RECORD, f"--out={out}")
        assert status == 0, error
        outputs.append(output)
    assert ["2 episodes" in output for output in outputs] == [True, False, True]
    assert sorted(path.name for path in Path().iterdir()) == ["demos", "own"]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_the_printed_settings_are_utf8_in_any_locale(encoding):
    command = [*MINITENSOR, "settings", "--algo=sac", "--set=env.name=Zoë"]
    done = subprocess.run(command, env=environment(PYTHONIOENCODING=encoding), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "α" in done.stdout.decode()
    assert parse_toml(done.stdout.decode())["env"] == {"name": "Zoë"}


def test_a_name_that_the_encoding_lacks_does_not_stop_a_run(tmp_path):
    variables = environment(PYTHONIOENCODING="cp1252")
    done = subprocess.run([*MINITENSOR, *TRAIN, "--out=α"], cwd=tmp_path, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "α" / "policy.safetensors").exists()


def redirected(redirection, *arguments, cwd):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *MINITENSOR, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)


def test_a_run_with_its_output_closed_finishes(tmp_path):
    done = redirected(">&-", *TRAIN, "--out=run", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "run" / "policy.safetensors").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_error(tmp_path):
    done = redirected(">/dev/full", "settings", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.splitlines() == ["minitensor: error: [Errno 28] No space left on device"]


STUCK = """
import os, pathlib, time
from tests.toy_envs import Target

class Stuck(Target):
    def step(self, action):
        pathlib.Path(f"pid-{os.getpid()}").touch()
        pathlib.Path(f"pid-{os.getppid()}").touch()
        time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has ended")
def test_killing_the_seeds_command_leaves_no_process(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    command = [*MINITENSOR, "train", "stuck:Stuck", "--seeds=0-1", "--backend=numpy", "--set=workers=1"]

    def pids():
        return [int(path.name.removeprefix("pid-")) for path in tmp_path.glob("pid-*")]

    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: len(pids()) >= 2 or parent.poll() is not None)
        finally:
            parent.kill()
    try:
        assert len(pids()) >= 2  # a seed's process, and its worker
        wait_until(lambda: not any(map(is_running, pids())), seconds=30)
    finally:
        for pid in filter(is_running, pids()):
            os.kill(pid, signal.SIGKILL)
