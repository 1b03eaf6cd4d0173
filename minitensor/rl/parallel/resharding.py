"""One checkpoint for all the ranks, which any number of ranks can go on from.

It holds rank 0's entries as they are, and under `rank.N` those of each other rank that can differ.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor import state
from minitensor.envs.steps import Columns, Steps
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.ranks import Shard, share_of
from minitensor.rl.replay.ring import Replay
from minitensor.state import StateDict

STREAMS = ("agent.random", "agent.acting_random")


def is_common(name: str) -> bool:
    return name.startswith("agent.") and name not in STREAMS


def joined(shards: Sequence[StateDict]) -> StateDict:
    arrays = dict(shards[0]) if shards else {}
    for rank, shard in enumerate(shards[1:], start=1):
        arrays |= state.prefixed(f"rank.{rank}", shard)
    return arrays


def _shards(arrays: StateDict) -> list[StateDict]:
    first = {name: array for name, array in arrays.items() if not name.startswith("rank.")}
    common = {name: array for name, array in first.items() if is_common(name)}
    others = range(1, int(arrays["loop.layout"][0]))
    return [first, *(common | state.under(f"rank.{rank}", arrays) for rank in others)]


def _dealt(kept: Sequence[Steps], columns: Columns, most: int, shard: Shard) -> list[Steps]:
    """Each old copy's steps are laid end to end, and the line is cut into an equal run for each new copy."""
    rows = np.concatenate([np.asarray(steps.rows) for steps in kept])
    infos = [info for steps in kept for info in steps.infos or ()]
    old_rank = np.repeat(np.arange(len(kept)), [len(steps.rows) for steps in kept])
    line = np.lexsort((rows[:, columns.copy], old_rank))[max(len(rows) - most, 0) :]
    stream = np.stack([old_rank[line], rows[line, columns.copy]])
    rows[line[1:][(stream[:, 1:] != stream[:, :-1]).any(axis=0)], columns.begins] = 1

    copy = np.arange(len(line)) * shard.envs // max(len(line), 1)
    turn = np.arange(len(line)) - np.searchsorted(copy, copy)
    rows[line[turn == 0], columns.begins] = 1
    parts = []
    for rank in range(shard.ranks.size):
        copies = share_of(shard.envs, rank, shard.ranks.size)
        own = np.flatnonzero((copies.start <= copy) & (copy < copies.stop))
        own = own[np.argsort(turn[own], kind="stable")]
        part = rows[line[own]]
        part[:, columns.copy] = copy[own] - copies.start
        parts.append(Steps(part, [infos[at] for at in line[own].tolist()] if infos else None))
    return parts


def parts(arrays: StateDict, shard: Shard, replay: Replay | None) -> list[StateDict]:
    """For each rank: its own checkpoint; or if the layout is new, what is common and a part of the buffer."""
    shards = _shards(arrays)
    if arrays["loop.layout"].tolist() == [shard.ranks.size, shard.envs]:
        return shards
    common = {name: array for name, array in arrays.items() if name.startswith(("agent.", "loop."))}
    if replay is None:
        return [common] * shard.ranks.size
    kept = [replay._steps_in(state.under("replay", one)) for one in shards]
    return [
        common | {"dealt.rows": np.asarray(steps.rows), "dealt.infos": to_bytes(steps.infos)}
        for steps in _dealt(kept, replay._columns, int(arrays["loop.step"]), shard)
    ]


def steps_in(part: StateDict) -> Steps | None:
    return Steps(part["dealt.rows"], from_bytes(part["dealt.infos"])) if "dealt.rows" in part else None
