"""A3C's loop: every member collects a rollout, learns from it, and adds the change to the shared weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from minitensor.envs.origin import Origin
from minitensor.rl.agents.on_policy import OnPolicyAgent
from minitensor.rl.collection import feeding
from minitensor.rl.parallel.asynchronous import AnyFeed, AsyncLoop
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.parallel.ledger import Account, Sums
from minitensor.rl.parallel.shared_model import Replica, table_to_learn_in
from minitensor.rl.schedule import LoopSettings


class A3CLoop(AsyncLoop):
    leader_collects = True

    def __init__(self, origin: Origin, agent: OnPolicyAgent, settings: LoopSettings, crew: Crew) -> None:
        super().__init__(origin, agent, settings, crew)
        self._table = table_to_learn_in(crew, agent)
        self._updates_seen: float | None = None  # the crew's, as this member's last rollout began

    @contextlib.contextmanager
    def _working(self, member: int, beat: Callable[[], None]) -> Iterator[AnyFeed]:
        self._model = Replica(self._table, self.agent, keeps_statistics=not member)
        self._reseed(self.agent, member)
        own = self._own_settings(member)
        with feeding(self.agent, self._origin, own, self.agent.settings.rollout, on_tick=beat) as feed:
            yield feed

    def _work(self, feed: AnyFeed, account: Account, sums: Sums) -> None:
        agent, rollout = self.agent, self.agent.settings.rollout
        if self._updates_seen is not None:  # the others' updates, which the last one did not know of
            account.add(lag=sums.updates - self._updates_seen - 1, lagged=1)
        self._updates_seen = sums.updates
        while agent._filled < rollout:
            agent._observe_steps(feed.take(rollout - agent._filled))
        account.add_collected(feed, rollout)
        agent.steps = self._orders.start + int(sums.settled)  # for the learning rates
        self._losses.update(agent.update())
        account.add(settled=rollout, updates=1)
        account.clock.lap("learning")
        self._model.push()
        self._model.pull()
        account.clock.lap("communication")

    @contextlib.contextmanager
    def _member(self, member: int, beat: Callable[[], None]) -> Iterator[Callable[[], None]]:
        def work() -> None:
            account = Account(self._ledger, member)
            for sums in self._turns(member, account, feed, beat):
                if self._updates_seen is None:
                    self._model.pull()
                self._work(feed, account, sums)

        with self._working(member, beat) as feed:
            yield work

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with super().started(), contextlib.ExitStack() as stack:
            if self.is_leader:
                self._feed = stack.enter_context(self._working(0, self._crew.poke))
            yield

    def _begin(self) -> None:
        self._reseed(self.agent, 0)
        self._feed.skip_episodes(self.step)
        self._model.publish()
        self._order(active=0)

    def _lead(self) -> bool:
        if may_collect := self._sums.collected < self._orders.allowed:
            self._work(self._feed, self._account, self._sums)
            self._order(active=self._crew.size)  # only now do the others find statistics to normalise by
        return may_collect

    def _pause(self, must: bool) -> bool:
        self._feed.pause()
        return True
