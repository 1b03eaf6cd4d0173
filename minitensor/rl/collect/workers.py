"""Collecting in forked worker processes, each with its share of the copies and a copy of the actor."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minitensor.backends import selection
from minitensor.config.run import RunSettings
from minitensor.envs.changes import EnvChange
from minitensor.envs.factory import EnvFactory, construction_seeds
from minitensor.processes.ranks import share_of
from minitensor.processes.workers import Workers, shared_array
from minitensor.rl.collect.host import HostCollector
from minitensor.rl.collect.stepper import Position, Stepper
from minitensor.rl.overrides import AnyActor
from minitensor.rl.weights import FlatWeights, host_backend
from minitensor.spaces.schema import Schema, Steps


class WorkerCollector(HostCollector):
    """Weights and steps pass through shared memory. The steps are the same for any number of workers."""

    in_background = True

    def __init__(
        self,
        actor: AnyActor,
        schema: Schema,
        factory: EnvFactory,
        settings: RunSettings,
        *,
        workers: int,
        most_turns: int,
        collects_ahead: bool,
        keeps_infos: bool,
    ) -> None:
        super().__init__(schema, settings.envs, most_turns, collects_ahead)
        self._factory = factory
        self._settings = settings
        self._keeps_infos = keeps_infos
        self._shares = [share_of(settings.envs, number, workers) for number in range(workers)]
        self._changes: list[EnvChange] = []  # for the next round
        self._turns = 0  # of the round in progress

        self._actor = actor
        self._weights = FlatWeights(actor.weights(), actor.backend)
        self._workers_actor = actor.copy_to(host_backend(actor.backend))
        self._shared_weights = shared_array([self._weights.size], "float32")
        self._shared_steps = schema.allocate(most_turns, settings.envs, make=shared_array)
        self._workers = Workers(workers, self._service, settings.worker_timeout)

    def _start_round(self, positions: Sequence[Position] | None, turns: int) -> None:
        self._shared_weights[...] = self._weights.pack().numpy()
        request = {
            "turns": turns,
            "positions": [dataclasses.astuple(position) for position in positions or ()],
            "actor": self._actor.get_state(),
            "changes": [list(change) for change in self._changes],
        }
        self._workers.ask(request)
        self._turns = turns
        self._changes = []

    @contextlib.contextmanager
    def _service(self, number: int, heartbeat: Callable[[], None]) -> Iterator[Callable[[Any], Any]]:
        """The worker's side."""
        selection.named("cpu").configure(threads=1)
        actor = self._workers_actor
        weights = FlatWeights(actor.weights(), actor.backend)
        share = self._shares[number]
        own = slice(share.start, share.stop)
        envs = self._settings.envs
        seed = self._settings.seed

        def answer(request: Any) -> Any:
            weights.unpack(self._shared_weights)
            actor.set_state(request["actor"])
            for change in request["changes"]:
                EnvChange(*change).apply(copies.envs)
            if request["positions"]:
                stepper.go_to([Position(*fields) for fields in request["positions"]])
            turns = request["turns"]
            steps = stepper.collect(turns)
            self._shared_steps.assign((slice(turns), own), steps.reshape(turns, len(share)))
            return {"infos": steps.infos, "seconds": stepper.seconds, "stream": actor.stream.numpy()}

        seeds = construction_seeds(seed, envs)[own]
        has_masks = self.schema.observations.additions.mask > 0
        with selection.using(actor.backend), self._factory.copies(len(share), seeds, has_masks) as copies:
            stepper = Stepper(
                copies,
                actor,
                self.schema,
                envs=envs,
                share=share,
                seed=seed,
                keeps_infos=self._keeps_infos,
                heartbeat=heartbeat,
            )
            yield answer

    def _finish_round(self) -> Steps:
        answers = self._workers.answers()
        self._actor.stream[...] = answers[0]["stream"]  # every worker draws the same numbers
        for activity in self.seconds:
            self.seconds[activity] += sum(answer["seconds"][activity] for answer in answers) / len(answers)

        shared = self._shared_steps.select(slice(self._turns)).reshape(-1)
        steps = Steps(self.schema, {dtype: table.copy() for dtype, table in shared.tables.items()})
        if self._keeps_infos:
            infos = []
            for turn in range(self._turns):
                for share, answer in zip(self._shares, answers, strict=True):
                    infos += answer["infos"][turn * len(share) : (turn + 1) * len(share)]
            steps.infos = infos
        return steps

    def change_envs(self, change: EnvChange) -> None:
        self._changes.append(change)

    def close(self) -> None:
        self._workers.close()
