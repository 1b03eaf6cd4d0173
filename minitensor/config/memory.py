"""One estimate of a run's memory, so that a run that cannot fit is refused before anything is built.

The estimate is a lower bound. It counts only arrays that the run is sure to hold at the same time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from minitensor.backends import limits
from minitensor.config.encoder import EncoderSettings
from minitensor.spaces.images import Images

MAX_COUNTS = {"workers": 1024, "predictors": 1024, "trainers": 1024, "critics": 100, "dropped_quantiles": 100}
MAX_COUNTS |= {"history": 1000, "sequence_length": 1000, "burn_in": 1000}
MAX_LAYERS = 1000
MAX_PYTHON_ENVS = 1_000_000

_FLOAT_BYTES = 4
_INDEX_BYTES = 8
_WEIGHT_COPIES = 4  # a weight, its gradient, and Adam's two moments
_PYTHON_ENV_BYTES = 2**10  # the smallest environment, with its generator and its latest step
_WORKER_BYTES = 2**21  # a forked interpreter's own pages

# Ordinary values. Of the settings behind the largest need, the one furthest above its own is blamed.
_ORDINARY = {
    "batch_size": 128,
    "batches_per_draw": 50,
    "buffer_size": 100_000,
    "conv_channels": 64,
    "critic_embedding": 16,
    "critic_hidden": 128,
    "encoder_hidden": 512,
    "envs": 8,
    "epochs": 10,
    "hidden": 128,
    "n_step": 1,
    "quantiles": 16,
    "queue_size": 16,
    "recurrent_size": 64,
    "rollout": 2048,
    "unroll": 16,
    "workers": 8,
}


class Need(NamedTuple):
    purpose: str
    size: int  # in bytes
    settings: tuple[str, ...]  # those that it grows with
    in_workers: bool = False  # whether it may be spread over other processes


def check_memory(
    settings: Mapping[str, Any],
    observation_width: int,
    action_width: int,
    *,
    images: Images | None = None,
    ranks: int = 1,
    on_host: bool = True,
    python_envs: bool = True,
    added_width: int = 0,
) -> None:
    """Raise an error that names the setting to blame, if the run is past a limit or cannot fit.

    `settings` holds every setting that the agent has, defaults included, and none that it lacks. The
    estimate is for one of the `ranks`. If not `on_host`, tensors live on a GPU, whose allocator reports
    its own limit. `python_envs` says whether each copy of the environment is a Python object to be made.
    `observation_width` does not count the `images`, or the `added_width` of a mask and a memory.
    """
    _check_counts(settings, python_envs)
    own = _share_of_rank(settings, ranks)
    step_width = (
        2 * (observation_width + added_width) + action_width + 2
    )  # with the reward, and whether it was the last
    pixel_width = 0  # the memory of a step's images, counted in floats
    if images:
        pixel_width = 2 * images.size // (_FLOAT_BYTES if images.dtype == "uint8" else 1)

    needs = list(_collection_needs(own, step_width + pixel_width, python_envs))
    if on_host:
        needs += _network_needs(own, observation_width, action_width)
        needs += _rollout_needs(own, step_width + pixel_width)
        # A buffer compresses bytes, and checks their memory itself as it fills.
        is_compressed = images and images.dtype == "uint8"
        needs += _replay_needs(own, step_width if is_compressed else step_width + pixel_width)
    if on_host and images:
        needs += _image_needs(own, images, pixel_width)
    _check_total(needs, limits.available_memory(), "of memory is available", settings)

    # A limit on address space applies to each process by itself.
    workers = max(settings.get("workers") or limits.available_cores(), 1)
    in_one_process = [need._replace(size=need.size // workers) if need.in_workers else need for need in needs]
    _check_total(in_one_process, limits.available_address_space(), "is left under ulimit -v", settings)


def _check_counts(settings: Mapping[str, Any], python_envs: bool) -> None:
    for name, most in MAX_COUNTS.items():
        if (settings.get(name) or 0) > most:
            raise ValueError(f"{name} must be at most {most:,}, got {settings[name]:,}")
    if python_envs and settings["envs"] > MAX_PYTHON_ENVS:
        raise ValueError(f"envs must be at most {MAX_PYTHON_ENVS:,}, got {settings['envs']:,}")
    for name in ("hidden", "critic_hidden", "conv_channels", "encoder_hidden"):
        if len(settings.get(name, ())) > MAX_LAYERS:
            raise ValueError(f"{name} must have at most {MAX_LAYERS:,} layers, got {len(settings[name]):,}")


def _share_of_rank(settings: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    own = dict(settings)
    for name in own.keys() & {"steps", "envs", "batch_size", "buffer_size", "rollout"}:
        own[name] = max(own[name] // ranks, 1)
    return own


def _collection_needs(settings: Mapping[str, Any], step_width: int, python_envs: bool) -> Iterator[Need]:
    envs = settings["envs"]
    workers = min(settings.get("workers") or 0, envs)
    if python_envs:
        yield Need("the environments", envs * _PYTHON_ENV_BYTES, ("envs",), in_workers=True)
    yield Need("the workers", workers * _WORKER_BYTES, ("workers",), in_workers=True)
    if workers and "queue_size" in settings:
        steps = settings["queue_size"] * settings["unroll"] * envs
        yield Need("the queue", steps * step_width * _FLOAT_BYTES, ("queue_size", "unroll", "envs"))


def _network_needs(settings: Mapping[str, Any], observation_width: int, action_width: int) -> Iterator[Need]:
    hidden = settings.get("hidden", ())
    layers = {"hidden": 2 if "critic_lr" in settings else 1}  # how many networks have each setting's widths
    if settings.get("critic_hidden"):
        layers = {"hidden": 1, "critic_hidden": 1}
    for name, networks in layers.items():
        widths = [observation_width, *settings.get(name, ())]
        weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
        yield Need("the networks", networks * weights * _WEIGHT_COPIES * _FLOAT_BYTES, (name,))
    if settings.get("recurrent", "off") != "off":
        weights = 3 * settings["recurrent_size"] ** 2
        yield Need("the recurrent layer", weights * _WEIGHT_COPIES * _FLOAT_BYTES, ("recurrent_size",))

    acting = settings["envs"] * (_prediction_width(hidden) + action_width)
    yield Need("acting", acting * _FLOAT_BYTES, ("envs", "hidden"), in_workers=True)

    # A backward pass needs every layer's output, for each row of the batch.
    embedding = settings.get("critic_embedding", 0)
    activations = _rows_in_update(settings) * (sum(hidden) + embedding)
    grows_with = ("batch_size" if "batch_size" in settings else "rollout", "hidden", "critic_embedding")
    yield Need("an update", activations * _FLOAT_BYTES, grows_with)

    if "quantiles" in settings and settings.get("distributional", True):
        pairs = settings["batch_size"] * settings["quantiles"] ** 2
        yield Need("the quantile loss", pairs * _FLOAT_BYTES, ("quantiles", "batch_size"))


def _image_needs(settings: Mapping[str, Any], images: Images, pixel_width: int) -> Iterator[Need]:
    rows = _rows_in_update(settings)
    batch = "batch_size" if "batch_size" in settings else "rollout"
    yield Need("a batch's images", rows * pixel_width // 2 * _FLOAT_BYTES, (batch,))
    if "hidden" not in settings:  # the networks are the user's own
        return

    encoder = EncoderSettings.among(settings)
    weights = 0
    activations = 0  # of one row
    for image in images.leaves:
        convolutions = encoder.convolutions(image.planes)
        weights += sum(one.input_channels * one.kernel**2 * one.output[0] for one in convolutions)
        sizes = [math.prod(one.output) for one in convolutions]
        weights += sum(inputs * outputs for inputs, outputs in pairwise([sizes[-1], *encoder.encoder_hidden]))
        activations += sum(sizes) + sum(encoder.encoder_hidden)
    shape = ("conv_channels", "encoder_hidden")
    yield Need("the image encoder", weights * _WEIGHT_COPIES * _FLOAT_BYTES, shape)
    yield Need("the image encoder's update", rows * activations * _FLOAT_BYTES, (batch, *shape))


def _prediction_width(hidden: Sequence[int]) -> int:
    """The floats that one row takes in a forward pass, which holds a layer's input and output at once."""
    return max((inputs + outputs for inputs, outputs in pairwise([0, *hidden])), default=0)


