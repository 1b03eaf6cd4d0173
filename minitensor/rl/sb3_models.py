"""A trained Stable-Baselines3 model as a `Policy`. Neither that library nor PyTorch is imported."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from minitensor import trees
from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.nn.activations import ACTIVATION_NAMES
from minitensor.policy.policy import Networks, Policy
from minitensor.rl.agent import Agent
from minitensor.rl.algorithms.ddpg import DDPG
from minitensor.rl.algorithms.dqn import DQN
from minitensor.rl.algorithms.ppo import PPO
from minitensor.rl.algorithms.sac import SAC
from minitensor.rl.algorithms.td3 import TD3
from minitensor.rl.replay.ring import Replay
from minitensor.spaces.actions import Actions, BoxActions, ChoiceActions
from minitensor.spaces.observations import Observations, is_a

Weights = tuple[Array, Array]  # a Linear's weight (outputs, inputs), and its bias
_TRIALS = 200  # random observations on which the two policies must agree
_ACTIVATIONS = {name.replace("_", ""): name for name in ACTIVATION_NAMES}


def from_sb3(model: Any, normalizer: Any = None) -> Policy:
    """The deterministic policy of a Stable-Baselines3 model, to call, save, export or give to `init`.

    It takes PPO, A2C, TRPO, MaskablePPO, SAC, TQC, TD3, DDPG and DQN, with an MLP. `normalizer` is the
    `VecNormalize` that it was trained with; by default, the model's own. Its statistics join the policy.
    """
    if not is_a(model, "BaseAlgorithm"):
        raise TypeError(f"from_sb3 takes a Stable-Baselines3 model, such as PPO.load(path); got {model!r}")
    normalizer = normalizer or model.get_vec_normalize_env()
    if normalizer is not None and not normalizer.norm_obs:
        normalizer = None
    agent_class, modules = _acting_modules(model)
    layers = [_weights_of(module) for module in modules if is_a(module, "Linear")]
    settings = {
        "hidden": [len(bias) for _, bias in layers[:-1]],
        "activation": _activation(modules),
        "images": "off",
        "masks": "on" if is_a(model, "MaskablePPO") else "off",
        "normalize_inputs": normalizer is not None,
        **({"input_clip": normalizer.clip_obs} if normalizer else {}),
    }

    spaces = (model.observation_space, model.action_space)
    with selection.using(selection.named("numpy")):
        buffer = [Replay(*spaces, capacity=1, images="off")] if agent_class.has_replay else []
        agent = agent_class(*spaces, *buffer, seed=0, **settings)
        layout = agent.schema.observations
        layers[0] = (_for_our_inputs(layers[0][0], layout, model.observation_space), layers[0][1])
        if agent_class is PPO:
            layers[-1] = _for_our_outputs(layers[-1], agent.actions)
        elif agent_class is SAC:
            layers[-1] = _with_log_stds(layers[-1], model.policy.actor)
        part = "critic" if agent_class is DQN else "actor"
        values = [array for layer in layers for array in layer] + _log_std(model.policy, agent)
        for parameter, array in zip(getattr(agent, part).parameters(), values, strict=True):
            parameter[...] = array
        if normalizer:
            _take_statistics(agent, normalizer)
        policy = agent.policy()

    _check_agreement(policy, model, normalizer)
    arrays = {
        name: array for name, array in agent.state_dict().items() if name.startswith((f"{part}.", "input."))
    }
    described = {"observations": layout.describe(), "actions": agent.actions.describe()}
    policy.networks = Networks(
        {"algo": agent_class.__name__.lower(), **dataclasses.asdict(agent.settings)}, described, arrays
    )
    return policy


def _acting_modules(model: Any) -> tuple[type[Agent], list[Any]]:
    """Our agent that acts in the same way, and the modules from the observation to the last Linear."""
    policy = model.policy
    if hasattr(policy, "lstm_actor") or not all(map(_is_flat, policy.modules())):
        raise ValueError("from_sb3 takes an MLP that sees the flattened observation, and no CNN or LSTM")
    if hasattr(policy, "mlp_extractor"):
        return PPO, [*policy.mlp_extractor.policy_net, policy.action_net]
    if hasattr(policy, "q_net"):
        return DQN, list(policy.q_net.q_net)
    if not hasattr(policy, "actor") or is_a(model, "CrossQ"):
        raise ValueError(f"from_sb3 does not know {type(model).__name__}")
    actor = policy.actor
    if hasattr(actor, "latent_pi"):
        return SAC, [*actor.latent_pi, actor.mu if is_a(actor.mu, "Linear") else actor.mu[0]]
    return DDPG if is_a(model, "DDPG") else TD3, list(actor.mu)[:-1]  # the last is the tanh


def _is_flat(module: Any) -> bool:
    return not is_a(module, "BaseFeaturesExtractor") or not list(module.parameters())


def _numpy(parameter: Any) -> Array:
    return np.array(parameter.detach().cpu().numpy(), np.float64)


def _weights_of(linear: Any) -> Weights:
    return _numpy(linear.weight), _numpy(linear.bias)


def _activation(modules: Iterable[Any]) -> str:
    names = {type(module).__name__ for module in modules} - {"Linear"} or {"ReLU"}
    if len(names) > 1 or min(names).lower() not in _ACTIVATIONS:
        raise ValueError(
            f"from_sb3 takes one of the activations {', '.join(ACTIVATION_NAMES)}; got {sorted(names)}"
        )
    return _ACTIVATIONS[min(names).lower()]


def _for_our_inputs(weight: Array, layout: Observations, space: Any) -> Array:
    """Its columns follow the space's keys. Ours end with the desired goal, and then desired − achieved."""
    if not layout.goal_width:
        return weight
    widths = [Observations.of(part).width for part in space.values()]
    columns = dict(zip(space.keys(), np.split(weight, np.cumsum(widths)[:-1], axis=1), strict=True))
    desired = columns.pop("desired_goal")
    achieved = columns.pop("achieved_goal")
    return np.concatenate([*columns.values(), desired + achieved, -achieved], axis=1)


