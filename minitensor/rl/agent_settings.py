"""The settings that all agents share, and those that all agents with an actor and a critic share."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.config.encoder import EncoderSettings
from minitensor.config.settings import Settings, keys, setting, switch
from minitensor.nn.activations import ACTIVATION_NAMES


@dataclass(frozen=True)
class AgentSettings(EncoderSettings):
    gamma: float = setting(0.99, "discount for each step", "[0, 1)", tunable=True)
    hidden: tuple[int, ...] = setting((128, 128), "widths of the hidden layers in each network", 1)
    activation: str = setting("relu", "of the hidden layers", ACTIVATION_NAMES)
    layer_norm: bool = setting(False, "put a LayerNorm in each hidden layer")
    decay_steps: int = setting(0, "if not 0, learning rates fall towards 0 over this many steps", 0)
    decay_floor: float = setting(0.02, "share of each learning rate below which it does not fall", "(0, 1]")
    normalize_inputs: bool = setting(True, "shift and scale each input by its running mean and deviation")
    input_clip: float = setting(5.0, "normalised inputs are clipped to this many deviations", "(0, inf)")
    min_std: float = setting(1e-4, "least standard deviation that an input is divided by", "(0, inf)")
    relative_goal: bool = setting(True, "also give the networks the desired minus the achieved goal")
    history: int = setting(1, "how many of the latest observations the networks see", 1)
    masks: str = setting(
        "auto", "obey action masks: on, off, or auto, where there are any", switch("on", "auto")
    )
    warm_start: bool = setting(
        False, "the networks are trained already: keep the normaliser fixed, and take no random steps"
    )
    action_output: str = setting(
        "auto",
        "how the actor's output becomes a Box action; auto is the agent's own way",
        ("auto", "tanh", "clip"),
    )


@dataclass(frozen=True)
class CriticSettings(Settings):
    critic_hidden: tuple[int, ...] = setting(
        (), "widths of the critic's hidden layers; if empty, `hidden`", 1
    )
    privileged: tuple[str, ...] = setting((), "keys of the observation that only the critic sees", keys)
    critic_warmup: int = setting(0, "steps at the start in which only the critic learns", 0)
