"""Callbacks, logging, stopping, schedules, and an environment for evaluation."""

from pathlib import Path

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.runs import comparison
from minitensor.runs.metrics import read_metrics
from minitensor.runs.settings_file import read_settings
from tests.research_envs import Aim, Cue
from tests.runs import timeless

AIM = "tests.research_envs:Aim"
BRIEF = {"steps": 400, "rollout": 100, "hidden": [8], "log_every": 100, "eval_every": 100, "eval_episodes": 2}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(algo="ppo", **settings):
    return rl.train(AIM, algo, **BRIEF | settings)


def column(run, name):
    return [row.get(name) for row in run.metrics]


class Curriculum(rl.Callback):
    def __init__(self):
        self.events = []
        self.infos = []

    def on_start(self, trainer):
        self.events.append("start")
        trainer.set_envs(bonus=trainer.step // 100)

    def on_steps(self, trainer, infos):
        self.infos += infos

    def on_row(self, trainer, row):
        trainer.set_envs(bonus=trainer.step // 100)
        if trainer.step >= 200:
            trainer.log({"level/now": trainer.step // 100}, seen=trainer.agent.steps)

    def on_end(self, trainer):
        self.events.append("end")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_callback_sees_every_info_changes_every_copy_and_logs(workers):
    callback = Curriculum()
    run = trained(callback=callback, envs=2, workers=workers)
    assert callback.events == ["start", "end"]
    assert [info["bonus"] for info in callback.infos] == np.repeat(range(4), 100).tolist()
    episodes = [info["episode"] for info in callback.infos[-100:] if "episode" in info]
    assert [episode["l"] for episode in episodes] == [5] * 20
    assert np.mean([episode["r"] for episode in episodes]) == pytest.approx(run.metrics[-1]["return"])
    np.testing.assert_equal(read_metrics(run.folder)["level/now"], [np.nan, 2, 3, 4])


def test_a_curriculum_and_its_columns_survive_a_resume():
    trained(callback=Curriculum(), out="whole")
    trained(callback=[Curriculum(), lambda row: row["step"] == 300], out="parts")
    trained(callback=Curriculum(), out="parts")
    np.testing.assert_equal(timeless("parts"), timeless("whole"))


@pytest.mark.parametrize("hook", ["on_start", "on_steps", "on_row"])
@pytest.mark.parametrize("stop", [lambda self, trainer, *_: True, lambda self, trainer, *_: trainer.stop()])
def test_any_hook_can_stop_the_run(hook, stop):
    with rl.Trainer(AIM, "ppo", callback=type("Stop", (rl.Callback,), {hook: stop})(), **BRIEF) as trainer:
        assert not trainer.run_until()
        assert trainer.step <= 100


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"Curriculum\(\)"):
        trained(callback=Curriculum)
    with pytest.raises(ValueError, match="workers=0"):
        trained("impala", callback=Curriculum(), workers=1)
    with rl.Trainer(AIM, "ppo", **BRIEF) as trainer:
        for name in ("return", "entropy", "=SUM(A1)", "a\nb"):
            with pytest.raises(ValueError, match="cannot log under"):
                trainer.log({name: 1})
        with pytest.raises(TypeError, match="only numbers"):
            trainer.log(level="hard")


@pytest.mark.parametrize("algo, workers", [("ppo", 0), ("ppo", 2), ("a3c", 2), ("impala", 1), ("ga3c", 1)])
def test_chosen_info_keys_are_logged(algo, workers):
    with pytest.warns(UserWarning, match=r"\['absent'\], which no step's info had"):
        run = trained(algo, workers=workers, envs=2, log_info="bonus, last, absent", env_kwargs={"bonus": 3})
    assert set(column(run, "info_bonus")) - {None} == {3}
    assert set(column(run, "info_last")) - {None} == {7}
    assert set(column(run, "info_absent")) == {None}


def test_the_best_policy_is_kept():
    class Spoil(rl.Callback):
        def on_row(self, trainer, row):
            if trainer.step == 300:
                trainer.agent.actor.parameters()[-2][...] = -10  # the last bias

    run = trained(callback=Spoil(), actor_lr=0.01, out="run")
    best = max(column(run, "eval_return"))
    assert run.metrics[-1]["eval_return"] < best
    with rl.Trainer(AIM, init="run/best.safetensors") as trainer:
        assert trainer.evaluate(2)["return"] == pytest.approx(best, abs=1e-4)
    assert main(["eval", "run/best.safetensors", "--env", AIM]) == 0


def test_a_run_stops_at_a_score_and_stays_stopped():
    scores = column(trained(actor_lr=0.01), "eval_return")
    for _ in range(2):
        run = trained(actor_lr=0.01, stop_at_return=scores[1], out="run")
        assert column(run, "step") == [100, 200]
    assert column(trained(actor_lr=0.01, stop_at_return=float("inf"), out="run"), "eval_return") == scores


def test_a_run_stops_after_a_time_with_a_checkpoint():
    with rl.Trainer(AIM, "ppo", out="run", max_minutes=1e-9, **BRIEF) as trainer:
        assert not trainer.run_until()
    assert 0 < mt.load("run/checkpoint.safetensors")["loop.step"] == trainer.step < 400


def test_evaluation_has_an_environment_of_its_own():
    def scores(**settings):
        return column(
            trained(actor_lr=0, normalize_inputs=False, callback=Curriculum(), **settings), "eval_return"
        )

    base = scores(eval_env=Aim())
    assert base == base[:1] * 4  # the curriculum leaves it alone
    np.testing.assert_allclose(scores(eval_env_kwargs={"bonus": 2}, out="run"), np.add(base, 10))
    assert read_settings("run")["eval_env_kwargs"] == {"bonus": 2}
    with pytest.raises(ValueError, match="eval_env has observation"):
        trained(eval_env=Cue)


def test_a_file_cannot_run_code_through_eval_env():
    Path("run").mkdir()
    Path("run/settings.toml").write_text('eval_env = "os:system"\neval_env_kwargs = {command = "touch ran"}')
    with pytest.raises(ValueError, match="may not name the environment"):
        trained(config="run")
    assert not Path("ran").exists()


def test_env_kwargs_work_from_a_file_and_from_the_command_line():
    Path("given.toml").write_text("[env_kwargs]\nbonus = 1\n")
    for flags, bonus in ((["--config", "given.toml"], 1), (["--set", "env_kwargs={bonus = 2.5}"], 2.5)):
        assert main(["train", AIM, "--algo", "a2c", "--steps", "64", "--out", f"run{bonus}", *flags]) == 0
        assert read_settings(f"run{bonus}")["env"] == {"bonus": bonus}


def test_settings_follow_their_schedules():
    seen = []

    class Watch(rl.Callback):
        def on_row(self, trainer, row):
            agent = trainer.agent
            seen.append([agent.actor_optimizer.lr, agent.settings.clip_range])

    run = trained(actor_lr=[4e-3, 0], clip_range=[[200, 0.3], [300, 0.1]], callback=Watch())
    np.testing.assert_allclose(seen, [[3e-3, 0.3], [2e-3, 0.3], [1e-3, 0.1], [0, 0.1]], atol=1e-9)
    assert read_settings(run.folder)["actor_lr"] == [[0, 4e-3], [400, 0]]


def test_a_schedule_reaches_workers_and_resumes_to_the_same_bits():
    settings = {"steps": 300, "hidden": [8], "random_steps": 50, "envs": 2, "log_every": 70, "batch_size": 8}
    settings |= {"noise": [1.0, 0.0], "critic_lr": [1e-2, 1e-4]}
    rl.train(AIM, "ddpg", out="whole", workers=0, **settings)
    rl.train(AIM, "ddpg", out="parts", workers=2, callback=lambda row: row["step"] > 100, **settings)
    rl.train(AIM, out="parts", workers=2)
    np.testing.assert_equal(timeless("parts"), timeless("whole"))
    rl.train(AIM, "ddpg", out="whole", **settings | {"steps": 350})
    assert read_settings("whole")["noise"] == [[0, 1], [300, 0]]


@pytest.mark.parametrize(
    "schedule, message",
    [
        ([0.1], "from 2 to"),
        ([0.1, -1], "must lie in"),
        ([[5, 0.1], [5, 0.2]], "must rise"),
        ([[0, 0.1], 0.2], "or points"),
        (lambda progress: progress, "could not be saved"),
    ],
)
def test_a_bad_schedule_is_explained(schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(actor_lr=schedule)


def test_target_kl_ends_an_update_early():
    def gradient_steps(**settings):
        arrays = mt.load(
            trained(steps=100, batch_size=20, actor_lr=0.02, **settings).folder / "checkpoint.safetensors"
        )
        return max(
            array.max() for name, array in arrays.items() if "actor_optimizer" in name and "step" in name
        )

    assert gradient_steps() == gradient_steps(target_kl=1e9) == 50
    assert 1 < gradient_steps(target_kl=1e-3) < 10


def test_eval_compares_groups_of_seeds_on_each_environment(capsys):
    def printed(*arguments):
        assert main(["eval", *arguments, "--episodes", "2", "--env", AIM]) == 0
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    for name, settings in (("still", {"actor_lr": 0}), ("learnt", {"actor_lr": 0.01, "env.bonus": 10})):
        for seed in range(4):
            trained(seed=seed, out=f"runs/{name}/seed-{seed}", **settings)
    *_, heading, first, second = printed("runs/still", "runs/learnt", "--set", "env.bonus=0")
    assert (heading[2:7], first[:2]) == (["IQM", "[95%", "interval]", "minus", "still"], ["still", "4"])
    assert float(second[5]) == pytest.approx(float(second[2]) - float(first[2]), abs=0.02)
    assert float(second[6].strip("[,")) < float(second[5]) < 20
    assert printed("runs/still")[-1] == first
    assert sum("IQM" in line for line in printed("runs")) == 2


def test_one_instance_can_be_given_for_training_and_evaluation():
    env = Aim()
    assert rl.train(env, "ppo", eval_env=env, **BRIEF | {"eval_every": 33}).metrics[-1]["episodes"] == 80


def test_what_would_never_happen_gives_a_warning():
    with pytest.warns(UserWarning, match=r"never calls Mine\._on_step"):
        type("Mine", (rl.Callback,), {"_on_step": lambda self: True})
    with pytest.warns(UserWarning, match="stop_at_success is set"):
        trained(stop_at_success=0.5)


def test_the_interquartile_mean_ignores_outliers():
    _, row = comparison.table("return", {"a": [-1000, 1, 2, 3, 4, 5, 6, 1e6]}, ".1f").splitlines()
    assert row.split()[:3] == ["a", "8", "3.5"]
    assert "[" not in comparison.table("return", {"a": [1.0]}, ".1f").splitlines()[1]