def _for_our_outputs(layer: Weights, actions: Actions) -> Weights:
    """An on-policy model gives actions in the space's own units, and one logit for a binary choice."""
    rows = np.column_stack(layer)  # each output's weights, and then its bias
    if isinstance(actions, BoxActions):
        rows[:, -1] -= ((actions.high + actions.low) / 2).ravel()
        rows /= _reach(actions)[:, None]
    elif isinstance(actions, ChoiceActions):
        padded = np.zeros((actions.width, actions.most, rows.shape[1]))
        if actions.space == "MultiBinary":
            padded[:, 1] = rows
        else:
            padded[np.arange(actions.most) < actions.counts[:, None]] = rows
        rows = padded.reshape(actions.outputs, -1)
    return rows[:, :-1], rows[:, -1]


def _with_log_stds(means: Weights, actor: Any) -> Weights:
    """Our SAC has one last layer for both. With gSDE the model has no such layer, and they start level."""
    weight, bias = means
    log_stds = (0 * weight, np.full_like(bias, -1.0)) if actor.use_sde else _weights_of(actor.log_std)
    return np.concatenate([weight, log_stds[0]]), np.concatenate([bias, log_stds[1]])


def _reach(actions: BoxActions) -> Array:
    reach: Array = (actions.high - actions.low).ravel() / 2
    return np.where(reach > 0, reach, 1)


def _log_std(policy: Any, agent: Agent) -> list[Array]:
    """For the parameter that follows an on-policy actor's layers, if it has one."""
    if not (isinstance(agent, PPO) and isinstance(agent.actions, BoxActions)):
        return []
    if policy.use_sde:  # its deviations depend on the state
        return [agent.actor.parameters()[-1].numpy()]
    return [_numpy(policy.log_std) - np.log(_reach(agent.actions))]


def _take_statistics(agent: Agent, normalizer: Any) -> None:
    layout = agent.schema.observations
    if layout.goal_width:
        raise ValueError("from_sb3 cannot take VecNormalize's statistics for an observation with goals")
    own = agent.input_normalizer.observation
    start = 0
    for leaf in layout.leaves:
        statistics = normalizer.obs_rms.get(leaf.path[0]) if leaf.path else normalizer.obs_rms
        if statistics is not None:
            columns = slice(start, start + leaf.width)
            own.count[...] = int(statistics.count)
            own.mean[columns] = own.shift[columns] = statistics.mean.ravel()
            own.variance[columns] = statistics.var.ravel()
            own.scale[columns] = 1 / np.sqrt(statistics.var.ravel() + normalizer.epsilon)
        start += leaf.width


def _check_agreement(policy: Policy, model: Any, normalizer: Any) -> None:
    """This catches whatever else a model's own options or subclasses do to its actions."""
    from gymnasium.vector.utils import batch_space

    observations = batch_space(model.observation_space, _TRIALS)
    observations.seed(0)
    # A huge number often stands for no bound.
    raw = trees.map_leaves(lambda x: x.clip(-100, 100) if x.dtype.kind == "f" else x, observations.sample())
    theirs, _ = model.predict(normalizer.normalize_obs(raw) if normalizer else raw, deterministic=True)
    ours = policy(raw, mask=np.ones((_TRIALS, policy.actions.mask_width)) if policy.uses_masks else None)
    gaps = abs(policy.actions.encode_rows(ours, _TRIALS) - policy.actions.encode_rows(theirs, _TRIALS))
    if (gaps.max(axis=1) > 1e-2).mean() > 0.02:  # rounding may tip a near tie between choices
        raise ValueError(
            "the converted policy does not give this model's actions. It has an option that from_sb3 does "
            "not know, such as squash_output or a custom features extractor"
        )
