import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import minitensor as mt
from minitensor import rl
from minitensor.envs import make
from minitensor.rl.env_checks import findings
from minitensor.tasks import CartPole, GridWorld, Pendulum, TensorCopies
from tests.grid_model import grid_model, shortfall, value_iteration
from tests.runs import replayed_steps

IDS = [f"minitensor/{name}-v0" for name in ("CartPole", "Pendulum", "GridWorld", "PointGoal")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("ours", "name"), [(CartPole, "CartPole-v1"), (Pendulum, "Pendulum-v1")])
def test_the_dynamics_are_gymnasiums_step_for_step(backend, ours, name):
    theirs, copies = gymnasium.make(name), TensorCopies(ours(), 8, seed=0)
    assert (theirs.observation_space, theirs.action_space) == (ours().observation_space, ours().action_space)
    assert theirs.spec.max_episode_steps == ours.max_episode_steps
    step, endings = mt.capture(copies.step), 0
    theirs.action_space.seed(0)
    for _ in range(60):
        states, actions = np.stack(copies.state, axis=1), [theirs.action_space.sample() for _ in range(8)]
        outcome = [part.numpy() for part in step(mt.Tensor(np.array(actions)))[:3]]
        for state, action, observation, reward, terminated in zip(states, actions, *outcome, strict=True):
            theirs.reset()
            theirs.unwrapped.state = state.astype(np.float64)
            expected = theirs.step(action)
            np.testing.assert_allclose([*observation, reward], [*expected[0], expected[1]], atol=4e-6)
            assert terminated == expected[2]
            endings += terminated
    assert (endings > 8) == (ours is CartPole)


@pytest.mark.parametrize(("ours", "reach"), [(CartPole, [0.05] * 4), (Pendulum, [np.pi, 1])])
def test_the_starts_are_spread_as_gymnasiums_are(ours, reach):
    starts = np.stack(TensorCopies(ours(), 20_000, seed=0).state) / np.array(reach)[:, None]
    np.testing.assert_allclose(
        np.quantile(starts, [0, 0.25, 1], axis=1).T, [[-1, -0.5, 1]] * len(reach), atol=0.02
    )
    np.testing.assert_allclose(np.corrcoef(starts), np.eye(len(reach)), atol=0.03)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("name", IDS)
def test_each_is_an_ordinary_environment_too(name):
    check_env(gymnasium.make(name, render_mode=None).unwrapped, skip_render_check=True)
    assert {finding.level for finding in findings(gymnasium.make(name))} == {"ok"}


def test_a_time_limit_can_be_raised_and_a_wrapper_is_honoured():
    assert make.tensor_env(gymnasium.make(IDS[1], max_episode_steps=300))[1] == 300
    brief = {"algo": "a2c", "steps": 600, "eval_episodes": 0}
    assert rl.train(IDS[1], **brief, envs=1, **{"env.max_episode_steps": 300}).metrics[-1]["episodes"] == 2
    paid = rl.train(lambda: gymnasium.wrappers.TransformReward(Pendulum(), lambda _: 1.0), **brief)
    assert paid.metrics[-1]["return"] == 200


def test_only_real_steps_are_stored_and_counted():
    run = rl.train(IDS[0], "dqn", steps=900, envs=3, random_steps=900, eval_episodes=0, log_every=900)
    steps = replayed_steps(run.folder, gymnasium.make(IDS[0])).reshape(300, 3)
    state, following = steps["observation"], steps["next_observation"]
    ended, begins = steps["terminated"] == 1, steps["begins"] == 1
    np.testing.assert_array_equal(begins[1:], ended[:-1])
    np.testing.assert_array_equal(state[1:][~begins[1:]], following[:-1][~begins[1:]])
    assert abs(state[begins]).max() <= 0.05 < 0.2 < abs(following[ended][:, 2]).min()
    finished = sum(np.flatnonzero(own)[-1] + 1 for own in ended.T)
    assert (run.metrics[-1]["episodes"], run.metrics[-1]["return"]) == (ended.sum(), finished / ended.sum())


