"""Dealing a buffer out again, and pausing a recording for a message. Neither needs MPI."""

import numpy as np
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import minitensor as mt
from minitensor import rl, state
from minitensor.backends import recording
from minitensor.processes.ranks import Ranks
from minitensor.rl.runners import resharding
from minitensor.rl.shard import Shard, building_for
from tests.toy_envs import goal_space

UNIT = Box(-1, 1, (1,))


@given(
    old=st.lists(st.integers(1, 3), min_size=1, max_size=3), ranks=st.integers(1, 5), turns=st.integers(0, 9)
)
def test_no_step_is_lost_and_no_episodes_are_joined(old, ranks, turns):
    """A step's state is its rank, its copy and its turn, in one number. Episodes take 4 turns."""
    arrays, kept = {"loop.layout": np.array([len(old), 99]), "loop.step": np.array(999)}, set()
    for rank, copies in enumerate(old):
        replay = rl.HindsightReplay(goal_space(1), UNIT, lambda *_: 0, capacity=7 * copies, envs=copies)
        for turn in range(turns):
            numbers = (1000 * rank + 100 * np.arange(copies) + turn).tolist()
            steps = replay.schema.allocate(copies, make=np.zeros)
            steps["copy"] = np.arange(copies)
            steps["begins"] = turn % 4 == 0
            steps["observation"][:, 0] = numbers
            steps.infos = [{"number": number} for number in numbers]
            replay.extend(steps)
            kept |= set(numbers if turn >= turns - 7 else ())
        arrays |= state.prefixed(f"rank.{rank}.replay" if rank else "replay", replay.checkpoint())

    group, found = Ranks(), []
    group.size = ranks
    with building_for(Shard(group, ranks + 2)):
        agent = rl.DDPG(goal_space(1), UNIT, replay, hidden=[], batches_per_draw=1)
    for part in resharding.parts(arrays, agent):
        steps = resharding.dealt_steps(part, agent.schema)
        assert [info["number"] for info in steps.infos or ()] == steps["observation"][:, 0].tolist()
        found += steps["observation"][:, 0].tolist()
        for copy in np.unique(steps["copy"]):
            own = steps.select(np.flatnonzero(steps["copy"] == copy))
            numbers, begins = own["observation"][:, 0], own["begins"]
            goes_on = (np.diff(numbers) == 1) & (numbers[1:] % 4 != 0)
            np.testing.assert_array_equal(begins == 0, [False, *goes_on])
            assert len(numbers) <= -(-len(kept) // (ranks + 2))
    assert sorted(found) == sorted(kept)


def test_a_recording_stops_for_the_host_at_every_replay(backend, mode):
    total, seen = mt.zeros(3), []

    def double(array):
        seen.append(array.tolist())
        array *= 2

    def step():
        kept, sent = total + 10, total + 1
        recording.on_host(double, sent.view)
        total[...] = (sent + 0) + (kept - total)

    step = mode(step)
    step.repeat(2) if hasattr(step, "repeat") else (step(), step())
    assert (seen, total.tolist()) == ([[1] * 3, [13] * 3], [36] * 3)