def _rows_in_update(settings: Mapping[str, Any]) -> int:
    if "rollout" not in settings:
        return int(settings.get("batch_size", 0))
    rollout = settings["rollout"]
    batches = -(-rollout // settings.get("batch_size", rollout))
    return int(rollout // batches)


def _replay_needs(settings: Mapping[str, Any], step_width: int) -> Iterator[Need]:
    if "buffer_size" not in settings:
        return
    step_bytes = step_width * _FLOAT_BYTES
    capacity = min(settings["buffer_size"], settings["steps"])
    yield Need("the replay buffer", capacity * step_bytes, ("buffer_size",))

    # Each sample is held as its n steps, and again as the networks' inputs.
    samples = settings["batch_size"] * settings.get("batches_per_draw", 1)
    size = samples * (settings.get("n_step", 1) + 1) * step_bytes
    yield Need("the sampled batches", size, ("batch_size", "batches_per_draw", "n_step"))


def _rollout_needs(settings: Mapping[str, Any], step_width: int) -> Iterator[Need]:
    if "rollout" not in settings:
        return
    rollout = settings["rollout"]
    width = step_width + _prediction_width(settings.get("hidden", ()))  # the critic values all steps at once
    yield Need("the rollout", rollout * width * _FLOAT_BYTES, ("rollout", "envs", "hidden"))
    if "epochs" in settings:
        order = settings["epochs"] * rollout * _INDEX_BYTES
        yield Need("the minibatches", order, ("epochs", "rollout", "envs"))


def _check_total(needs: list[Need], available: float, kind: str, settings: Mapping[str, Any]) -> None:
    total = sum(need.size for need in needs)
    if total <= available:
        return

    def excess(name: str) -> float:
        value = max(settings[name]) if isinstance(settings[name], tuple | list) else settings[name]
        return math.log(value) - math.log(_ORDINARY[name])

    largest_need = max(needs, key=lambda need: need.size)
    name = max(filter(settings.get, largest_need.settings), key=excess, default=largest_need.settings[0])
    value = list(settings[name]) if isinstance(settings[name], tuple | list) else f"{settings[name]:,}"
    raise MemoryError(
        f"{name}={value} is too large: the run needs at least {_gibibytes(total)}, with "
        f"{_gibibytes(largest_need.size)} for {largest_need.purpose}, and {_gibibytes(int(available))} {kind}"
    )


def _gibibytes(size: int) -> str:
    tenths = size * 10 // 2**30  # in whole numbers, since an absurd size overflows a float
    return f"{tenths // 10:,}.{tenths % 10} GiB"
