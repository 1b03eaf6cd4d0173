"""Each agent's whole loss, written again from its paper in NumPy, against finite differences."""

import copy

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.gradcheck import finite_differences
from minitensor.nn.distributions import SquashedSample
from minitensor.rl.algorithms.policy_gradient import distribution
from minitensor.rl.algorithms.trpo import conjugate_gradients
from minitensor.rl.losses import v_trace
from minitensor.rl.weights import FlatWeights
from minitensor.tensor import COPY_FLOATS_AS
from tests.plain_spaces import Box, Discrete, MultiDiscrete

STATES, BOX, ROWS = Box(-9, 9, 3), Box(-1, 1, 2), 6
ACTION_SPACES = pytest.mark.parametrize("actions", [BOX, Discrete(3), MultiDiscrete([2, 3])], ids=type)


def precise(kind, actions, **settings):
    """An agent in float64, with weights well away from their start."""
    if "rollout" not in kind.settings_type.names():
        settings |= {"replay": rl.Replay(STATES, actions, capacity=1), "batches_per_draw": 1}
    agent = kind(STATES, actions, hidden=[4, 3], **{"activation": "tanh"} | settings)
    agent = copy.deepcopy(agent, {COPY_FLOATS_AS: np.dtype("float64")})
    for part in vars(agent).values():
        for parameter in part.parameters() if isinstance(part, mt.Layer) else ():
            parameter[...] = 0.7 * mt.randn(parameter.shape)
    return agent


def draw(*shape):
    return mt.randn(*shape, dtype="float64")


def transitions(agent):
    return rl.Batch(
        action=agent.actions.at_random(ROWS).astype("float64"),
        observation=draw(ROWS, 3),
        reward=draw(ROWS, 1),
        next_observation=draw(ROWS, 3),
        discount=abs(draw(ROWS, 1)),
        weight=abs(draw(ROWS, 1)),
        actor_is_due=True,
    )


def of(network, *inputs):
    return network.predict(mt.Tensor(np.hstack(inputs), "float64")).numpy()


def check(network, backward, loss, others=()):
    """Every evaluation starts from the same seed, and so meets the same noise."""

    def seeded(function=loss):
        mt.seed(1)
        return function()

    expected = [finite_differences(seeded, parameter) for parameter in network.parameters()]
    for form in (backward, mt.capture(backward)):
        for part in (network, *others):
            part.zero_grad()
        assert seeded(form).item() == pytest.approx(seeded())
        assert not any(parameter.grad.any() for other in others for parameter in other.parameters())
        for parameter, gradient in zip(network.parameters(), expected, strict=True):
            np.testing.assert_allclose(parameter.grad, gradient, atol=1e-6)


def pinball(predicted, target, weight):
    gap = target[:, None, :] - predicted[:, :, None]
    tau = ((np.arange(predicted.shape[1]) + 0.5) / predicted.shape[1])[:, None]
    huber = np.where(abs(gap) < 1, gap**2 / 2, abs(gap) - 0.5)
    return (weight.numpy()[:, 0] * (abs(tau - (gap < 0)) * huber).mean(axis=2).sum(axis=1)).mean()


def twin_loss(critic, batch, target):
    errors = (of(q, batch.observation, batch.action) - target for q in (critic.first, critic.second))
    return sum((batch.weight.numpy() * error**2).mean() for error in errors)


def test_td3():
    agent = precise(
        rl.TD3, BOX, clip_targets=False, scale_rewards=False, action_penalty=0.3, target_noise=0.6
    )
    batch = transitions(agent)

    def critic_loss():
        noise = np.clip(0.6 * draw(ROWS, 2).numpy(), -0.5, 0.5)
        action = np.clip(np.tanh(of(agent.target_actor, batch.next_observation)) + noise, -1, 1)
        values = [
            of(q, batch.next_observation, action)
            for q in (agent.target_critic.first, agent.target_critic.second)
        ]
        return twin_loss(
            agent.critic, batch, batch.reward.numpy() + batch.discount.numpy() * np.minimum(*values)
        )

    def actor_loss():
        action = np.tanh(of(agent.actor, batch.observation))
        return 0.3 * (action**2).mean() - of(agent.critic.first, batch.observation, action).mean()

    check(agent.critic, lambda: agent.critic_gradient(batch, agent.critic_target(batch))[0], critic_loss)
    check(agent.actor, lambda: agent.actor_gradient(batch), actor_loss, [agent.critic])


