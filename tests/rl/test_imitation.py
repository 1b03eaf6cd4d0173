"""Recording episodes, cloning them, and starting DDPG from them."""

import importlib.util
import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from minitensor import rl
from minitensor.cli import main
from minitensor.datasets.demonstrations import read_steps
from minitensor.envs.episodes import FIRST_TRAINING_SEED
from tests.conftest import needs, needs_minari
from tests.runs import BRIEF, timeless, train_in_pieces
from tests.toy_envs import Chatty, Faulty, Point, Target, walk_to_the_goal

needs_minari()
h5py = importlib.import_module("h5py")
minari = importlib.import_module("minari")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "library"))


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walks")
    rl.record(Point(), walk_to_the_goal, folder, episodes=30)
    return folder


def test_minari_reads_what_was_played():
    played = rl.record(gymnasium.make("CartPole-v1"), lambda seen: int(seen[2] > 0), "library/poles-v2", 3)
    dataset = minari.load_dataset("poles-v2")
    env = dataset.recover_environment()
    assert (dataset.spec.version, dataset.total_steps) == (2, sum(episode.length for episode in played))
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(3)), strict=True):
        assert about["seed"] >= FIRST_TRAINING_SEED
        seen = [env.reset(seed=about["seed"])[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal(episode.observations, seen)
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [True]
    assert rl.train("CartPole-v1", demos="poles-v2", steps=5, eval_episodes=0).metrics[-1]["updates"] == 5


@pytest.mark.slow
def test_a_dataset_that_minari_collected_is_read_as_its_steps():
    needs(importlib.util.find_spec("jax"), "JAX, which Minari's DataCollector imports")
    env, steps = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=3)), []
    for seed in range(2):
        seen = env.reset(seed=seed)[0]
        for turn in range(3):
            following, reward, *ends, _ = env.step(np.float32([turn - 1]))
            steps.append([*seen, *following, (turn - 1) / 2, reward, *ends, -1, turn == 0, 0])
            seen = following
    with pytest.warns(UserWarning):
        env.create_dataset("theirs/swings-v0")
    schema = rl.BC(env.observation_space, env.action_space).schema
    np.testing.assert_allclose(read_steps("theirs/swings-v0", schema).tables["float32"], steps, rtol=1e-6)


def test_from_a_script_to_a_clone_to_a_dataset_on_the_command_line(capsys):
    point = "tests.toy_envs:Point"
    assert not main(
        [
            "record",
            "tests.toy_envs:walk_to_the_goal",
            "--env",
            point,
            "--episodes=40",
            "--out=a",
            "--set=env.length=15",
        ]
    )
    text = capsys.readouterr().out
    assert "40 episodes, 600 steps, success 100%" in text
    assert text.endswith(f"train {point} --algo bc --demos a --set=env.length=15\n")
    assert not main(["train", point, "--algo=bc", "--demos=a", "--steps=1500", "--out=clone"])
    assert not main(["record", "clone", "--episodes=10", "--seed=1", "--out=b"])
    assert "10 episodes, 150 steps, success 100%" in capsys.readouterr().out
    assert minari.MinariDataset("b/data")[0].infos["is_success"].shape == (16,)
    assert not main(["export", "clone", "--format=c"])
    for command, message in [
        (["record", "clone", "--out=b"], "b already exists"),
        (["record", "clone", "--out=c", "--env=CartPole-v1"], "the policy was trained with"),
        (["record", "tests.toy_envs:nobody", "--out=c", "--env", point], "cannot import the policy"),
        (["record", "tests.toy_envs:walk_to_the_goal", "--out=c"], "needs --env"),
        (["train", point, "--algo=bc"], "name one with --demos"),
        (["train", point, "--algo=sac", "--demos=a"], "SAC cannot use demonstrations"),
        (["train", point, "--demos=c"], "c is not a Minari dataset"),
    ]:
        assert main(command) == 1
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b", "clone"]


class Echo(gymnasium.Env):
    """The right answer depends on a coin, which lies deep in the observation."""

    observation_space = Dict(parts=Tuple([Discrete(2, start=4), Box(0, 1, (2,))]))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.seen = {"parts": (4 + seed % 2, np.zeros(2, np.float32))}
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("space", "answers"),
    [
        (Discrete(3, start=-1), [1, -1]),
        (MultiDiscrete([2, 3]), [[0, 2], [1, 0]]),
        (MultiBinary(2), [[0, 1], [1, 1]]),
        (Box(0, 10, (1, 2)), [[[0, 3]], [[7, 10]]]),
    ],
)
def test_a_clone_in_a_loop_of_ones_own_learns_any_actions(space, answers):
    rl.record(Echo(space), lambda seen: answers[seen["parts"][0] - 4], "echoes", 8)
    agent = rl.BC(Echo.observation_space, space, hidden=[16], actor_lr=0.01, batch_size=16, seed=0)
    with pytest.raises(RuntimeError, match=r"call learn_from\(dataset\)"):
        agent.update()
    agent.learn_from("echoes")
    agent.update(300)
    for coin, answer in enumerate(answers):
        np.testing.assert_allclose(agent.policy()({"parts": (4 + coin, [0, 0])}), answer, atol=0.05)


