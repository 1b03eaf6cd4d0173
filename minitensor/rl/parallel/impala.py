"""IMPALA's loop: actors play with the latest weights that they have seen, and the leader alone learns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from minitensor.backends import selection
from minitensor.capture import Captured
from minitensor.envs.origin import Origin
from minitensor.rl.agents.impala import IMPALA
from minitensor.rl.collection import feeding
from minitensor.rl.parallel.actors import ActorLoop, Intake
from minitensor.rl.parallel.asynchronous import NAP_SECONDS
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.parallel.ledger import Account, Sums
from minitensor.rl.parallel.pieces import Piece
from minitensor.rl.parallel.shared_model import Mirror
from minitensor.rl.schedule import LoopSettings, QueueSettings


class ImpalaLoop(ActorLoop):
    """An actor that finds the queue full drops its piece, and plays on.

    Those steps do not count towards the run's, or more actors would mean less learning.
    """

    extra_columns = 1  # log μ(a | s)

    def __init__(
        self, origin: Origin, agent: IMPALA, settings: LoopSettings, crew: Crew, queue: QueueSettings
    ) -> None:
        super().__init__(origin, agent, settings, crew, queue)
        if agent.settings.slices > 1:
            raise ValueError(
                f"slices={agent.settings.slices} needs copies that step together: set slices=1, or workers=0"
            )
        self._table = crew.table(1, sum(tensor.size for tensor in agent._acting_weights()), np.float32)
        self._weights, self._twin = Mirror(self._table, agent._acting_weights()), agent._acting_twin()
        self._intake = Intake(self._queue, agent, self._account)

    @contextlib.contextmanager
    def _member(self, member: int, beat: Callable[[], None]) -> Iterator[Callable[[], None]]:
        twin: Any = self._twin
        own = self._own_settings(member)

        def work() -> None:
            account, updates = Account(self._ledger, member), -1
            weights = Mirror(self._table, twin._acting_weights())
            log_prob: Any = Captured(twin._log_prob, twin._backend)
            for sums in self._turns(member, account, feed, beat):
                if updates != sums.updates:
                    updates = int(sums.updates)
                    weights.pull()
                    account.clock.lap("communication")
                rows = self._collect(feed, account, own.envs)
                rows = np.concatenate([rows, log_prob(rows).numpy()], axis=1)
                account.clock.lap("inference")
                if not self._queue.offer(member, Piece(rows, updates)):
                    account.add(dropped=len(rows), collected=-len(rows))

        with selection.using(twin._backend), contextlib.ExitStack() as stack:
            self._reseed(twin, member)
            feed = stack.enter_context(
                feeding(twin, self._origin, own, self._unroll * own.envs, on_tick=beat)
            )
            yield work

    def _begin(self) -> None:
        self._weights.publish()

    def _lead(self) -> bool:
        if not self._intake.fill():
            self._crew.nap(NAP_SECONDS)
            return False
        self._losses.update(self._intake.learn(self._sums.updates))
        self._weights.publish()
        return True

    def _own_metrics(self, news: Sums) -> Mapping[str, float | None]:
        steps = news.dropped + news.settled
        return {**super()._own_metrics(news), "dropped": news.dropped / steps if steps else None}
