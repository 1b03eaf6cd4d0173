"""GA3C's loop: simulator processes with no model, and predictor and trainer threads in the leader."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.envs.origin import Origin
from minitensor.envs.steps import Columns
from minitensor.rl.agents.on_policy import OnPolicyAgent
from minitensor.rl.collection import feeding_on_host
from minitensor.rl.parallel.actors import ActorLoop, Intake
from minitensor.rl.parallel.asynchronous import NAP_SECONDS
from minitensor.rl.parallel.crew import Crew
from minitensor.rl.parallel.ledger import OVER, Account, Sums
from minitensor.rl.parallel.pieces import Piece
from minitensor.rl.parallel.predictions import Predictions
from minitensor.rl.parallel.shared_model import Replica, table_to_learn_in
from minitensor.rl.parallel.tuner import Tuner
from minitensor.rl.schedule import LoopSettings, QueueSettings, TunerSettings

_MOST_THREADS = 4  # of each kind, unless more are asked for
_GLANCE_SECONDS = 0.01  # between the leader's looks at the ledger, and a parked thread's at the tuner


class _Asker:
    """Stands where a feed expects an agent."""

    def __init__(self, predictions: Predictions, member: int, columns: Columns) -> None:
        self._predictions, self._member, self._columns = predictions, member, columns

    def _explore(self, states: Array) -> Array:
        return self._predictions.ask(self._member, states)

    def _needs_infos(self) -> bool:
        return False


class GA3CLoop(ActorLoop):
    """A simulator that finds the training queue full waits. Trainers share weights as A3C's workers do."""

    def __init__(
        self,
        origin: Origin,
        agent: OnPolicyAgent,
        settings: LoopSettings,
        crew: Crew,
        queue: QueueSettings,
        tuning: TunerSettings,
    ) -> None:
        self._period, simulators = tuning.tune_every, crew.size - 1
        counts = {"predictors": tuning.predictors, "trainers": tuning.trainers}
        self._most = {name: max(count, _MOST_THREADS * bool(self._period)) for name, count in counts.items()}
        super().__init__(origin, agent, settings, crew, queue, threads=sum(self._most.values()))
        counts = {"simulators": math.ceil(simulators / 2) if self._period else simulators, **counts}
        self._tuner = Tuner(counts, self._most | {"simulators": simulators})
        self._period_began = 0.0, 0.0  # the seconds, and the settled steps
        self._table = table_to_learn_in(crew, agent)
        self._model = Replica(self._table, agent, keeps_statistics=False)
        self._blank = copy.deepcopy(agent)  # it never records, so a thread can copy it at any time
        self._threads: list[threading.Thread] = []
        self._failures: list[BaseException] = []
        self._updates = 0  # by any trainer; it tells the predictors that there are new weights

    @contextlib.contextmanager
    def _member(self, member: int, beat: Callable[[], None]) -> Iterator[Callable[[], None]]:
        own, asker = self._own_settings(member), _Asker(self._predictions, member, self.agent._columns)
        self._predictions.become_simulator()

        def work() -> None:
            account = Account(self._ledger, member)
            for sums in self._turns(member, account, feed, beat):
                piece = Piece(self._collect(feed, account, own.envs), int(sums.updates))
                account.clock.take_from("inference", {"communication": account.clock.seconds["inference"]})
                while not self._queue.offer(member, piece) and self._ledger.read()[0].allowed != OVER:
                    beat()
                    time.sleep(NAP_SECONDS)
                    account.clock.lap("waiting")

        with selection.using(selection.named("cpu")), contextlib.ExitStack() as stack:
            steps = self._unroll * own.envs
            feed = stack.enter_context(feeding_on_host(asker, self._origin, own, steps, on_tick=beat))
            yield work

    def _is_wanted(self, kind: str, number: int, account: Account) -> bool:
        """It waits while the tuner has no use for this thread. The first predictor serves to the end."""
        while number >= self._tuner.counts[kind] and self._orders.allowed != OVER:
            time.sleep(_GLANCE_SECONDS)
            account.clock.skip()
        return self._orders.allowed != OVER or (kind, number) == ("predictors", 0)

    def _predict(self, number: int, agent: OnPolicyAgent, model: Replica, account: Account) -> None:
        updates, clock = -1, account.clock
        while self._is_wanted("predictors", number, account) and len(members := self._predictions.waiting()):
            clock.lap("waiting")
            if updates != self._updates:
                updates = self._updates
                model.pull()
                account.post()
                clock.lap("communication")
            self._predictions.answer(members, agent._explore)
            clock.lap("inference")
            self._predictions.wake(members)
            clock.lap("communication")

    def _train(self, number: int, agent: OnPolicyAgent, model: Replica, account: Account) -> None:
        """One that is parked keeps its unfinished rollout, but not a piece, which the run would wait for."""
        intake = Intake(self._queue, agent, account)
        while intake.holds_a_piece or self._is_wanted("trainers", number, account):
            if intake.fill():
                model.pull()
                account.clock.lap("communication")
                agent.steps = self.step
                self._losses.update(intake.learn(self._ledger.read()[1].updates))
                model.push()
                self._updates += 1
                account.post()
            else:
                account.post()
                time.sleep(3 * NAP_SECONDS)
                account.clock.lap("waiting")

    def _hire(self, kind: str, number: int) -> None:
        row = self._crew.size + number + self._most["predictors"] * (kind == "trainers")
        agent = copy.deepcopy(self._blank)
        self._reseed(agent, row)
        model = Replica(self._table, agent, keeps_statistics=(kind, number) == ("trainers", 0))

        def work() -> None:
            try:
                with selection.using(agent._backend):
                    job = self._train if kind == "trainers" else self._predict
                    job(number, agent, model, Account(self._ledger, row))
            except BaseException as failure:
                self._failures.append(failure)

        self._threads.append(threading.Thread(target=work, name=f"{kind}-{number}", daemon=True))
        self._threads[-1].start()

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        self._predictions = Predictions(self._crew.size, self._most_copies, self.agent._columns)
        try:
            with super().started():
                yield
        finally:
            self._predictions.shut()
            for thread in self._threads:
                thread.join()
            self._predictions.close()

    def _begin(self) -> None:
        self._model.publish()
        self._period_began = self._clock.seconds["all"], 0.0

    def _lead(self) -> bool:
        seconds, settled = self._clock.seconds["all"], self._sums.settled
        if self._period and (lapse := seconds - self._period_began[0]) >= self._period:
            self._tuner.end_period((settled - self._period_began[1]) / lapse)
            self._period_began = seconds, settled
        for kind in self._most:
            hired = sum(thread.name.startswith(kind) for thread in self._threads)
            for number in range(hired, self._tuner.counts[kind]):
                self._hire(kind, number)
        self._order(active=self._tuner.counts["simulators"])
        time.sleep(_GLANCE_SECONDS)
        self._account.clock.skip()  # it only looks on, so its time is not the crew's
        if self._failures:
            raise self._failures[0]
        return False

    def _advance(self) -> None:
        super()._advance()
        self._model.pull()

    def _own_metrics(self, news: Sums) -> Mapping[str, float | None]:
        return {**super()._own_metrics(news), **self._tuner.counts}
