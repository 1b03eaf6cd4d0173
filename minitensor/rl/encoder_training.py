"""Training the encoders that an agent's networks share: the image encoder, and then the recurrent layer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minitensor.nn.bookkeeping import reporting_input_gradients
from minitensor.nn.layer import Layer
from minitensor.optim.optimizer import Optimizer
from minitensor.rl.agent import Agent
from minitensor.rl.encoder_pass import EncoderPass
from minitensor.rl.recurrent import Sequences
from minitensor.tensor import Tensor


@contextmanager
def training_encoders(
    agent: Agent,
    vectors: Tensor,
    pixels: Tensor | None,
    sequences: Sequences | None = None,
    warns: bool = True,
) -> Iterator[Tensor]:
    """Gives the observation for `learn`. Afterwards each encoder steps along its networks' gradients."""

    def weigh(network: Layer, inputs: Tensor) -> float:
        return 1.0 if network is agent.recurrent_encoder else agent.encoder_weight(network, inputs)

    def add_gradient(network: Layer, x: Any, dx: Any) -> None:
        for encoder_pass, _ in passes:
            encoder_pass.add_gradient(network, x, dx)

    if pixels is None and sequences is None:
        yield vectors
        return
    passes: list[tuple[EncoderPass, Optimizer | None]] = []
    observation = vectors
    try:
        with reporting_input_gradients(add_gradient):
            if (encoder := agent.image_encoder) and pixels is not None:
                agent.image_pass = EncoderPass(encoder, encoder(pixels), vectors, weigh)
                passes.append((agent.image_pass, agent.image_optimizer))
                observation = agent.image_pass.observation
            if (recurrent := agent.recurrent_encoder) and sequences:
                features = recurrent(observation[:, : recurrent.inputs], sequences)
                recurrent_pass = EncoderPass(recurrent, features, sequences.trained(observation), weigh)
                passes.append((recurrent_pass, agent.recurrent_optimizer))
                observation = recurrent_pass.observation
            yield observation
            # The recurrent layer's backward pass comes first, since it adds to the image encoder's gradient.
            optimizers = [
                optimizer for one, optimizer in passes[::-1] if optimizer and one.compute_gradient()
            ]
    finally:
        agent.image_pass = None
    if optimizers:
        agent.apply_gradients(*optimizers, max_norm=getattr(agent.settings, "max_grad_norm", None))
    if warns and not passes[-1][0].is_reached:
        name = "recurrent layer" if sequences else "image encoder"
        warnings.warn(
            f"the {name} learns nothing from {type(agent).__name__}.learn(): it trains no "
            "network whose input is batch.observation, alone or joined with other tensors",
            stacklevel=2,
        )
