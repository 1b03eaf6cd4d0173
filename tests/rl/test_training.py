import csv
import dataclasses
import re

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.envs.episodes import FIRST_TRAINING_SEED
from minitensor.rl.registry import ALGORITHMS, groups_of
from minitensor.runs.settings_file import read_settings
from tests.processes import ROOT
from tests.toy_envs import Endless, Faulty, Point, Target

BRIEF = {"steps": 200, "hidden": [8], "random_steps": 50, "batch_size": 8, "log_every": 50}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"miss": 0.0, "hit": 1.0}, {"ends": True}, {"miss": 0.0, "hit": 500.0, "ends": True, "unit": 0.01}],
    ids=["fetch-like", "zero-or-one", "ends-on-success", "other-units"],
)
def test_the_defaults_learn_a_goal_task(options):
    run = rl.train(lambda: Point(**options), steps=4000, eval_episodes=30)
    assert run.metrics[-1]["eval_success"] >= 0.9


@pytest.mark.parametrize("options", [{}, {"miss": 0.0, "hit": 1.0}], ids=["fetch-like", "zero-or-one"])
@pytest.mark.slow
def test_the_fetch_techniques_learn_another_goal_task(options):
    techniques = {"critic_embedding": 16, "actor_every": 2, "acting_polyak": 0.9}
    run = rl.train(lambda: Point(**options), steps=4000, eval_episodes=30, **techniques)
    assert run.metrics[-1]["eval_success"] >= 0.9


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.slow
def test_the_defaults_learn_without_goals_at_any_reward_scale(scale):
    policy = rl.train(Target, "ddpg", steps=2000, **{"env.scale": scale}).policy
    wanted = np.float32([[-0.6], [0], [0.5]])
    np.testing.assert_allclose(policy(wanted), wanted, atol=0.1)


def test_a_seed_decides_the_run_and_evaluation_does_not(backend):
    def weights(**options):
        return mt.load(rl.train(Point, **BRIEF, **options).folder / "policy.safetensors")

    first = weights(seed=3, eval_episodes=0)
    np.testing.assert_equal(weights(seed=3, eval_every=40), first)
    other = weights(seed=4)
    first_layer = max(first, key=lambda name: first[name].size)
    assert first[first_layer].size == 8 * 6
    assert not np.array_equal(other[first_layer], first[first_layer])


def test_the_folder_and_the_counts():
    env = Point()
    run = rl.train(env, **BRIEF | {"steps": 210}, updates_per_step=0.3, eval_every=100, eval_episodes=2)
    assert sorted(path.name for path in run.folder.iterdir()) == [
        ".lock",
        "best.safetensors",
        "checkpoint.safetensors",
        "metrics.csv",
        "policy.safetensors",
        "settings.toml",
    ]
    rows = list(csv.DictReader((run.folder / "metrics.csv").read_text().splitlines()))
    assert [(row["step"], row["updates"], bool(row["eval_return"])) for row in rows] == [
        *(("50", "15", False), ("100", "30", False), ("105", "30", True)),
        *(("150", "45", False), ("200", "60", False), ("210", "60", True)),
    ]
    assert [seed for seed in env.seeds if seed < FIRST_TRAINING_SEED] == [0, 1, 0, 1]
    saved = read_settings(run.folder)
    assert (saved["hidden"], saved["gamma"], saved["env_id"]) == ([8], 0.98, "")
    assert (run.folder / "settings.toml").read_text().startswith("format = 2\n")
    last = run.metrics[-1]
    spent = [last[f"{name}_seconds"] for name in ("simulation", "inference", "learning", "waiting")]
    assert min(spent) > 0
    assert sum(spent) == pytest.approx(last["seconds"])


def test_an_episode_longer_than_the_run_and_the_buffer():
    run = rl.train(Endless, "sac", **BRIEF, buffer_size=30, eval_episodes=0)
    assert (run.metrics[-1]["episodes"], run.metrics[-1]["updates"]) == (0, 200)


@pytest.mark.filterwarnings("ignore:nothing was learnt")
def test_presets_tune_and_arguments_win():
    settings = read_settings(
        rl.train("FetchReach-v4", steps=1, preset="reference", noise=0.5, eval_episodes=0).folder
    )
    assert (settings["hidden"], settings["polyak"], settings["noise"]) == ([256] * 3, 0.95, 0.5)


def test_an_agent_class_with_its_own_networks():
    class Narrow(rl.DDPG):
        def __init__(self, *spaces, **settings):
            super().__init__(*spaces, actor=lambda i, o: mt.MLP([i, 3, o], "tanh", "tanh"), **settings)

    run = rl.train(Point, algo=Narrow, **BRIEF)
    weight = mt.load(run.folder / "checkpoint.safetensors")["agent.actor.0.weight"]
    assert weight.shape == (3, 6)
    constants = mt.load(run.folder / "policy.safetensors").values()
    assert any(np.array_equal(constant, weight.ravel()) for constant in constants)


def test_a_run_is_never_overwritten(tmp_path):
    first, second = rl.train(Point, **BRIEF), rl.train(Point, **BRIEF)
    assert first.folder != second.folder
    (first.folder / "checkpoint.safetensors").unlink()
    before = {path: path.read_bytes() for path in first.folder.iterdir()}
    with pytest.raises(FileExistsError, match="already holds a run"):
        rl.train(Point, out=first.folder, **BRIEF)
    assert before == {path: path.read_bytes() for path in first.folder.iterdir()}


def test_a_fault_names_its_step_and_keeps_the_last_policy(tmp_path):
    with pytest.raises(ValueError, match=r"at step 130: observation\['observation'\] holds a NaN"):
        rl.train(Faulty, out="late", **BRIEF)
    assert mt.load_policy("late")(Point().reset()[0]).shape == (2,)
    with pytest.raises(ValueError, match="at step 3:"):
        rl.train(lambda: Faulty(at=3), out="early", **BRIEF)
    assert not (tmp_path / "early").exists()


def test_goals_without_compute_reward():
    class Bare(Point):
        compute_reward = None

    with pytest.raises(ValueError, match="set her=off"):
        rl.train(Bare, **BRIEF)
    assert rl.train(Bare, her="off", **BRIEF).metrics[-1]["step"] == 200


def test_the_docs_list_every_setting_with_its_default():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    for algo, agent in ALGORITHMS.items():
        for field in (field for group in groups_of(agent) for field in dataclasses.fields(group)):
            default = getattr(agent, "replay_defaults", {}).get(field.name, field.default)
            default = str(list(default) if isinstance(default, tuple) else default).lower() or '""'
            usual, *others = re.search(rf"\| `{field.name}` \| (.*?) \|", page)[1].split("; ")
            own = [
                other.partition(": ")[2] for other in others if algo in other.partition(": ")[0].split(", ")
            ]
            assert [*own, usual][0] == default, (algo, field.name)


def test_a_run_too_short_to_learn_warns():
    with pytest.warns(UserWarning, match="nothing was learnt.*updates begin at 1,000"):
        rl.train(Point, steps=20, critic=lambda inputs, outputs: mt.Linear(inputs, outputs))
