"""A run as an object: advancing, retuning, changing its environments, and cloning it."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import minitensor as mt
from minitensor import rl
from minitensor.rl import reporting
from tests.runs import BRIEF, timeless
from tests.toy_envs import Point, Target

ON_POLICY = {"steps": 192, "hidden": [8], "rollout": 32, "eval_episodes": 1, "log_every": 32}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Level(gymnasium.Env):
    """An episode is one step, which pays the level."""

    observation_space = action_space = Box(-1, 1, (1,))
    level = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.level, True, False, {}

    def raise_level(self, by):
        self.level += by


def weights(trainer):
    return {name: array for name, array in trainer.agent.state_dict().items() if name.startswith("actor.")}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Point, BRIEF),
        (Point, BRIEF | {"envs": 3, "workers": 2, "policy_lag": True}),
        ("minitensor/CartPole-v0", ON_POLICY | {"algo": "ppo", "envs": 4, "decay_steps": 200}),
    ],
)
def test_stopping_and_evaluating_change_nothing(env, settings):
    with rl.Trainer(env, out="pieces", **settings) as trainer:
        for step in (7, 7, 53, 101):
            assert trainer.run_until(step)
            assert trainer.step == step
            assert np.isfinite(trainer.evaluate(1)["return"])
        trainer.run_until()
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(env, **settings).folder))


def test_without_a_folder_it_writes_nothing(tmp_path):
    with rl.Trainer(Point, **BRIEF) as trainer:
        trainer.run_until(30)
        with pytest.raises(ValueError, match="ends at steps=200"):
            trainer.run_until(201)
    assert trainer.folder is None and not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="closed"):
        trainer.run_until(40)


def test_closing_saves_where_it_stopped():
    with rl.Trainer(Point, out="run", **BRIEF) as trainer:
        trainer.run_until(57)
    with rl.Trainer(Point, out="run", **BRIEF) as resumed:
        assert resumed.step == 57
        np.testing.assert_equal(weights(resumed), weights(trainer))


@pytest.mark.parametrize("settings", [{}, {"prioritized": True, "n_step": 2, "envs": 2, "workers": 1}])
def test_a_clone_goes_on_as_its_source_does(settings):
    with rl.Trainer(Point, **BRIEF | settings) as source, rl.Trainer(Point, **BRIEF | settings) as clone:
        source.run_until(75)
        source.retune(noise=0.5)
        mt.save(source.state_dict(), "state.safetensors")
        clone.retune(gamma=0.5)
        clone.run_until(150)  # so that it has a past of its own to forget
        clone.load_state_dict(mt.load("state.safetensors"))
        assert clone.step == 75 and clone.metrics[-1]["step"] <= 75
        source.run_until()
        clone.run_until()
        np.testing.assert_equal(clone.agent.state_dict(), source.agent.state_dict())


def test_a_state_that_is_not_a_trainers_is_named():
    with (
        rl.Trainer(Point, **BRIEF) as trainer,
        pytest.raises(ValueError, match="not the state of a Trainer like this one"),
    ):
        trainer.load_state_dict(trainer.agent.state_dict())


@pytest.mark.parametrize("algo", ["ddpg", "sac"])
def test_loaded_counters_do_not_stop_learning(algo):
    with rl.Trainer(Target, algo, **BRIEF | {"steps": 600}) as long:
        long.run_until()
    with rl.Trainer(Target, algo, **BRIEF | {"steps": 300}) as short:
        short.agent.load_state_dict(long.agent.state_dict())
        short.run_until()
    assert short.agent.updates - long.agent.updates == 290  # as many as a new run makes
    assert not np.array_equal(weights(short)["actor.0.weight"], weights(long)["actor.0.weight"])


@pytest.mark.parametrize(
    ("algo", "base", "changes"),
    [
        ("ddpg", BRIEF | {"envs": 2, "workers": 2}, {"noise": 0.7, "gamma": 0.5, "actor_lr": 0.01}),
        ("td3", BRIEF, {"polyak": 0.5, "target_noise": 0.4, "random_actions": 0.6, "action_penalty": 1.0}),
        ("ppo", ON_POLICY, {"clip_range": 0.01, "gamma": 0.5, "entropy_bonus": 0.1, "gae_lambda": 0.5}),
    ],
)
def test_retuning_reaches_recorded_steps(algo, base, changes):
    """A run that has recorded its steps, then is rewound and retuned, equals one built with those values."""
    with rl.Trainer(Point, algo, **base | changes) as built, rl.Trainer(Point, algo, **base) as retuned:
        start = retuned.state_dict()
        retuned.run_until(100)
        retuned.load_state_dict(start)
        retuned.retune(**changes)
        built.run_until()
        retuned.run_until()
    np.testing.assert_equal(weights(retuned), weights(built))


def test_a_checkpoint_keeps_retuned_settings():
    with rl.Trainer(Point, out="run", gamma=0.9, **BRIEF) as trainer:
        trainer.run_until(50)
        trainer.retune(gamma=0.5, critic_lr=0.25)
    with rl.Trainer(Point, out="run", gamma=0.9, **BRIEF) as resumed:
        assert (resumed.agent.settings.gamma, resumed.agent.critic_optimizer.lr) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": [4]}, "These can change: .*gamma"),
        ({"gama": 0.5}, "gamma"),
        ({"gamma": 2.0}, "must lie in"),
    ],
)
def test_a_bad_retuning_changes_nothing(change, message):
    with rl.Trainer(Point, **BRIEF) as trainer:
        before = trainer.agent.settings
        with pytest.raises(ValueError, match=message):
            trainer.retune(noise=0.9, **change)
        assert trainer.agent.settings == before


def vector_of_levels():
    return gymnasium.vector.AsyncVectorEnv([Level, Level])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Level, {"algo": "ppo"}),
        (lambda: gymnasium.wrappers.TimeLimit(Level(), 5), {"algo": "ppo", "envs": 4, "workers": 0}),
        (Level, {"algo": "ppo", "envs": 4, "workers": 2}),
        (vector_of_levels, {"algo": "ppo"}),
        (Level, {"algo": "a3c", "workers": 2}),
        (Level, {"algo": "impala", "workers": 2}),
        (Level, {"algo": "ga3c", "workers": 2}),
    ],
)
def test_a_change_reaches_every_copy(env, settings):
    with rl.Trainer(env, **ON_POLICY | settings | {"steps": 5000}) as trainer:
        trainer.run_until(64)
        trainer.set_envs(level=10.0)
        trainer.call_envs("raise_level", by=5)
        trainer.run_until(1000)
        trainer.run_until(2048)
        assert trainer.metrics[0]["return"] == 1
        assert [row["return"] for row in trainer.metrics if row["return"]][-1] == 15
        assert trainer.evaluate()["return"] == 15


def test_a_callback_can_change_the_workers_environments():
    def harder(row):
        trainer.call_envs("raise_level", 1)

    with rl.Trainer(Level, "ppo", callback=harder, envs=2, workers=2, **ON_POLICY) as trainer:
        trainer.run_until()
    assert [row["return"] for row in trainer.metrics] == [1, 2, 3, 4, 5, 6]


def test_a_change_reaches_a_recorded_environment():
    settings = ON_POLICY | {"algo": "ppo", "envs": 2, "decay_steps": 0}
    with rl.Trainer("minitensor/Pendulum-v0", **settings) as changed:
        start = changed.state_dict()
        changed.run_until(64)
        changed.evaluate()
        changed.load_state_dict(start)
        changed.set_envs(g=2.0)
        changed.run_until()
    built = rl.train("minitensor/Pendulum-v0", **settings | {"env.g": 2.0})
    assert changed.metrics[-1]["eval_return"] == built.metrics[-1]["eval_return"]


def test_a_bad_change_is_refused_in_the_caller():
    with rl.Trainer(Level, "ppo", envs=2, workers=2, **ON_POLICY) as trainer:
        with pytest.raises(ValueError, match="has no attribute 'levle'"):
            trainer.set_envs(levle=2)
        with pytest.raises(TypeError, match="numbers, text, arrays"):
            trainer.set_envs(level=[object()])
        trainer.run_until()
    assert trainer.metrics[-1]["return"] == 1


@pytest.mark.parametrize("algo", ["a3c", "impala", "ga3c"])
def test_retuning_reaches_asynchronous_learners(algo):
    with rl.Trainer(Target, algo, workers=2, **ON_POLICY | {"steps": 5000}) as trainer:
        trainer.run_until(128)
        trainer.retune(actor_lr=0.0)
        trainer.run_until(1500)
        before = weights(trainer)
        trainer.run_until(2500)
        np.testing.assert_equal(weights(trainer), before)
        trainer.retune(actor_lr=0.01)
        trainer.run_until(4000)
        assert not np.array_equal(weights(trainer)["actor.0.0.weight"], before["actor.0.0.weight"])


def test_a_retuned_asynchronous_run_resumes_retuned():
    settings = ON_POLICY | {"steps": 5000, "workers": 2, "out": "run"}
    with rl.Trainer(Target, "a3c", **settings) as trainer:
        trainer.retune(actor_lr=0.0)
        trainer.run_until(64)
    with rl.Trainer(Target, "a3c", **settings) as resumed:
        resumed.run_until(500)
    np.testing.assert_equal(weights(resumed), weights(trainer))


def test_retuning_reaches_an_overridden_act_in_a_worker():
    class Acting(rl.DDPG):
        def act(self, observation, explore=True):
            return np.full_like(super().act(observation, explore), self.settings.noise)

    with rl.Trainer(Target, Acting, workers=1, **BRIEF | {"buffer_size": 10}) as trainer:
        trainer.retune(noise=0.75)
        trainer.run_until(20)
        assert (trainer.agent.replay.sample(8).action == 0.75).all()


def test_retuning_sets_a_rate_that_a_loaded_state_replaced():
    with (
        rl.Trainer(Target, actor_lr=0.5, **BRIEF) as source,
        rl.Trainer(Target, actor_lr=0.25, **BRIEF) as clone,
    ):
        clone.load_state_dict(source.state_dict())
        clone.retune(actor_lr=0.25)
        assert clone.agent.actor_optimizer.lr == 0.25


@pytest.mark.parametrize("other", [{"hidden": [4]}, {"envs": 2, "workers": 0}])
def test_a_refused_state_changes_nothing(other):
    with rl.Trainer(Point, **BRIEF) as trainer, rl.Trainer(Point, **BRIEF | other) as source:
        trainer.retune(actor_lr=0.25)
        trainer.run_until(50)
        before = trainer.state_dict()
        with pytest.raises(ValueError, match="not the state of a Trainer like this one"):
            trainer.load_state_dict(source.state_dict())
        np.testing.assert_equal(trainer.state_dict(), before)


def test_an_error_in_the_users_own_code_loses_nothing():
    with pytest.raises(KeyboardInterrupt), rl.Trainer(Point, out="run", **BRIEF) as trainer:
        trainer.run_until(57)
        raise KeyboardInterrupt
    with pytest.raises(RuntimeError, match="closed"):
        trainer.load_state_dict({})
    with rl.Trainer(Point, out="run", **BRIEF) as resumed:
        assert resumed.step == 57


# Any agent under any runner that suits it


@pytest.mark.parametrize(
    ("algo", "runner", "settings"),
    [
        ("sac", "queue", {"steps": 1500, "random_steps": 200, "n_step": 2, "batch_size": 32}),
        ("ppo", "hogwild", {"steps": 8000, "rollout": 256}),
        ("ppo", "batched", {"steps": 8000, "rollout": 256}),
    ],
)
def test_an_agent_learns_and_resumes_under_another_runner(algo, runner, settings):
    settings = settings | {"hidden": [32], "envs": 4, "workers": 2, "actor_lr": 0.003, "eval_episodes": 20}
    rl.train(Target, algo, out="run", runner=runner, **settings | {"steps": settings["steps"] // 2})
    run = rl.train(Target, out="run", **settings)
    assert run.metrics[-1]["eval_return"] > -0.2  # an untrained policy gets −0.4
    assert any(row["lag"] is not None for row in run.metrics)


def test_a_queue_run_keeps_its_replay_buffer():
    settings = {"runner": "queue", "workers": 1, **BRIEF}
    rl.train(Target, "sac", out="run", **settings)
    with rl.Trainer(Target, "sac", out="run", **settings | {"steps": 400}) as resumed:
        assert len(resumed.agent.replay) == 200


@pytest.mark.parametrize(
    ("env", "algo", "runner", "message"),
    [
        (Target, "sac", "hogwild", "use sync or queue"),
        (Target, "bc", "queue", "collects no steps"),
        (Target, "ppo", "queued", "Did you mean 'queue'"),
    ],
)
def test_a_runner_that_does_not_suit_is_refused(env, algo, runner, message):
    with pytest.raises(ValueError, match=message):
        rl.Trainer(env, algo, runner=runner, workers=1)


@pytest.mark.parametrize(("settings", "times"), [({}, 1), ({"envs": 2}, 0), ({"workers": 0}, 0)])
def test_a_slow_simulator_beside_idle_cores_gets_advice_once(monkeypatch, capsys, settings, times):
    monkeypatch.setattr(reporting, "_SECONDS_BEFORE_ADVICE", 0)
    monkeypatch.setattr(reporting, "_SLOW_SIMULATION", 0)
    options = {"steps": 30, "log_every": 10, "eval_episodes": 0, "progress": True, **settings}
    with rl.Trainer("Pendulum-v1", "sac", **options) as trainer:
        trainer._runner.layout = trainer._runner.layout._replace(cores=4)
        trainer.run_until()
    assert capsys.readouterr().out.count("the setting envs=4 would step a copy on each") == times
