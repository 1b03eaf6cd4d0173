"""What IMPALA and GA3C share: actors that queue pieces of episodes, and learners that take them."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.origin import Origin
from minitensor.envs.steps import Steps
from minitensor.rl.agents.impala import IMPALA
from minitensor.rl.agents.on_policy import OnPolicyAgent
from minitensor.rl.parallel.asynchronous import AnyFeed, AsyncLoop
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.parallel.ledger import Account
from minitensor.rl.parallel.pieces import Piece, PieceQueue
from minitensor.rl.schedule import LoopSettings, QueueSettings


class ActorLoop(AsyncLoop):
    """A piece's rows have `extra_columns` after a step's."""

    extra_columns = 0

    def __init__(
        self,
        origin: Origin,
        agent: OnPolicyAgent,
        settings: LoopSettings,
        crew: Crew,
        queue: QueueSettings,
        threads: int = 0,
    ) -> None:
        super().__init__(origin, agent, settings, crew, threads)
        self._unroll, self._most_copies = queue.unroll, math.ceil(settings.envs / (crew.size - 1))
        width = agent._columns.width + self.extra_columns
        self._queue = PieceQueue(crew, queue.queue_size, queue.unroll * self._most_copies, width)

    def _collect(self, feed: AnyFeed, account: Account, copies: int) -> Array:
        """Each copy's first step is marked as a beginning, so that no trace runs on from another piece."""
        parts, left, columns = [], self._unroll * copies, self.agent._columns
        while left:
            parts.append(np.asarray(feed.take(left).rows))
            left -= len(parts[-1])
        rows = np.concatenate(parts)
        rows[:copies, columns.begins] = 1
        account.add_collected(feed, len(rows))
        return rows


class Intake:
    """Fills one agent's rollout from the queue. A piece may end one rollout and begin the next."""

    def __init__(self, queue: PieceQueue, agent: OnPolicyAgent, account: Account) -> None:
        self._queue, self._agent, self._account = queue, agent, account
        self._piece: Piece | None = None
        self._ages = 0  # over the rollout's steps, the sum of their pieces' `updates`

    @property
    def holds_a_piece(self) -> bool:
        return self._piece is not None

    def fill(self) -> bool:
        """With what is waiting. Returns whether the rollout is complete."""
        agent, width = self._agent, self._agent._columns.width
        while room := agent.settings.rollout - agent._filled:
            if (piece := self._piece or self._queue.take()) is None:
                break
            rows, rest = piece.rows[:room], piece.rows[room:]
            self._piece = piece._replace(rows=rest) if len(rest) else None
            if isinstance(agent, IMPALA):
                agent._expect(rows[:, width:])
            agent._observe_steps(Steps(rows[:, :width]))
            self._ages += len(rows) * piece.updates
            self._account.add(settled=len(rows))
            self._account.clock.lap("communication")
        return not room

    def learn(self, updates: float) -> dict[str, float]:
        """`updates` is how many the weights have had."""
        rollout = self._agent.settings.rollout
        self._account.add(updates=1, lag=updates * rollout - self._ages, lagged=rollout)
        self._ages, losses = 0, self._agent.update()
        self._account.clock.lap("learning")
        return losses
