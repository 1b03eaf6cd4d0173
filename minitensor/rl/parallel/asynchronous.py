"""What the loops of A3C, IMPALA and GA3C share: a crew that runs freely, and a leader that follows it."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from minitensor import state
from minitensor.envs.origin import Origin
from minitensor.envs.outcome import Tally
from minitensor.processes.ranks import Ranks, seed_of, share_of
from minitensor.random import new_stream
from minitensor.rl.agents.on_policy import OnPolicyAgent
from minitensor.rl.feed import Feed
from minitensor.rl.loop import Loop
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.parallel.ledger import OVER, Account, Ledger, Orders, Sums
from minitensor.rl.recorded_feed import RecordedFeed
from minitensor.rl.schedule import LoopSettings
from minitensor.runs.metrics import ACTIVITIES, Metrics

AnyFeed = Feed | RecordedFeed
NAP_SECONDS = 0.0003  # of whoever finds nothing to do


class AsyncLoop(Loop):
    """The crew stops only for an evaluation or a checkpoint. Timing decides its steps, so a seed does not.

    A checkpoint is the agent and the counters, which any crew can go on from, with new episodes.
    """

    agent: OnPolicyAgent
    leader_collects = False

    def __init__(
        self, origin: Origin, agent: OnPolicyAgent, settings: LoopSettings, crew: Crew, threads: int = 0
    ) -> None:
        super().__init__(origin.env, agent, settings, Ranks())
        self._origin, self._crew, self._ledger = origin, crew, Ledger(crew, crew.size + threads)
        self._account, self._orders = Account(self._ledger, 0), Orders(active=crew.size)
        self._sums = self._reported = Sums()
        self._earlier_updates, self._divided_until = 0, 0.0

    # What a kind of loop defines

    @abstractmethod
    def _member(self, member: int, beat: Callable[[], None]) -> AbstractContextManager[Callable[[], None]]:
        """The work of all but the leader."""

    @abstractmethod
    def _begin(self) -> None:
        """Hand the agent's state to the crew."""

    @abstractmethod
    def _lead(self) -> bool:
        """The leader's work, for a moment. It leaves the agent up to date, and says whether it learnt."""

    # The members' side

    def _own_settings(self, member: int) -> LoopSettings:
        first = not self.leader_collects
        envs = len(share_of(self.settings.envs, member - first, self._crew.size - first))
        return dataclasses.replace(self.settings, envs=envs, seed=seed_of(self.settings.seed, member))

    def _reseed(self, agent: Any, member: int) -> None:
        with agent._own_context():
            agent._acting_stream[...] = new_stream(seed_of(self.settings.seed, member, purpose=1))

    def _turns(
        self, member: int, account: Account, feed: AnyFeed, beat: Callable[[], None]
    ) -> Iterator[Sums]:
        """Gives the ledger's sums for as long as this member may collect, and waits while it may not."""
        is_first = True
        while (found := self._ledger.read())[0].allowed != OVER:
            orders, sums = found
            beat()
            account.counts["signals"] = len(self._crew.signals)
            if sums.collected < orders.allowed and member <= orders.active:
                if is_first:
                    feed.skip_episodes(orders.start)
                    self._orders, is_first = orders, False
                account.clock.lap("communication")
                yield sums
                account.post()
            else:
                account.post()
                time.sleep(NAP_SECONDS * (1 if member <= orders.active else 30))
                account.clock.skip()

    # The leader's side

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        try:
            self._crew.start(self._member)
            yield
        finally:
            self._dismiss()
            self._crew.close()

    def _dismiss(self) -> None:
        if self._orders.allowed != OVER and self.is_leader:
            self._order(allowed=OVER)

    @property
    def is_leader(self) -> bool:
        return self._crew.member == 0

    def _order(self, **changes: int) -> None:
        if (orders := self._orders._replace(**changes)) != self._orders:
            self._orders = orders
            self._ledger.order(orders)

    def run(self) -> Iterator[Metrics | None]:
        self._begin()
        self._order(start=self.step)
        self._earlier_updates = self.agent.updates
        self._account.clock.skip()
        yield from super().run()

    def _advance(self) -> None:
        step, start = self.step, self._orders.start
        intervals = self._eval_every * bool(self.settings.eval_episodes), self.checkpoint_every
        stop = min([self.settings.steps, *(step + every - step % every for every in intervals if every)])
        self._order(allowed=stop - start)
        self._account.clock.lap("waiting")
        has_worked = self._lead()
        self._account.post()
        _, self._sums = self._ledger.read()
        self._account.clock.lap("communication" if has_worked else "waiting")
        self.is_collecting = True
        self._crew.check()
        self.is_collecting = False
        self.signal = signal.SIGTERM * bool(self._sums.signals)
        self.step = self.agent.steps = min(start + int(self._sums.settled), stop)
        self.agent.updates = self._earlier_updates + int(self._sums.updates)
        self._clock.lap("waiting")

    def _pause(self, must: bool) -> bool:
        return True

    def _evaluate(self) -> Tally:
        tally = super()._evaluate()
        self._account.clock.skip()
        return tally

    def _episodes(self) -> int:
        return int(self._sums.ended)

    def _own_metrics(self, news: Sums) -> Mapping[str, float | None]:
        return {"lag": news.lag / news.lagged if news.lagged else None}

    def _recent(self) -> tuple[Tally, Metrics, dict[str, float]]:
        """The time since the last row is divided as the whole crew's was."""
        news = Sums._make(now - then for now, then in zip(self._sums, self._reported, strict=True))
        self._reported, seconds = self._sums, self._clock.seconds
        spent = {name: getattr(news, name) for name in ACTIVITIES}
        if total := sum(spent.values()):
            lapse = seconds["all"] - self._divided_until
            self._clock.take_from("waiting", {name: lapse * part / total for name, part in spent.items()})
        self._divided_until = seconds["all"]
        tally = Tally._make(getattr(news, name) for name in Tally._fields)
        return tally, self._losses | dict(self._own_metrics(news)), seconds

    def finish(self) -> None:
        self._dismiss()
        self._crew.finish(self.agent)

    def checkpoint(self) -> state.StateDict:
        return self._counters(0, 0) | state.prefixed("agent", self.agent.state_dict())

    def restore(self, arrays: state.StateDict) -> None:
        self.agent.load_state_dict(state.under("agent", arrays))
        self._restore_counters(arrays)
        self._divided_until = self._clock.seconds["all"]
