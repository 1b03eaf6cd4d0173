"""A Trainer in each of two ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

JOB = """
import sys
from minitensor import rl
from tests.rl.test_trainer import Level

def harder(row):  # only rank 0 has the callback
    if row["step"] >= 128 and trainer.env.level == 1:
        trainer.set_envs(level=7.0)
        trainer.retune(gamma=0.25)

settings = dict(steps=2048, hidden=[8], rollout=32, envs=2, log_every=64, eval_episodes=2, out=sys.argv[2])
with rl.Trainer(Level, sys.argv[1], callback=harder, **settings) as trainer:
    trainer.run_until(1024)
    trainer.run_until(2048)
assert trainer.agent.settings.gamma == 0.25
for row in trainer.metrics[-1:]:
    print(row["return"], row["eval_return"])
"""


@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_changes_from_rank_0_reach_every_rank(mpiexec, algo, tmp_path):
    command = [mpiexec, "-n", "2", sys.executable, "-c", JOB, algo, str(tmp_path / "run")]
    job = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    assert job.stdout.split() == ["7.0", "7.0"]


RESEARCH_JOB = """
import sys
from minitensor import rl
from tests.research_envs import Aim

class Raise(rl.Callback):
    def on_row(self, trainer, row):
        trainer.set_envs(bonus=3)
        trainer.log(own=1)

settings = dict(steps=1024, hidden=[8], rollout=64, envs=2, log_every=256, eval_episodes=2, out=sys.argv[2])
if sys.argv[1] == "ppo":
    settings["target_kl"] = 1e-3
else:
    settings["queue_size"] = 1  # or the actor could finish a whole row ahead, and the last row have no infos
run = rl.train(Aim, sys.argv[1], callback=Raise(), recurrent="gru", log_info="bonus", **settings)
for row in run.metrics[-1:]:
    print(row["info_bonus"], row["own"])
"""


@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_memory_callbacks_and_logged_infos_work_over_ranks(mpiexec, algo, tmp_path):
    command = [mpiexec, "-n", "2", sys.executable, "-c", RESEARCH_JOB, algo, str(tmp_path / "run")]
    job = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    assert job.stdout.split() == ["3.0", "1.0"]
