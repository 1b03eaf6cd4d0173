"""What must hold for every agent: it learns known values, resumes exactly, and runs on every backend."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import minitensor as mt
from minitensor import rl
from minitensor.policy.policy import check_fits
from minitensor.rl.registry import ALGORITHMS as WITH_CLONING
from minitensor.rl.registry import agent_for, defaults_of
from minitensor.tasks import TensorEnv
from tests.runs import timeless, train_in_pieces
from tests.toy_envs import Point, Target, goal_space

# For the other three, see test_imitation.py, test_dagger.py and test_teams.py.
ALGORITHMS = {name: agent for name, agent in WITH_CLONING.items() if name not in ("bc", "dagger", "mappo")}
ON_POLICY = ["reinforce", "a2c", "ppo", "trpo"]
ASYNCHRONOUS = ["a3c", "impala", "ga3c"]  # here they run in step; tests/rl/runners has their own runners
CONTINUOUS, DISCRETE = ["ddpg", "td3", "sac", "tqc", "d4pg"], ["dqn", "rainbow"]
UNIT = Box(-1, 1, (1,))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def those_of(algo, **settings):
    own = {name: value for name, value in settings.items() if name in defaults_of(ALGORITHMS[algo])}
    return own | ({"workers": 0} if algo in ASYNCHRONOUS else {})


def trained(env, algo, **settings):
    with rl.Trainer(env, algo, **{"eval_episodes": 0, "log_every": 10**6} | settings) as trainer:
        trainer.run_until(trainer.steps)
    return trainer.agent


class TwoSteps(TensorEnv):
    """It sees 0 and then 1, and each step pays 1. The second is terminal, or else cut off on its way to 0."""

    observation_space, max_episode_steps = UNIT, 2

    def __init__(self, ends, action_space):
        self.ends, self.action_space = ends, action_space

    def start(self, count):
        return (mt.zeros(count),)

    def advance(self, state, action):
        return (1 - state[0],), 1.0, (state[0] == 1) & self.ends

    def observe(self, state):
        return state[0][:, None]


@pytest.mark.parametrize(("ends", "values"), [(True, [1.5, 1]), (False, [2, 2])])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_time_limit_is_bootstrapped_and_a_terminal_step_is_not(algo, ends, values):
    settings = {"gamma": 0.5, "hidden": [16], "envs": 4, "random_steps": 100, "batch_size": 32, "rollout": 32}
    settings |= {"critic_lr": 1e-2, "lr": 1e-2, "polyak": 0.5, "temperature": 1e-6, "temperature_lr": 0}
    steps = 6000 if algo in ON_POLICY + ASYNCHRONOUS else 800
    env = TwoSteps(ends, Discrete(2) if algo in DISCRETE else UNIT)
    agent = trained(env, algo, steps=steps, decay_steps=steps, **those_of(algo, **settings))
    inputs = agent.input_normalizer(mt.Tensor([[0.0], [1.0]]))
    value = agent.critic.predict(mt.concat([inputs, mt.zeros((2, 1))], 1) if algo in CONTINUOUS else inputs)
    value = value / agent.return_normalizer.scale + agent.return_normalizer.shift if steps == 6000 else value
    np.testing.assert_allclose(value.mean(axis=1), values, atol=0.08)


class Quiz(TensorEnv):
    """A coin is shown, and the answer for it is paid only one step later."""

    observation_space = Dict(coin=Discrete(2), answered=MultiBinary(1), score=Box(-9, 9, ()))

    def __init__(self, action_space, answers):
        self.action_space, self.answers = action_space, np.array(answers, np.float32).reshape(2, -1)

    def start(self, count):
        return mt.randint(2, size=count), mt.zeros(count, "bool"), mt.zeros(count)

    def advance(self, state, action):
        coin, answered, score = state
        wrong = abs(action.reshape(len(coin), -1) - mt.Tensor(self.answers)[coin]).sum(axis=1)
        return (coin, ~answered, -wrong), mt.where(answered, score, 0), answered

    def observe(self, state):
        return {"coin": state[0], "answered": state[1][:, None], "score": state[2]}


BOX_QUIZ = Box(np.float32([0, -1]), np.float32([2, 3])), [[0.5, 2], [1.5, 0]]
DISCRETE_QUIZ = Discrete(3, start=-1), [1, -1]
OTHER_QUIZZES = (MultiDiscrete([2, 4]), [[0, 3], [1, 1]]), (MultiBinary(3), [[1, 0, 1], [0, 0, 1]])


@pytest.mark.parametrize(
    ("algo", "quiz"),
    [
        *((algo, BOX_QUIZ) for algo in CONTINUOUS + ON_POLICY),
        *((algo, DISCRETE_QUIZ) for algo in DISCRETE + ON_POLICY),
        *((algo, quiz) for algo in ON_POLICY for quiz in OTHER_QUIZZES),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value[0]).__name__,
)
def test_each_agent_learns_a_delayed_answer(algo, quiz):
    settings = {
        "hidden": [32, 32],
        "envs": 16,
        "rollout": 128,
        "epochs": 2,
        "actor_lr": 3e-3,
        "critic_lr": 3e-3,
    }
    settings |= {"lr": 3e-3, "batch_size": 64, "random_steps": 300, "polyak": 0.5, "gamma": 0.8}
    steps = 12_800 if algo in ON_POLICY else 1600
    if algo == "a2c":  # it takes only one gradient step for each rollout
        steps = settings["decay_steps"] = 38_400
    policy = trained(Quiz(*quiz), algo, steps=steps, **those_of(algo, **settings)).policy()
    policy.save("policy")
    actions = [mt.load_policy("policy")({"coin": coin, "answered": [0], "score": 0}) for coin in (0, 1)]
    assert all(map(quiz[0].contains, actions))
    np.testing.assert_allclose(actions, quiz[1], atol=0.3)


class Flips(TensorEnv):
    """Flip bits until they match the goal: with eight, chance alone hardly ever does."""

    observation_space = Dict(achieved_goal=MultiBinary(8), desired_goal=MultiBinary(8))
    action_space, max_episode_steps = Discrete(8), 8

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1) - 1.0

    def start(self, count):
        return tuple(mt.randint(2, size=(2, count, 8)))

    def advance(self, state, action):
        state = (state[0] + (action[:, None] == mt.arange(8))) % 2, state[1]
        return state, self.compute_reward(*state, None), self.success(state)

    def observe(self, state):
        return {"achieved_goal": state[0], "desired_goal": state[1]}

    def success(self, state):
        return (state[0] == state[1]).all(axis=1)


@pytest.mark.parametrize("algo", CONTINUOUS[1:] + DISCRETE)
@pytest.mark.slow
def test_hindsight_works_with_each(algo):
    settings = {"hidden": [64], "lr": 3e-3, "actor_lr": 3e-3, "critic_lr": 3e-3, "gamma": 0.9, "polyak": 0.8}
    settings |= {"envs": 10, "updates_per_step": 0.5, "batch_size": 64, "quantiles": 4, "temperature": 0.05}
    env, steps = (Flips, 8000) if algo in DISCRETE else ("minitensor/PointGoal-v0", 6000)
    run = rl.train(env, algo, steps, eval_every=0, eval_episodes=30, **those_of(algo, **settings))
    assert run.metrics[-1]["eval_success"] >= 0.8


def brief(algo, **more):
    settings = {"steps": 120, "hidden": [8], "random_steps": 20, "batch_size": 8, "batches_per_draw": 7}
    settings |= {"update_every": 10, "rollout": 33, "epochs": 2, "log_every": 25, "eval_episodes": 1}
    settings |= {
        "decay_steps": 100,
        "exploration_steps": 90,
        "quantiles": 3,
        "cg_steps": 2,
        "slices": 3,
        "buffer_size": 70,
    }
    return those_of(algo, **settings | more) | {"algo": algo}


@pytest.mark.parametrize("algo", [algo for algo in list(ALGORITHMS)[1:] if algo not in ASYNCHRONOUS])
def test_pieces_equal_the_whole_with_any_workers(algo):
    env, settings = "CartPole-v1" if algo in [*DISCRETE, "a2c"] else Point, brief(algo, envs=3)
    assert train_in_pieces(env, workers=0, **settings) == 5
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(env, workers=2, **settings).folder))


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("CartPole", "ppo"),
        ("GridWorld", "rainbow"),
        ("PointGoal", "d4pg"),
        ("Pendulum", "sac"),
        ("GridWorld", "impala"),
    ],
)
def test_pieces_equal_the_whole_on_a_built_in_environment(env, algo):
    env, settings = f"minitensor/{env}-v0", brief(algo, envs=3) | {"env.max_episode_steps": 7}
    train_in_pieces(env, **settings)
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(env, **settings).folder))


def test_a_prioritised_run_that_is_made_longer_equals_a_long_one():
    settings = brief("rainbow", buffer_size=10**6, eval_episodes=0)
    rl.train("CartPole-v1", out="longer", **settings | {"steps": 200})
    for out in ("longer", "long"):
        rl.train("CartPole-v1", out=out, **settings | {"steps": 300})
    np.testing.assert_equal(timeless("longer")[1:], timeless("long")[1:])


@pytest.mark.against_numpy
@pytest.mark.parametrize("algo", [algo for algo in ALGORITHMS if algo != "a3c"])  # whose update is A2C's
def test_every_backend_gives_the_references_run(backend, algo):
    tasks = {
        "dqn": "GridWorld",
        "rainbow": "CartPole",
        "ppo": "CartPole",
        "ga3c": "CartPole",
        "td3": "PointGoal",
    }
    env = f"minitensor/{tasks.get(algo, 'Pendulum')}-v0"
    settings = brief(algo, steps=36, envs=6, rollout=18, slices=2, updates_per_step=0.2, eval_episodes=0)
    ours = rl.train(env, backend=backend, **settings)
    reference = rl.train(env, backend="numpy", **settings)
    assert f'backend = "{backend}"' in (ours.folder / "settings.toml").read_text()
    assert 'backend = "numpy"' in (reference.folder / "settings.toml").read_text()
    assert ours.metrics[-1]["updates"] == reference.metrics[-1]["updates"] > 0
    for name, value in reference.metrics[-1].items():
        if name.endswith("_loss"):
            assert ours.metrics[-1][name] == pytest.approx(value, abs=2e-4, rel=1e-3), name

    # The checkpoint adds the critics, the targets and the optimisers' moments.
    for file, prefix in [("policy.safetensors", ""), ("checkpoint.safetensors", "agent.")]:
        expected = mt.load(reference.folder / file)
        found = mt.load(ours.folder / file)
        names = [name for name in expected if name.startswith(prefix)]
        assert names
        for name in names:
            np.testing.assert_allclose(found[name], expected[name], atol=2e-4, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("observations", "actions", "agent"),
    [
        (UNIT, UNIT, rl.TQC),
        (UNIT, Discrete(2), rl.PPO),
        (goal_space(1), UNIT, rl.DDPG),
        (goal_space(1), Discrete(2), rl.DQN),
        (goal_space(1), MultiBinary(2), rl.PPO),
    ],
)
def test_the_spaces_choose_an_agent(observations, actions, agent):
    assert agent_for(observations, actions)[0] is agent


def test_the_run_says_which_agent_it_chose(capsys):
    rl.train("FrozenLake-v1", steps=40, rollout=20, progress=True)
    assert "ppo was chosen for Discrete actions" in capsys.readouterr().out


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_subclass_sees_every_step_and_changes_nothing(algo):
    class Watching(ALGORITHMS[algo]):
        def act(self, observation, explore=True):
            return super().act(observation, explore)

        def observe(self, *step):
            rewards.append(step[2])
            super().observe(*step)

    rewards, settings = [], brief(algo, envs=3, workers=0)
    policies = [rl.train(Target, **settings | {"algo": kind}).policy for kind in (algo, Watching)]
    assert len(rewards) == 120
    np.testing.assert_allclose(policies[0]([0.5]), policies[1]([0.5]), atol=1e-5)


def test_an_on_policy_agent_in_a_loop_of_ones_own():
    agent = rl.PPO(UNIT, UNIT, rollout=65, batch_size=64, initial_std=5.0, seed=0)
    for step in range(65):
        assert agent.update() == {}
        agent.observe([step / 65], agent.act([step / 65]), 1.0, [0], step % 9 == 0)
    assert abs(agent.rollout_steps["action"]).max() > 2  # the draws, and not what was left of them
    with pytest.raises(RuntimeError, match=r"rollout of 65 steps is full: call update\(\)"):
        agent.observe([0], [0], 1.0, [0], False)
    assert set(agent.update()) == {"critic_loss", "actor_loss", "entropy"}
    assert all(np.isfinite(values).all() for values in agent.state_dict().values())


def test_advantages_follow_each_copy_when_copies_miss_turns():
    class Countdown(gymnasium.Env):
        observation_space, action_space = Box(0, 9, (1,)), UNIT

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.left = self.np_random.integers(1, 5)
            return np.float32([self.left]), {}

        def step(self, action):
            self.left -= 1
            return np.float32([self.left]), 1.0, bool(self.left == 0), False, {}

    class Watched(rl.REINFORCE):
        def learn(self, batch):
            steps_left[...] = batch.observation
            targets[...] = batch.target
            return super().learn(batch)

    steps_left, targets = mt.zeros((2, 90, 1))
    env = VectorWrapper(SyncVectorEnv([Countdown] * 3))
    agent = trained(env, Watched, steps=90, rollout=90, gamma=0.5, normalize_inputs=False)
    returns = (targets / agent.return_normalizer.scale + agent.return_normalizer.shift).numpy()
    exact = np.isclose(returns, 2 - 2 * 0.5 ** steps_left.numpy(), atol=1e-4)
    assert exact.sum() >= 90 - 3 * 3  # all but the unfinished episodes


def test_a_subclass_may_end_episodes_early():
    class Shortsighted(rl.A2C):
        def observe(self, *step):
            super().observe(*step[:4], True)

        def update(self):
            losses = super().update()
            means.append(self.return_normalizer.mean.item())
            return losses

    means = []
    rl.train("CartPole-v1", Shortsighted, 64, envs=2, rollout=32, workers=0, eval_episodes=0)
    assert means == pytest.approx([1, 1])


@pytest.mark.slow
def test_dqn_learns_the_mean_of_a_rare_large_reward():
    agent = rl.DQN(UNIT, Discrete(2), hidden=[], lr=0.1, max_grad_norm=100, batch_size=256)
    for action, reward in [(0, 5), (1, 100), *[(1, 0)] * 4]:
        agent.observe([0], action, reward, [0], True)
    agent.update(1500)
    np.testing.assert_allclose(agent.critic[0].bias, [5, 20], atol=1.5)


def test_a_policy_fits_only_its_own_categories():
    with pytest.raises(
        ValueError, match=r"observation in 0\.\.24, but this environment has observation in 0\.\.15"
    ):
        check_fits(rl.PPO(Discrete(25), UNIT).policy(), Discrete(16), UNIT)


def test_a_run_that_outlasts_the_presets_decay_warns():
    with pytest.warns(UserWarning, match="fall to 2% by step 100,000 of 1,000,000"):
        rl.train("minitensor/GridWorld-v0", steps=10**6, callback=lambda row: True)


def test_learning_rates_decay_with_the_steps():
    agent, rates = rl.SAC(UNIT, UNIT, hidden=[], batch_size=1, decay_steps=4, actor_lr=1.0), []
    for _ in range(5):
        agent.observe([0], [0], 0, [0], False)
        agent.update()
        rates.append(agent.actor_optimizer.lr)
    assert rates == [0.75, 0.5, 0.25, 0.02, 0.02]


def test_trpo_keeps_within_its_trust_region():
    rows = rl.train(
        "minitensor/CartPole-v0", "trpo", 4000, envs=10, rollout=500, max_kl=0.02, log_every=500
    ).metrics
    assert all(0.004 < row["kl"] <= 0.02 for row in rows)


def test_networks_that_cannot_work_are_refused():
    class Custom(mt.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = mt.Linear(1, 1)
    with pytest.raises(ValueError, match="two critics, so critic must be a function"):
        rl.SAC(UNIT, UNIT, critic=mt.Linear(2, 1))
    with pytest.raises(ValueError, match="must not share layers"):
        rl.PPO(UNIT, UNIT, actor=shared, critic=shared)
    with pytest.raises(TypeError, match="built-in layers, and Custom is not one"):
        rl.TRPO(UNIT, UNIT, actor=Custom)
    with pytest.raises(ValueError, match="set both to false"):
        rl.Rainbow(UNIT, Discrete(2), critic=mt.Linear)
