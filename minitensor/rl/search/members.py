"""The members of a population, spread over MPI ranks or over forked processes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.ranks import Ranks, share_of
from minitensor.processes.signals import stop_is_pending
from minitensor.processes.workers import CAN_FORK, Workers
from minitensor.rl.callbacks import Callback, Row
from minitensor.rl.runners.resharding import STREAMS
from minitensor.rl.search.recipe import Recipe, own_seed
from minitensor.rl.trainer import Trainer
from minitensor.runs.folder import CHECKPOINT_FILE

Ask = Callable[..., list[Any]]  # calls a method of every `Member`, and gives their answers in order


def folder_of_member(folder: Path, number: int) -> Path:
    return folder / "members" / f"member-{number}"


class _LogSettings(Callback):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def on_row(self, trainer: Trainer, row: Row) -> bool:
        trainer.log({name: getattr(trainer.agent.settings, name) for name in self._names})
        return bool(stop_is_pending[0])


class Member:
    """An ordinary run in a folder of its own. Weights pass from one member to another by its checkpoint."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        number: int,
        seed: int,
        perturbed: Sequence[str],
        callbacks: list[Any],
    ) -> None:
        self._folder = folder
        self._number = number
        own = {"out": folder_of_member(folder, number), "seed": own_seed(seed, number)}
        self._open = functools.partial(recipe.trainer, callback=[_LogSettings(perturbed), *callbacks], **own)
        self._trainer = self._open()

    def train(self, step: int) -> dict[str, Any]:
        """Up to that step, and then evaluate. The score is None if it diverged, or was stopped."""
        trainer = self._trainer
        try:
            if not trainer.run_until(step) and trainer.step < step:
                return {"score": None, "was_stopped": True}
            score = trainer.evaluate()
            trainer.save()
        except FloatingPointError as error:
            trainer.__exit__(type(error), error, None)
            self._trainer = self._open()  # at its last checkpoint, until it copies another member
            return {"score": None, "was_stopped": False}
        return {"score": score, "was_stopped": False}

    def change(self, sources: Sequence[int], settings: Sequence[Mapping[str, float]]) -> None:
        """Take the agent of this member's source, and this member's new settings. Stored steps stay."""
        agent = self._trainer.agent
        source = sources[self._number]
        if source != self._number:
            arrays, _ = state.read_file(folder_of_member(self._folder, source) / CHECKPOINT_FILE)
            own = state.prefixed("agent", agent.state_dict())
            own_streams = {name: own[name] for name in STREAMS}
            agent.load_state_dict(state.under("agent", arrays | own_streams))
        self._trainer.retune(**settings[self._number])
        self._trainer.save()

    def rows(self, wanted: Sequence[int]) -> list[Row]:
        """Its metrics, if it is one of those members."""
        return self._trainer.metrics if self._number in wanted else []

    def close(self) -> None:
        self._trainer.close()


@contextlib.contextmanager
def _in_this_process(make_member: Callable[[int], Member], numbers: range) -> Iterator[Ask]:
    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(contextlib.closing(make_member(number))) for number in numbers]
        yield lambda method, *arguments: [getattr(member, method)(*arguments) for member in members]


@contextlib.contextmanager
def _in_workers(make_member: Callable[[int], Member], numbers: range, count: int) -> Iterator[Ask]:
    @contextlib.contextmanager
    def service(worker: int, heartbeat: Callable[[], None]) -> Iterator[Callable[[Any], Any]]:
        share = share_of(len(numbers), worker, count)
        with _in_this_process(make_member, numbers[share.start : share.stop]) as ask:
            yield lambda request: ask(*request)

    def ask(*request: Any) -> list[Any]:
        workers.ask(request)
        return [answer for share in workers.answers() for answer in share]

    with contextlib.closing(Workers(count, service, math.inf)) as workers:
        yield ask


@contextlib.contextmanager
def spread(make_member: Callable[[int], Member], size: int, ranks: Ranks, cores: int) -> Iterator[Ask]:
    """Every rank must ask the same, and gets all the members' answers."""
    numbers = share_of(size, ranks.rank, ranks.size)
    opened = _in_this_process(make_member, numbers)
    if ranks.size == 1 and cores > 1 and CAN_FORK:
        opened = _in_workers(make_member, numbers, min(cores, size))

    def ask_all(*request: Any) -> list[Any]:
        shares = ranks.gather({"answers": to_bytes(ask_own(*request))})
        return list(ranks.broadcast([answer for share in shares for answer in from_bytes(share["answers"])]))

    with opened as ask_own:
        yield ask_all
