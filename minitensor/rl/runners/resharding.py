"""One checkpoint for all the ranks, which any number of ranks can go on from.

It holds rank 0's entries as they are, and under `rank.N` those of each other rank that can differ.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor import state
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.ranks import share_of
from minitensor.rl.agent import Agent
from minitensor.rl.replay.dealing import Packer
from minitensor.rl.replay.ring import read_without_frames
from minitensor.rl.shard import Shard
from minitensor.spaces.schema import Schema, Steps, concatenate
from minitensor.state import StateDict

STREAMS = ("agent.random", "agent.acting_random")


def is_common(name: str) -> bool:
    """Whether every rank has the same value under that name."""
    return name.startswith("agent.") and name not in STREAMS


def joined(checkpoints: Sequence[StateDict]) -> StateDict:
    arrays = dict(checkpoints[0]) if checkpoints else {}
    for rank, own in enumerate(checkpoints[1:], start=1):
        arrays |= state.prefixed(f"rank.{rank}", own)
    return arrays


def _split(arrays: StateDict) -> list[StateDict]:
    """Undoes `joined`."""
    first = {name: array for name, array in arrays.items() if not name.startswith("rank.")}
    common = {name: array for name, array in first.items() if is_common(name)}
    others = range(1, int(arrays["loop.layout"][0]))
    return [first, *(common | state.under(f"rank.{rank}", arrays) for rank in others)]


def deal(buffers: Sequence[Steps], most: int, shard: Shard) -> list[Steps]:
    """From each old rank's steps to each new rank's, keeping `most` in all.

    Each old copy's steps are laid end to end, and that line is cut into an equal run for each new copy.
    """
    steps = concatenate(buffers)
    old_rank = np.repeat(np.arange(len(buffers)), [len(buffer) for buffer in buffers])
    order = np.lexsort((steps["copy"], old_rank))[max(len(steps) - most, 0) :]
    line = steps.select(order)

    # No episode runs on from one old copy into the next, or across a cut.
    old_copy = np.stack([old_rank[order], line["copy"]])
    line["begins"][1:][(old_copy[:, 1:] != old_copy[:, :-1]).any(axis=0)] = 1
    new_copy = np.arange(len(line)) * shard.envs // max(len(line), 1)
    turn = np.arange(len(line)) - np.searchsorted(new_copy, new_copy)
    line["begins"][turn == 0] = 1

    dealt = []
    for rank in range(shard.ranks.size):
        copies = share_of(shard.envs, rank, shard.ranks.size)
        own = np.flatnonzero((copies.start <= new_copy) & (new_copy < copies.stop))
        own = own[np.argsort(turn[own], kind="stable")]
        dealt.append(line.select(own))
        dealt[-1]["copy"] = new_copy[own] - copies.start
    return dealt


def parts(arrays: StateDict, agent: Agent) -> list[StateDict]:
    """A checkpoint for each rank: its own, if the ranks and copies are as they were."""
    shard = agent.shard
    if arrays["loop.layout"].tolist() == [shard.ranks.size, shard.envs]:
        return _split(arrays)
    return dealt_parts(arrays, agent)


def dealt_parts(arrays: StateDict, agent: Agent) -> list[StateDict]:
    """For each rank: what is common to all, and a share of any replay buffer."""
    common = {name: array for name, array in arrays.items() if name.startswith(("agent.", "loop."))}
    old_ranks = _split(arrays)
    buffers = [steps for own in old_ranks if (steps := agent.reusable_steps(own)) is not None]
    if not buffers:
        return [common] * agent.shard.ranks.size
    packer = Packer(buffers, [state.under("replay", own) for own in old_ranks])
    return [
        common | state.prefixed("dealt", packer.pack(steps) | {"infos": to_bytes(steps.infos)})
        for steps in deal(buffers, int(arrays["loop.step"]), agent.shard)
    ]


def dealt_steps(part: StateDict, schema: Schema) -> Steps | None:
    if "dealt.infos" not in part:
        return None
    steps = read_without_frames(schema, state.under("dealt", part))
    steps.infos = from_bytes(part["dealt.infos"])
    return steps
