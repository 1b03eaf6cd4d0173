"""Runs whose replay buffer holds frames: what a checkpoint writes, and going on from it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import minitensor as mt
from minitensor import rl
from minitensor.rl.replay import frames, record_log
from minitensor.runs import checkpoint, segments
from tests.processes import environment
from tests.runs import BRIEF, timeless

SETTINGS = BRIEF | {"algo": "dqn", "n_step": 3, "buffer_size": 60, "checkpoint_every": 40}
SETTINGS |= {"steps": 120, "updates_per_step": 0.1, "eval_episodes": 0, "log_every": 40}


class Static(gymnasium.Env):
    """A stack of two frames of noise. A frame's first pixel is the time, and is the seed of the rest."""

    observation_space = Box(0, 255, (2, 12, 12), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = int(self.np_random.integers(240))
        self.end = self.time + 9
        return stack_at(self.time), {}

    def step(self, action):
        self.time += 1
        return stack_at(self.time), float(self.time), self.time == self.end, False, {}


def stack_at(time):
    stack = np.stack(
        [np.random.default_rng(t).integers(0, 256, (12, 12), np.uint8) for t in (time, time + 1)]
    )
    stack[:, 0, 0] = time, time + 1
    return stack


def assert_frames_match_rewards(replay):
    sample = replay.sample(100)
    firsts = sample.first_reward.numpy()[:, 0].astype(int) - 1
    for first, span, before, after in zip(
        firsts, sample.spans(), sample.pixels.numpy(), sample.next_pixels.numpy(), strict=True
    ):
        assert np.array_equal(before, stack_at(first).ravel())
        assert np.array_equal(after, stack_at(first + span).ravel())


@pytest.fixture(autouse=True)
def small_segments_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(record_log, "SEGMENT_BYTES", 1500)
    monkeypatch.setattr(frames, "_SHORTEST_WINDOW", 1)


def files(run):
    return {path.name: path.stat().st_mtime_ns for path in Path(run, "segments").iterdir()}


def named(run):
    names = mt.load(Path(run, "checkpoint.safetensors"))
    return {f"{name.rpartition('.')[2]}.safetensors" for name in names if ".segment." in name}


def test_a_checkpoint_writes_only_new_segments_and_deletes_old_ones():
    rl.train(Static, out="run", **SETTINGS | {"steps": 80})
    before = files("run")
    Path("run/segments/notes.txt").touch()
    rl.train(Static, out="run", **SETTINGS)
    after = files("run")
    assert after.keys() == named("run") | {"notes.txt"}
    assert before.keys() - after.keys() and after.keys() - before.keys() - {"notes.txt"}
    kept = before.keys() & after.keys()
    assert kept and all(before[name] == after[name] for name in kept)


def test_a_kill_at_any_write_leaves_a_run_that_resumes_to_the_same_bits(monkeypatch):
    """The folder is copied just before each file is put in place or deleted."""
    copies = []

    def copying_first(change):
        def changed(path, *args, **options):
            if "safetensors" in str(path) and Path("run/checkpoint.safetensors").exists():
                copies.append(shutil.copytree("run", f"killed-{len(copies)}"))
            change(path, *args, **options)

        return changed

    rl.train(Static, out="run", **SETTINGS | {"steps": 80})
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying_first(os.replace))
        patch.setattr(Path, "unlink", copying_first(Path.unlink))
        rl.train(Static, out="run", **SETTINGS)
    whole = timeless(rl.train(Static, out="whole", **SETTINGS).folder)
    assert len(copies) > 6
    for copy in copies:
        assert checkpoint.read(Path(copy))
    for copy in copies[2::3]:
        rl.train(Static, out=copy, **SETTINGS)
        np.testing.assert_equal(timeless(copy), whole)
        assert files(copy).keys() == named("whole")


def test_a_missing_damaged_or_linked_segment_is_refused_by_name():
    rl.train(Static, out="run", **SETTINGS | {"steps": 40})
    first, second, *_ = Path("run/segments").iterdir()
    whole = first.read_bytes()
    for contents in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), second.read_bytes(), None):
        first.unlink() if contents is None else first.write_bytes(contents)
        with pytest.raises(ValueError, match=f"{first.name} is {'damaged' if contents else 'missing'}"):
            rl.train(Static, out="run", **SETTINGS)
    first.write_bytes(whole)

    Path("run/segments").rename("elsewhere")
    Path("run/segments").symlink_to("../elsewhere")
    with pytest.raises(ValueError, match="segments is a link"):
        rl.train(Static, out="run", **SETTINGS)
    segments.remove_unused(Path("run"), {})
    assert first.read_bytes() == whole


def test_a_key_cannot_name_a_file_outside_the_folder():
    arrays = {"replay.frames.planes.segment.0.../../other": np.ones(3, np.uint8)}
    assert segments.write(Path(), arrays) == segments.read(Path(), arrays) == arrays
    assert not os.listdir()


def test_a_state_dict_holds_the_frames_after_their_files_are_gone():
    with rl.Trainer(Static, out="run", **SETTINGS) as trainer:
        trainer.run_until(40)
        earlier = trainer.state_dict()
        trainer.run_until()
        trainer.load_state_dict(earlier)
    with rl.Trainer(Static, out="run", **SETTINGS) as trainer:
        assert trainer.step == 40
        assert_frames_match_rewards(trainer.agent.replay)


def test_an_asynchronous_run_keeps_its_frames():
    settings = SETTINGS | {"runner": "queue", "workers": 1, "envs": 2, "unroll": 4}
    rl.train(Static, out="run", **settings)
    with rl.Trainer(Static, out="run", **settings | {"steps": 200}) as trainer:
        assert len(trainer.agent.replay) == 60
        assert_frames_match_rewards(trainer.agent.replay)


def in_ranks(steps, **settings):
    """Each rank's side of the test below."""
    record_log.SEGMENT_BYTES = 1500
    with rl.Trainer(Static, out="run", **SETTINGS | {"steps": steps, "envs": 2}, **settings) as trainer:
        if trainer.step:
            assert_frames_match_rewards(trainer.agent.replay)
        trainer.run_until()
        assert_frames_match_rewards(trainer.agent.replay)


@pytest.mark.slow
def test_frames_follow_their_steps_to_any_number_of_ranks(mpiexec):
    for ranks, steps in [(2, 80), (2, 120), (1, 160), (2, 200)]:
        code = f"import runpy; runpy.run_path({__file__!r})['in_ranks']({steps})"
        command = [mpiexec, "-n", str(ranks), sys.executable, "-c", code]
        subprocess.run(command, env=environment(), check=True, timeout=300)
        assert files("run").keys() == named("run")


@pytest.mark.slow
def test_whole_frames_follow_their_steps_too(mpiexec):
    for ranks, steps in [(2, 80), (1, 120)]:
        code = f"import runpy; runpy.run_path({__file__!r})['in_ranks']({steps}, compress_frames=False)"
        command = [mpiexec, "-n", str(ranks), sys.executable, "-c", code]
        subprocess.run(command, env=environment(), check=True, timeout=300)
    assert not Path("run/segments").exists()
