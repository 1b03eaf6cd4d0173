"""Our side of each benchmark, on the current backend."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from timing import Work, repeated

import minitensor as mt

OBSERVATION, ACTION, BATCHES = 28, 4, 50
FIELDS = ("observation", "action", "reward", "next_observation", "discount")
ONE_OBSERVATION = np.ones((1, OBSERVATION), np.float32)
# All the arithmetic of learning, with too small a step to change which activations are zero.
STANDING_STILL = {"actor_lr": 1e-9, "critic_lr": 1e-9, "target_every": 1, "polyak": 0.995}


class Box:
    """All that an agent needs of a space, since a GPU machine may have no Gymnasium."""

    def __init__(self, width: int) -> None:
        self.shape, self.dtype = (width,), np.dtype(np.float32)
        self.low, self.high = -np.ones(width), np.ones(width)


def filled_agent(
    hidden: int,
    batch: int,
    transitions: int = 10_000,
    layers: int = 3,
    kind: Any = mt.rl.DDPG,
    **settings: Any,
) -> Any:
    settings |= {"hidden": [hidden] * layers, "batch_size": batch, **STANDING_STILL}
    agent = kind(Box(OBSERVATION), Box(ACTION), seed=0, **settings)
    random = np.random.default_rng(0)
    for state, following in itertools.pairwise(random.normal(size=(transitions + 1, OBSERVATION))):
        agent.observe(state, random.uniform(-1, 1, ACTION), -float(state[0] > 0), following, False)
    return agent


def ready_batches(agent: mt.rl.OffPolicyAgent) -> list[mt.Tensor]:
    """The FIELDS of an update, normalised, each (BATCHES, batch, width)."""
    agent.update()  # so that it knows the statistics of the inputs and the range of the rewards
    size = agent.settings.batch_size
    sample = agent.replay.sample(BATCHES * size, agent.settings.gamma)
    observation = agent.input_normalizer(sample.steps["observation"])
    next_observation = agent.input_normalizer(sample.steps["next_observation"])
    parts = observation, sample.action, sample.reward, next_observation, sample.discount
    return [part.copy().reshape(BATCHES, size, -1) for part in parts]


def agent_update(
    agent: mt.rl.OffPolicyAgent, batches: list[mt.Tensor], losses: mt.Tensor | None = None
) -> Work:
    """The agent's own update, without the sampling. It keeps its two latest losses in `losses`."""
    turn = mt.zeros((), "int64")
    losses = mt.zeros(2) if losses is None else losses

    @mt.capture
    def update() -> None:
        fields = {name: part[turn] for name, part in zip(FIELDS, batches, strict=True)}
        latest = agent.learn(mt.rl.Batch(**fields, weight=1.0, actor_is_due=True))
        losses[...] = mt.stack([latest["critic_loss"], latest["actor_loss"]])
        agent.move_targets()
        turn[...] = (turn + 1) % BATCHES

    return update.repeat


ddpg_update = agent_update  # a job has the same name here as among the peers


def add3_network(hidden: int) -> mt.Sequential:
    mt.seed(0)
    return mt.MLP([3, hidden, hidden, hidden, 1])


def add3_step(net: mt.Sequential) -> Work:
    """SGD on one fresh example of 2(a + b + c)."""
    loss, optimizer = mt.MSELoss(), mt.optim.SGD(net.parameters())

    @mt.capture
    def step() -> None:
        x = mt.rand(1, 3)
        loss(net(x), 2 * x.sum(axis=1, keepdims=True))
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()

    return step.repeat


def policy_network(hidden: int) -> mt.Sequential:
    mt.seed(0)
    return mt.MLP([OBSERVATION, hidden, hidden, hidden, ACTION], "relu", "tanh")


def one_action(net: mt.Sequential) -> Work:
    """From a NumPy observation to a NumPy action."""
    policy = mt.capture(net.predict)
    return repeated(lambda: policy(ONE_OBSERVATION).numpy())


def chain(x: Any, y: Any, library: Any = mt) -> Any:
    """Twelve elementwise ops, as in a user's own layer or loss. `library` may be torch or jax.numpy."""
    z = library.tanh(1.5 * x + y)
    return library.where(z > 0, z * x, 0.1 * library.exp(-abs(y))) - x * y


def chain_call(x: np.ndarray, y: np.ndarray) -> Work:
    """Each call takes two tensors, and gives a new one."""
    captured = mt.capture(chain)
    tensors = mt.Tensor(x), mt.Tensor(y)
    return repeated(lambda: captured(*tensors))


def nature_cnn(hidden: int, nn: Any = mt, **first_options: Any) -> Any:
    """DQN's network (Mnih et al., 2015) where `hidden` is 256, and in proportion. `nn` may be `torch.nn`."""
    narrow = max(hidden // 8, 1)
    wide = 2 * narrow
    return nn.Sequential(
        *(nn.Conv2d(4, narrow, 8, stride=4, **first_options), nn.ReLU()),
        *(nn.Conv2d(narrow, wide, 4, stride=2), nn.ReLU()),
        *(nn.Conv2d(wide, wide, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(wide * 7 * 7, 2 * hidden), nn.ReLU(), nn.Linear(2 * hidden, ACTION)),
    )


def _adam_step(net: mt.Layer, x: mt.Tensor, target: mt.Tensor) -> Work:
    loss = mt.MSELoss()
    optimizer = mt.optim.Adam(net.parameters())

    @mt.capture
    def step() -> None:
        loss(net(x), target)
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()

    return step.repeat


def conv_step(hidden: int, frames: mt.Tensor, targets: mt.Tensor) -> Work:
    return _adam_step(nature_cnn(hidden, input_scale=1 / 255), frames, targets)


def lstm_step(sequences: mt.Tensor, targets: mt.Tensor) -> Work:
    width = sequences.shape[-1]
    return _adam_step(mt.LSTM(width, width, returns="output"), sequences, targets)