def test_d4pg():
    agent = precise(rl.D4PG, BOX, clip_targets=False, scale_rewards=False, action_penalty=0.0, quantiles=4)
    batch = transitions(agent)
    following = of(
        agent.target_critic, batch.next_observation, np.tanh(of(agent.target_actor, batch.next_observation))
    )
    target = batch.reward.numpy() + batch.discount.numpy() * following
    check(
        agent.critic,
        lambda: agent.critic_gradient(batch, agent.critic_target(batch))[0],
        lambda: pinball(of(agent.critic, batch.observation, batch.action), target, batch.weight),
    )
    check(
        agent.actor,
        lambda: agent.actor_gradient(batch),
        lambda: -of(agent.critic, batch.observation, np.tanh(of(agent.actor, batch.observation))).mean(),
        [agent.critic],
    )


def test_sac():
    agent, alpha = precise(rl.SAC, BOX), mt.Tensor(0.4, "float64")
    agent.actor[-1].bias[3] = 30  # so that this log deviation is clipped
    batch = transitions(agent)

    def soft_value(critic, inputs):
        mean, log_std = np.hsplit(of(agent.actor, inputs), 2)
        std = np.exp(np.minimum(log_std, 2))
        u = mean + std * draw(ROWS, 2).numpy()
        density = np.exp(-0.5 * ((u - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi)) * np.cosh(u) ** 2
        values = [of(q, inputs, np.tanh(u)) for q in (critic.first, critic.second)]
        return np.minimum(*values) - 0.4 * np.log(density).sum(axis=1, keepdims=True)

    def critic_loss():
        following = soft_value(agent.target_critic, batch.next_observation)
        return twin_loss(agent.critic, batch, batch.reward.numpy() + batch.discount.numpy() * following)

    check(agent.critic, lambda: agent.critic_gradient(batch, alpha)[0], critic_loss, [agent.actor])
    check(
        agent.actor,
        lambda: agent.actor_gradient(batch, alpha)[0],
        lambda: -soft_value(agent.critic, batch.observation).mean(),
        [agent.critic],
    )


def test_tqc():
    agent = precise(rl.TQC, BOX, critics=3, quantiles=4, dropped_quantiles=2)
    alpha = mt.Tensor(0.4, "float64")
    batch = transitions(agent)

    def soft_quantiles(critic, inputs):
        drawn = SquashedSample(agent.actor.predict(inputs), draw(ROWS, 2))
        return of(critic, inputs, drawn.action) - 0.4 * drawn.log_prob.numpy()

    def critic_loss():
        kept = np.sort(soft_quantiles(agent.target_critic, batch.next_observation))[:, :6]
        target = batch.reward.numpy() + batch.discount.numpy() * kept
        predicted = (of(q, batch.observation, batch.action) for q in agent.critic.members)
        return sum(pinball(quantiles, target, batch.weight) for quantiles in predicted)

    check(agent.critic, lambda: agent.critic_gradient(batch, alpha)[0], critic_loss, [agent.actor])
    check(
        agent.actor,
        lambda: agent.actor_gradient(batch, alpha)[0],
        lambda: -soft_quantiles(agent.critic, batch.observation).mean(),
        [agent.critic],
    )


@pytest.mark.parametrize("target", [-3.0, 3.0])
def test_the_temperatures_gradient(target):
    agent = precise(rl.SAC, BOX, target_entropy=target)
    before, entropy = agent.log_temperature.item(), agent.learn(transitions(agent))["entropy"].item()
    assert agent.state_dict()["temperature_optimizer.0.exp_avg"] == pytest.approx(
        0.1 * (entropy - 2 * target)
    )
    assert (agent.log_temperature.item() > before) == (target > 0)


def test_a_saturated_tanh(backend, mode):
    def both(output):
        drawn = SquashedSample(output, mt.zeros((1, 1)))
        return drawn.log_prob, drawn.gradient(mt.ones((1, 1)), mt.ones((1, 1)))

    log_prob, gradient = mode(both)(mt.Tensor([[20.0, 0.0]]))
    assert (log_prob.item(), *gradient[0].tolist()) == pytest.approx((37.69, 2, -1), abs=0.01)


@pytest.mark.parametrize(
    "options", ["", "double", "dueling", "noisy", "distributional", "double dueling noisy distributional"]
)
def test_dqn(options):
    flags = {name: name in options for name in ("double", "dueling", "noisy", "distributional")}
    agent = precise(rl.DQN, Discrete(3), quantiles=4, huber="double" in options, **flags)
    batch, rows = transitions(agent), np.arange(ROWS)
    noiseless = agent.critic.copy()
    for name, parameter in noiseless.named_parameters():
        parameter *= "spread" not in name
    online_ranks = of(noiseless, batch.next_observation).reshape(ROWS, -1, 3)

    def loss():
        following = of(agent.target_critic, batch.next_observation).reshape(ROWS, -1, 3)
        best = (online_ranks if flags["double"] else following).mean(axis=1).argmax(axis=1)
        target = batch.reward.numpy() + batch.discount.numpy() * following[rows, :, best]
        values = of(agent.critic, batch.observation).reshape(ROWS, -1, 3)
        values = values[rows, :, batch.action.numpy()[:, 0].astype(int)]
        if flags["double"] or flags["distributional"]:
            return pinball(values, target, batch.weight)
        return (batch.weight.numpy() * (values - target) ** 2).mean() / 4

    check(agent.critic, lambda: agent.critic_gradient(batch, agent.critic_target(batch))[0], loss)


def densities(agent, inputs):
    """A Gaussian's means and deviations, or each element's probabilities."""
    output = of(agent.actor, inputs)
    if agent.actions.space == "Box":
        return output[:, :2], np.exp(output[:, 2:])
    scores = output.reshape(ROWS, agent.actions.width, -1)
    weights = [np.exp(scores[:, at, :count]) for at, count in enumerate(agent.actions.counts)]
    return [weight / weight.sum(axis=1, keepdims=True) for weight in weights]


def log_prob_and_entropy(agent, inputs, action):
    parts, action = densities(agent, inputs), action.numpy()
    if agent.actions.space == "Box":
        mean, std = parts
        log_prob = -0.5 * ((action - mean) / std) ** 2 - np.log(std * np.sqrt(2 * np.pi))
        return log_prob.sum(axis=1), np.log(std * np.sqrt(2 * np.pi * np.e)).sum(axis=1)
    chosen = [p[np.arange(ROWS), action[:, at].astype(int)] for at, p in enumerate(parts)]
    return np.log(chosen).sum(axis=0), -sum((p * np.log(p)).sum(axis=1) for p in parts)


@ACTION_SPACES
@pytest.mark.parametrize("kind", [rl.REINFORCE, rl.A2C, rl.PPO, rl.TRPO])
def test_the_on_policy_agents(kind, actions):
    agent = precise(kind, actions, entropy_bonus=0.3, rollout=ROWS)
    batch = transitions(agent)
    inputs, action = batch.observation, batch.action
    old = log_prob_and_entropy(agent, inputs, action)[0] + [0.5, -0.5, 0.5, -0.5, 0.1, -0.1]
    advantage = np.array([1, 2, -1, -2, 3, -3.0])  # with those ratios, every branch of PPO's clip
    batch = batch.replace(
        log_prob=mt.Tensor(old[:, None], "float64"),
        advantage=mt.Tensor(advantage[:, None], "float64"),
        target=draw(ROWS, 1),
    )

    def actor_loss():
        log_prob, entropy = log_prob_and_entropy(agent, inputs, action)
        ratio = np.exp(log_prob - old)
        clipped = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        objective = {rl.PPO: clipped, rl.TRPO: ratio * advantage}.get(kind, log_prob * advantage)
        return -objective.mean() - 0.3 * entropy.mean()

    check(agent.actor, lambda: agent.actor_gradient(batch)["actor_loss"], actor_loss)
    check(
        agent.critic,
        lambda: agent.critic_gradient(batch)["critic_loss"],
        lambda: ((of(agent.critic, inputs) - batch.target.numpy()) ** 2).mean(),
    )


@ACTION_SPACES
@pytest.mark.parametrize("options", [{}, {"activation": "relu", "layer_norm": True}])
def test_fisher_vector_products_are_the_hessian_of_the_kl(mode, actions, options):
    agent = precise(rl.TRPO, actions, damping=0.0, rollout=ROWS, **options)
    inputs = draw(ROWS, 3)
    weights = FlatWeights(agent.actor.parameters(), agent.own_backend, "float64")
    start = weights.pack().copy()
    vector = draw(start.size)

    def policy():
        return distribution(agent.actions, agent.actor(inputs))

    old = densities(agent, inputs)
    old_policy = policy()

    def kl(move):
        weights.unpack(start + move)
        new = densities(agent, inputs)
        if actions is not BOX:
            return sum((p * np.log(p / q)).sum() for p, q in zip(old, new, strict=True)) / ROWS
        spread = (old[1] ** 2 + (old[0] - new[0]) ** 2) / (2 * new[1] ** 2)
        return (np.log(new[1] / old[1]) + spread - 0.5).sum() / ROWS

    product = mode(lambda: agent.fisher_product(inputs, policy(), vector))()
    for other in 1e-5 * draw(5, start.size):
        step = 1e-5 * vector
        mixed = (kl(other + step) - kl(other - step) - kl(step - other) + kl(-other - step)) / 4e-10
        assert (1e5 * other * product).sum().item() == pytest.approx(mixed, rel=1e-3, abs=1e-4)
    expected = kl(0.1 * vector)
    assert policy().divergence_from(old_policy).mean().item() == pytest.approx(expected)


def test_conjugate_gradients_solve_a_system():
    root, b = draw(5, 5), draw(5)
    matrix = root @ root.T + np.eye(5)
    np.testing.assert_allclose(
        conjugate_gradients(matrix.__matmul__, b, 8), np.linalg.solve(matrix, b), atol=1e-8
    )


@pytest.mark.parametrize("steps", [1, 2, 7, 64, 65])
def test_advantages_equal_the_plain_recursion(mode, steps):
    errors, goes_on = draw(steps, 1), mt.rand(steps, 1) < 0.9
    expected = errors.numpy()
    for t in reversed(range(steps - 1)):
        expected[t] += 0.8 * goes_on[t].item() * expected[t + 1]
    np.testing.assert_allclose(mode(lambda: rl.gae(errors, goes_on, 0.8, steps))(), expected, atol=1e-12)


@pytest.mark.parametrize(("rho_clip", "trace_clip", "decay"), [(1, 1, 1), (2, 0.8, 0.9)])
def test_v_trace_equals_the_papers_definition(mode, rho_clip, trace_clip, decay):
    random, gamma, steps = np.random.default_rng(0), 0.9, 40
    values, following, rewards, log_ratios = random.normal(size=(4, steps))
    goes_on, ratios = np.append(random.random(steps - 1) < 0.85, False), np.exp(log_ratios)
    following[goes_on] = values[1:][goes_on[:-1]]
    rho, c = np.minimum(rho_clip, ratios), decay * np.minimum(trace_clip, ratios)
    errors = rewards + gamma * following - values

    def v(s):
        end = s + np.argmin(goes_on[s:])
        return values[s] + sum(
            gamma ** (t - s) * c[s:t].prod() * rho[t] * errors[t] for t in range(s, end + 1)
        )

    q = [rewards[s] + gamma * (v(s + 1) if goes_on[s] else following[s]) for s in range(steps)]
    columns = (mt.Tensor(part[:, None], "float64") for part in (errors, goes_on, ratios))
    found = mode(lambda *parts: v_trace(*parts, gamma, decay, rho_clip, trace_clip, steps))(*columns)
    np.testing.assert_allclose(values + found[0].numpy().ravel(), list(map(v, range(steps))))
    np.testing.assert_allclose(found[1].numpy().ravel(), rho * (q - values))


def test_v_trace_stops_at_a_time_limit_and_weighs_by_the_policy_that_acted():
    """V is the state: 1 in one episode, and 100 in the next. γ is nearly 1."""

    class Watched(rl.IMPALA):
        def learn(self, batch):
            advantage[...] = batch.advantage
            return {}

    advantage = mt.zeros((4, 1))
    critic, unit = mt.Linear(1, 1), Box(-999, 999, 1)
    critic.weight[...], critic.bias[...] = 1, 0
    agent = Watched(unit, Discrete(2), critic=critic, rollout=4, gamma=1 - 1e-9, normalize_inputs=False)
    agent.is_lagged = True
    agent.return_normalizer.count[...] = 10**12
    agent.return_normalizer.variance[...] = 1
    for state, reward, truncated in [(1, 0, False), (1, 0, True), (100, 0, False), (100, 8, False)]:
        agent.observe([state], 0, reward, [state], False, truncated)
    agent.rollout_steps["log_prob"] = np.log([[0.5], [0.5], [0.5], [1.0]])
    agent.actor[-1].weight[...] = 0  # the present policy is undecided
    agent.update()
    np.testing.assert_allclose(advantage.numpy().ravel(), [0, 0, 4, 4], atol=1e-3)


def test_ga3cs_padded_logarithm():
    agent = precise(rl.GA3C, Discrete(3), log_epsilon=0.1, entropy_bonus=0)
    batch = transitions(agent).replace(advantage=draw(ROWS, 1))

    def loss():
        scores = np.exp(of(agent.actor, batch.observation))
        taken = np.take_along_axis(scores, batch.action.numpy().astype(int), 1) / scores.sum(1, keepdims=True)
        return -np.mean(batch.advantage.numpy() * np.log(taken + 0.1))

    check(agent.actor, lambda: agent.actor_gradient(batch)["actor_loss"], loss)


@pytest.mark.parametrize(
    ("kind", "q_filter"), [(rl.DDPG, True), (rl.DDPG, False), (rl.TD3, True), (rl.D4PG, True)]
)
def test_the_cloning_loss(kind, q_filter):
    class Shown(kind):
        has_demonstrations = True

    agent = precise(Shown, BOX, q_filter=q_filter, cloning_weight=0.7, action_penalty=0, batch_size=ROWS)
    agent.own_rows = 1
    batch = transitions(agent)
    inputs, shown = batch.observation, batch.action
    judge = agent.actors_critic()
    nudge = mt.Tensor([[0.1, 0.1], [-0.1, -0.1]])  # one way the value rises, and the other it falls
    inputs[2] = inputs[1]
    shown[1:3] = mt.tanh(agent.actor.predict(inputs[1:3])) + nudge

    def parts():
        action = np.tanh(of(agent.actor, inputs))
        return action, of(judge, inputs, action).mean(axis=1), of(judge, inputs, shown).mean(axis=1)

    def loss():
        action, q, q_shown = parts()
        distances = ((action - shown.numpy()) ** 2).sum(axis=1) * ((q_shown > q) | (not q_filter))
        return -q.mean() + 0.7 * distances[1:].mean()

    _, q, q_shown = parts()
    assert 0 < (q_shown > q)[1:].sum() < ROWS - 1
    check(agent.actor, lambda: agent.actor_gradient(batch), loss, [agent.critic])


@ACTION_SPACES
def test_behaviour_cloning(actions):
    agent = copy.deepcopy(
        rl.BC(STATES, actions, hidden=[4], activation="tanh"), {COPY_FLOATS_AS: np.dtype("float64")}
    )
    batch = transitions(agent)
    inputs, action = batch.observation, batch.action

    def loss():
        if actions is BOX:
            return ((of(agent.actor, inputs) - action.numpy()) ** 2).mean()
        return -log_prob_and_entropy(agent, inputs, action)[0].mean()

    check(agent.actor, lambda: agent.actor_gradient(batch), loss)
