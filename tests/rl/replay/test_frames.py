"""Pixels come back from the buffer exactly, and each frame is stored once."""

import itertools
from collections import deque

import numpy as np
import pytest
from gymnasium import spaces

from minitensor import rl
from minitensor.rl.replay import frames, record_log, ring
from minitensor.rl.replay.record_log import RecordLog
from minitensor.spaces.observations import Observations
from minitensor.spaces.schema import concatenate

ACTIONS = spaces.Discrete(2)


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(record_log, "SEGMENT_BYTES", 2000)
    monkeypatch.setattr(frames, "_SHORTEST_WINDOW", 1)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def play(frame_shape, depth, axis=0, padding="repeat", length=9, seed=0):
    """(observation, next observation, whether the episode ends), for stacks of noise."""
    rng = np.random.default_rng(seed)
    while True:
        first = rng.integers(0, 256, frame_shape, np.uint8)
        stack = deque([first * (padding == "repeat")] * depth + [first], depth)
        for t in range(length):
            before = np.stack(stack, axis)
            stack.append(rng.integers(0, 256, frame_shape, np.uint8))
            yield before, np.stack(stack, axis), t == length - 1


def fill(replay, steps, count):
    """Each step's reward is its number."""
    steps = list(itertools.islice(steps, count))
    for before, after, ends in steps:
        replay.add(before, 0, replay.added, after, ends)
    return steps


def assert_exact(replay, steps, count=60):
    sample = replay.sample(count)
    numbers = sample.first_reward.numpy()[:, 0].astype(int)
    assert numbers.min() >= len(steps) - replay.capacity
    for number, before, after in zip(
        numbers, sample.observation.numpy(), sample.next_observation.numpy(), strict=True
    ):
        last = number
        while last < min(number + replay.n_step, len(steps)) - 1 and not steps[last][2]:
            last += 1
        assert np.array_equal(before, steps[number][0].ravel())
        assert np.array_equal(after, steps[last][1].ravel())


def test_the_stack_after_a_reset_holds_nothing_from_before_it(backend):
    def stack(*values):
        return np.stack([np.full((8, 8), value, np.uint8) for value in values])

    replay = rl.Replay(image(4, 8, 8), ACTIONS, capacity=3, seed=0)
    for _ in range(2):
        replay.add(stack(1, 1, 1, 1), 0, 0, stack(1, 1, 1, 2), False)
        replay.add(stack(1, 1, 1, 2), 0, 0, stack(1, 1, 2, 3), True)
        replay.add(stack(7, 7, 7, 7), 0, 1, stack(7, 7, 7, 8), False)
        replay.end_episode()
    sample = replay.sample(30)
    is_after_reset = sample.reward.numpy()[:, 0] == 1
    assert is_after_reset.any()
    assert (sample.pixels.numpy()[is_after_reset] == 7).all()
    assert (sample.next_pixels.numpy()[is_after_reset] == stack(7, 7, 7, 8).ravel()).all()


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "prioritized": True}])
@pytest.mark.parametrize(
    ("frame_shape", "depth", "axis", "padding"),
    [
        ((16, 20), 4, 0, "repeat"),
        ((16, 20), 4, -1, "zero"),
        ((16, 20), 1, 0, "repeat"),
        ((16, 20, 3), 2, 0, "zero"),
    ],
)
def test_samples_are_exact_and_frames_are_stored_once(frame_shape, depth, axis, padding, options):
    game = play(frame_shape, depth, axis, padding)
    space = image(*next(play(frame_shape, depth, axis))[0].shape)
    replay = rl.Replay(space, ACTIONS, capacity=100, seed=0, **options)
    steps = []
    for count in (1, 98, 2, 250):
        steps += fill(replay, game, count)
        assert_exact(replay, steps)
    # An episode of 9 steps has 10 frames, and a few segments hold steps that are gone.
    assert replay.frames.nbytes < 100 * (1.4 * np.prod(frame_shape) + replay.frames.least_step_bytes) + 4000


def test_without_compression_samples_are_exact_too(backend):
    game = play((16, 20), 4, 0, "repeat")
    replay = rl.Replay(image(4, 16, 20), ACTIONS, capacity=40, n_step=3, seed=0, compress_frames=False)
    assert_exact(replay, fill(replay, game, 70))
    assert replay.frames is None


def test_images_of_floats_are_kept_as_they_are():
    replay = rl.Replay(spaces.Box(0, 1, (2, 8, 8)), ACTIONS, capacity=20, n_step=3, seed=0)
    game = ((a / np.float32(255), b / np.float32(255), ends) for a, b, ends in play((8, 8), 2))
    assert_exact(replay, fill(replay, game, 30))


def test_a_frame_that_keeps_coming_back_outlives_its_segment():
    still = np.random.default_rng(0).integers(0, 256, (1, 16, 16), np.uint8)
    game = (
        (np.concatenate([a, still]), np.concatenate([b, still]), ends) for a, b, ends in play((16, 16), 1)
    )
    replay = rl.Replay(image(2, 16, 16), ACTIONS, capacity=5, seed=0)
    steps = []
    for _ in range(150):
        steps += fill(replay, game, 1)
        assert_exact(replay, steps, count=10)
    assert replay.frames.nbytes < 10_000


