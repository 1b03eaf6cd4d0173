"""How an agent encodes its observations: which arrays are images, and what it keeps beside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.rl import noise
from minitensor.rl.agent_settings import AgentSettings
from minitensor.rl.encoder import Encoder
from minitensor.rl.networks import Network, takes
from minitensor.rl.recurrent import state_width
from minitensor.spaces.actions import Actions
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import Additions, Observations


def additions_for(space: Any, actions: Actions, settings: AgentSettings) -> Additions:
    has_masks = settings.masks == "on"
    if settings.masks == "auto":  # an agent sees no environment, so only the space can tell
        has_masks = Observations.of(space).own_mask_width == actions.mask_width
    elif has_masks and not actions.mask_width:
        raise ValueError("masks is on, and only discrete actions can be masked")
    return Additions(
        mask=actions.mask_width if has_masks else 0,
        history=settings.history,
        state=state_width(settings),
        noise=noise.state_width(actions.box_width) if getattr(settings, "noise_steps", 0) else 0,
        privileged=getattr(settings, "privileged", ()),
    )


def lay_out(
    space: Any,
    actions: Actions,
    settings: AgentSettings,
    networks: Sequence[Network | None],
    encoder: Encoder | None,
) -> Observations:
    """Images are flattened for a user's network that was built for the flattened observation."""
    additions = additions_for(space, actions, settings)
    observations = Observations.of(space, settings.images, additions)
    if encoder is not None and not observations.images:
        raise ValueError(
            f"an encoder was given, but with images={settings.images!r} there is no image in "
            f"{observations.summary()}. Set images to 'channels_first' or 'channels_last'"
        )
    if encoder is None and observations.images and settings.images == "auto":
        flattened = Observations.of(space, "off", additions)
        width = NetworkInput(flattened, 1, 1, settings.relative_goal).width
        if any(takes(network, width) or takes(network, width + actions.width) for network in networks):
            observations = flattened
    if not (observations.shared.stop or observations.images or observations.goal_width):
        raise ValueError("privileged lists every key of the observation, so the actor would see nothing")
    if settings.history > 1 and not observations.shared.stop:
        raise ValueError(
            "history repeats the observation's vectors, and it has only images, goals or privileged keys. "
            "For images, set frame_stack"
        )
    return observations
