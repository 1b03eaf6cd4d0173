"""Every A3C worker is watched, the first one too."""

import os
import signal
import time

import pytest

from minitensor import rl
from minitensor.processes.workers import WorkerError
from tests.toy_envs import Target


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("hang", "worker_timeout"), ("crash", "killed by signal")])
def test_a_fault_in_the_first_a3c_worker_ends_the_run(fault, message):
    main_process = os.getpid()

    class Failing(Target):
        def step(self, action):
            assert os.getpid() != main_process, "nobody could report a hang or a crash in this process"
            if fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)

    timeout = 1 if fault == "hang" else 120
    with pytest.raises(WorkerError, match=message):
        rl.train(
            Failing, "a3c", out="run", workers=1, worker_timeout=timeout, eval_episodes=0, backend="numpy"
        )