def test_copies_that_take_turns_share_frames_with_their_own_steps():
    games = [play((16, 16), 4, length=1000, seed=seed) for seed in range(5)]
    replay = rl.Replay(image(4, 16, 16), ACTIONS, capacity=500, n_step=2, envs=5, seed=0)
    steps = []
    parts = []
    for number in range(500):
        steps.append(next(games[number % 5]))
        replay.writer.copy = number % 5
        replay.writer.begins = number < 5
        parts.append(replay.writer(steps[-1][0], 0, number, steps[-1][1], False, False, None))
    replay.extend(concatenate(parts))
    assert replay.frames.nbytes == 505 * (256 + 4) + 500 * replay.frames.least_step_bytes

    sample = replay.sample(50)
    for number, after in zip(sample.slots.tolist(), sample.next_pixels.numpy(), strict=True):
        assert np.array_equal(after, steps[number + 5 if number < 495 else number][1].ravel())


def test_hindsight_with_two_cameras_stops_the_pixels_where_the_new_goal_ends_the_episode():
    goal = spaces.Box(0, 100, (1,))
    space = spaces.Dict(a=image(8, 9, 3), b=goal, c=image(10, 8), achieved_goal=goal, desired_goal=goal)

    def observation(t):
        cameras = {"a": np.arange(216, dtype=np.uint8).reshape(8, 9, 3) + t, "c": np.full((10, 8), t, "u1")}
        return cameras | {"b": [t / 2], "achieved_goal": [t], "desired_goal": [99]}

    def reached(achieved, desired, info):
        return (achieved == desired)[..., 0]

    replay = rl.HindsightReplay(space, ACTIONS, reached, reached, capacity=8, n_step=3, seed=0)
    for t in range(12):
        replay.add(observation(t), 0, 0, observation(t + 1), False)
    sample = replay.sample(40)
    flat = Observations.of(space)
    starts = sample.achieved_goal.numpy()[:, 0].astype(int).tolist()
    stops = sample.next_achieved_goal.numpy()[:, 0].astype(int).tolist()
    assert set(np.subtract(stops, starts)) == {1, 2, 3}
    for times, found in ((starts, sample.observation), (stops, sample.next_observation)):
        assert np.array_equal(found, flat.encode_each([observation(t) for t in times])[:, flat.proper])


def test_a_restored_buffer_goes_on_with_the_same_bits():
    first, second = (rl.Replay(image(4, 16, 16), ACTIONS, capacity=40, n_step=2, seed=0) for _ in range(2))
    game = play((16, 16), 4)
    steps = fill(first, game, 72)
    second.restore({name: np.array(array) for name, array in first.checkpoint().items()})
    steps += fill(first, game, 30)
    fill(second, steps[72:], 30)
    ours, theirs = first.checkpoint(), second.checkpoint()
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert first.frames.nbytes == second.frames.nbytes
    assert_exact(second, steps)


def log_of(*records):
    log = RecordLog()
    for record in records:
        log.append(record)
    return log.checkpoint()["tail"]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("steps.tail", log_of(b"short"), "does not have 2 frames"),
        ("steps.tail", log_of(np.array([0, 2**60]).tobytes()), "a frame that is missing"),
        ("steps.tail", log_of(), "has the frames of range"),
        ("planes.tail", np.array([8, 0, 0, 0, 255, 255, 255, 255], np.uint8), "offsets do not match"),
        ("planes.tail", np.zeros(4), "an array of bytes"),
        (f"planes.segment.0.{'0' * 32}", log_of(b"x"), "does not match its checksum"),
        ("planes.tail", log_of(b"\xff" * 9, b"x"), "does not hold 64 pixels"),
        ("planes.tail", log_of(*[frames.compress(np.zeros(10**5, np.uint8))] * 2), "does not hold 64"),
        ("planes.tail", log_of(*[frames.compress(np.zeros(60, np.uint8))] * 2), "does not hold 64"),
    ],
)
def test_frames_that_do_not_fit_are_refused(name, value, cause):
    replay = rl.Replay(image(1, 8, 8), ACTIONS, capacity=5)
    fill(replay, play((8, 8), 1), 1)
    with pytest.raises(ValueError, match=cause):
        replay.restore(replay.checkpoint() | {f"frames.{name}": value})
        replay.sample(1)


def test_memory_is_judged_by_how_well_the_frames_compress(monkeypatch):
    monkeypatch.setattr(ring, "available_memory", lambda: 2**30)
    rl.Replay(image(4, 84, 84), ACTIONS, capacity=1_000_000, n_step=3, prioritized=True)
    with pytest.raises(MemoryError, match="smaller buffer_size"):
        rl.Replay(image(4, 84, 84), ACTIONS, capacity=20_000_000)

    monkeypatch.setattr(ring, "available_memory", lambda: 500_000)
    replay = rl.Replay(image(1, 16, 16), ACTIONS, capacity=2000)
    game = play((16, 16), 1)
    with pytest.warns(UserWarning, match="use a buffer_size under 1,4"):
        steps = fill(replay, game, 1001)
    assert_exact(replay, steps)
    with pytest.raises(MemoryError, match="smaller buffer_size"):
        fill(replay, game, 999)


def test_an_empty_buffer_can_take_another_rule_for_images():
    replay = rl.Replay(image(2, 8, 8), ACTIONS, capacity=5)
    replay.lay_out("off")
    steps = fill(replay, play((8, 8), 2), 3)
    replay.lay_out("auto")
    assert replay.frames is None
    assert_exact(replay, steps)
