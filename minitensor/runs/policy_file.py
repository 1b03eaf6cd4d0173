"""Opening a saved policy."""

from __future__ import annotations

from pathlib import Path

from minitensor import state
from minitensor.backends import selection
from minitensor.nn.layer import Layer
from minitensor.policy import architecture
from minitensor.policy.policy import Policy
from minitensor.random import drawing_from, new_stream
from minitensor.runs.folder import POLICY_FILE
from minitensor.spaces.actions import actions_described
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import Observations


def load_policy(path: state.PathLike, *, compile: bool = False, actor: Layer | None = None) -> Policy:
    """Read the policy in a run's folder, or a policy file. It needs no environment.

    It runs in plain NumPy, or with `compile=True` as a captured step on the current backend. A policy
    trained with custom layers needs `actor`: a network of the same structure, of which it fills a copy.
    """
    file = Path(path, POLICY_FILE) if Path(path).is_dir() else Path(path)
    tensors, header = state.read_file(file)
    if "policy" not in header:
        raise ValueError(f"{file} holds tensors but no policy: read it with load()")
    description = header["policy"]
    backend = selection.current() if compile else selection.named("numpy")
    if actor is not None:
        actor = actor.copy()
        backend = next((parameter._view.buffer.backend for parameter in actor.parameters()), backend)
    try:
        # Building layers draws weights, which must not move the caller's random stream.
        with selection.using(backend), drawing_from(new_stream(0)):
            observations = Observations.from_description(description["observations"])
            claimed = observations.width + architecture.parameter_count(description["actor"])
            if claimed > (held := sum(tensor.size for tensor in tensors.values())):
                raise ValueError(f"it describes {claimed:,} numbers, and holds {held:,}")
            inputs = NetworkInput(observations, **description["input"])
            network = architecture.build(description["actor"]) if actor is None else actor
            if architecture.describe(network) != description["actor"]:
                raise ValueError(f"it has the layers {description['actor']}")
            actions = actions_described(description["actions"])
            policy = Policy(
                inputs, network, actions, description["readout"], description["adds_tanh"], compile
            )
        state.restore(policy._tensors(), tensors)
    except architecture.CustomLayerError as error:
        raise ValueError(
            f"the policy in {file} uses the custom layer {error}: pass a network of the same structure, "
            "as load_policy(path, actor=network)"
        ) from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = "is damaged" if actor is None else "does not fit the given actor"
        raise ValueError(f"the policy in {file} {cause}: {error!r}") from None
    return policy