@pytest.mark.parametrize(("name", "algo"), [(IDS[0], "ppo"), (IDS[3], "ddpg")])
def test_65536_copies(name, algo):
    own = (
        {"epochs": 1, "batch_size": 8192}
        if algo == "ppo"
        else {"update_every": 65_536, "updates_per_step": 1e-4}
    )
    run = rl.train(name, algo, 2 * 65_536, envs=65_536, hidden=[4], eval_episodes=0, log_every=1, **own)
    assert [row["updates"] > 0 for row in run.metrics] == [True, True]


def test_the_grid_world_follows_its_model():
    (chances, rewards, floor), copies = grid_model(), TensorCopies(GridWorld(), 200_000, seed=0)
    cells, actions, counts = copies.observe().numpy(), mt.randint(4, size=200_000), np.zeros((25, 4, 25))
    following, reward, terminated, _, success = (part.numpy() for part in copies.step(actions))
    np.add.at(counts, (cells, actions.numpy(), following), 1)
    np.testing.assert_allclose(
        counts[floor] / counts[floor].sum(axis=2, keepdims=True), chances[floor], atol=0.035
    )
    np.testing.assert_allclose(reward, rewards[following], rtol=1e-6)
    np.testing.assert_array_equal([terminated, success], [~floor[following], following == 4])
    assert not counts[~floor].any()


@pytest.mark.slow
def test_dqn_finds_the_values_of_value_iteration():
    settings = {"hidden": [], "normalize_inputs": False, "random_actions": 1.0, "lr": 0.02, "batch_size": 256}
    settings |= {
        "envs": 100,
        "update_every": 1000,
        "updates_per_step": 0.02,
        "polyak": 0.5,
        "log_every": 10**6,
    }
    run = rl.train(IDS[2], "dqn", 200_000, gamma=0.9, decay_steps=200_000, eval_episodes=0, **settings)
    weights, floor = mt.load(run.folder / "checkpoint.safetensors"), grid_model()[2]
    values = (weights["agent.critic.0.weight"].T + weights["agent.critic.0.bias"]).max(axis=1)[floor]
    np.testing.assert_allclose(values, value_iteration(0.9), atol=0.08)


@pytest.mark.slow
def test_ppo_finds_a_policy_as_good_as_value_iterations():
    assert shortfall(rl.train(IDS[2], eval_episodes=0).policy) < 0.03


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        ("start", lambda self, count: mt.zeros((count, 2)), "the state as a tuple of Tensors"),
        ("start", lambda self, count: (mt.zeros(()), mt.zeros(count)), "a row for each of the 3 copies"),
        ("start", lambda self, count: (mt.zeros(count, "int64"),) * 2, "gave float32 for a part .* int64"),
        ("advance", lambda self, s, a: (s, a, False), r"the reward must be a Tensor of shape \(3,\)"),
        ("advance", lambda self, s, a: (s, s[0] / 0, False), "at step 1: .* a reward that holds a NaN"),
        ("advance", lambda self, s, a: (s, 1 if s[0][0] else 0, False), "branch with where"),
        ("advance", lambda self, s, a: (s, self.np_random.random(), False), "a recording would freeze"),
        ("advance", lambda self, s, a: (s, np.random.rand(), False), "a recording would freeze"),  # noqa: NPY002
        ("advance", lambda self, s, a: (s, 1 if s[0] > 0 else 0, False), "branch with where"),
        ("observe", lambda self, s: mt.stack(s), r"has shape \(2, 3\), but 3 copies of its space need"),
        ("observe", lambda self, s: mt.full((3, 3), np.nan), "an observation that holds a NaN"),
    ],
)
def test_a_mistake_in_an_environment_is_named(method, mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        rl.train(type("Mistaken", (Pendulum,), {method: mistake}), "a2c", steps=9, envs=3)


def test_a_category_outside_its_space_is_refused():
    with pytest.raises(ValueError, match="outside its space"):
        rl.train(type("Mistaken", (GridWorld,), {"observe": lambda self, s: s[0] + 25}), steps=9)