def test_demonstrations_give_ddpg_a_start(demos):
    settings = {"steps": 700, "random_steps": 100, "eval_episodes": 30, "hidden": [64, 64], "her": "off"}
    with_them, without = (rl.train(Point, demos=given, **settings).metrics[-1] for given in (demos, None))
    assert with_them["eval_success"] >= 0.8 > 0.3 >= without["eval_success"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ddpg", "td3", "d4pg", "bc"])
def test_a_run_with_demonstrations_resumes_exactly(demos, algo):
    settings = BRIEF | {"algo": algo, "demos": demos, "log_every": 70}
    for name in ("random_steps", "batches_per_draw", "update_every") if algo == "bc" else ():
        del settings[name]
    train_in_pieces(Point, **settings)
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(Point, **settings).folder))


@pytest.mark.parametrize("algo", ["ddpg", "bc"])
def test_every_backend_learns_alike_from_them(backend, demos, algo):
    own = {"random_steps": 8, "update_every": 8, "updates_per_step": 0.25, "batches_per_draw": 2}
    settings = {"steps": 16, **own} if algo == "ddpg" else {"steps": 4}
    settings |= {"demos": demos, "hidden": [8], "batch_size": 8, "eval_episodes": 0}
    ours, reference = (rl.train(Point, algo, backend=name, **settings) for name in (backend, "numpy"))
    assert ours.metrics[-1]["actor_loss"] == pytest.approx(reference.metrics[-1]["actor_loss"], rel=1e-3)


def test_the_dataset_may_move_but_not_change(demos):
    rl.train(Point, demos=demos, out="run", **BRIEF)
    rl.train(config="run", out="run", steps=220)
    rl.train(config="run", out="run", steps=240, demos=shutil.copytree(demos, "moved"))
    rl.record(Point(), walk_to_the_goal, "others", episodes=30, seed=1)
    for other in ("others", ""):
        with pytest.raises(ValueError, match="demonstrations was"):
            rl.train(config="run", out="run", steps=260, demos=other)


def test_other_spaces_are_refused_with_both_shown(demos):
    with pytest.raises(ValueError, match="do not match") as caught:
        rl.train(Target, demos=demos)
    _, theirs, ours = str(caught.value).splitlines()
    assert "observation['desired_goal'] (2,)" in theirs and "from [0.0, -1.0] to [10.0, 3.0]" in theirs
    assert ours.endswith("environment has: observation (1,); actions from [-1.0] to [1.0]")


def test_another_environment_with_the_same_spaces_is_a_warning():
    rl.record(gymnasium.make("CartPole-v1"), lambda _: 0, "falls", 1)
    with pytest.warns(UserWarning, match="was recorded on CartPole-v1"):
        rl.train("minitensor/CartPole-v0", "bc", 1, demos="falls", eval_episodes=0)


@pytest.mark.parametrize("fault", ["cut", "nan", "short", "json", "spaces", "empty"])
def test_a_damaged_dataset_is_refused_by_name(demos, fault):
    data = Path(shutil.copytree(demos, "hurt"), "data")
    about = json.loads((data / "metadata.json").read_text())
    with h5py.File(data / "main_data.hdf5", "a") as file:
        if fault == "nan":
            file["episode_2/observations/observation"][3] = np.nan
        if fault == "short":
            file["episode_2/actions"].resize(4, 0)
    if fault == "cut":
        os.truncate(data / "main_data.hdf5", 5000)
    if fault == "spaces":  # Minari would call this
        about |= {"env_spec": json.dumps({"id": "A-v0", "entry_point": "os:abort"})}
        del about["action_space"]
    about |= {"total_episodes": 0} if fault == "empty" else {}
    (data / "metadata.json").write_text(json.dumps(about)[: 9 if fault == "json" else None])
    with pytest.raises(ValueError, match=r"the dataset \S*hurt (is damaged|does not describe|has no steps)"):
        rl.train(Point, demos="hurt")


def test_finished_episodes_outlast_an_error_or_ctrl_c():
    with pytest.raises(ZeroDivisionError):
        rl.record(Faulty("raise", at=40), walk_to_the_goal, "hurt")

    class Interrupted:
        episodes, __call__ = 0, staticmethod(walk_to_the_goal)

        def reset(self):
            self.episodes += 1
            if self.episodes == 3:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rl.record(Chatty(), Interrupted(), "stopped")
    with pytest.raises(ValueError, match=r"an action must be finite and of shape \(2,\)"):
        rl.record(Point(), lambda _: [0, np.nan], "nothing")
    found = {path.name: minari.MinariDataset(path / "data").total_episodes for path in Path().iterdir()}
    assert found == {"hurt": 2, "stopped": 3}
