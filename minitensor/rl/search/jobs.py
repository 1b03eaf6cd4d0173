"""Runs in worker processes, which advance one evaluation at a time. One that fails harms no other."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from minitensor.processes.workers import Workers
from minitensor.rl.search.recipe import Recipe
from minitensor.rl.trainer import Trainer


class Progress(NamedTuple):
    step: int
    seconds: float  # of training, without evaluation
    score: float  # the return of the latest evaluation
    is_over: bool


class RunFailedError(RuntimeError):
    pass


# A job yields a Trainer's arguments to start a run, and None to go on with it. After each it is sent the
# run's Progress, or RunFailedError is raised in it. It returns when it has seen enough.
Job = Generator[Mapping[str, Any] | None, Progress, None]


def _to_next_evaluation(trainer: Trainer, pauses: list[bool]) -> Progress:
    pauses.clear()
    trainer.run_until()
    last = trainer.metrics[-1] if trainer.metrics else {"step": 0, "seconds": 0}
    score = last.get("eval_return")
    if score is None or last["step"] != trainer.step:  # its time ran out between evaluations
        score = trainer.evaluate()["return"]
    is_over = not pauses or trainer.step == trainer.steps
    return Progress(trainer.step, last["seconds"] or 0.0, score or 0.0, is_over)


@contextlib.contextmanager
def _service(recipe: Recipe) -> Iterator[Callable[[Any], Any]]:
    """The worker's side. A run with a folder goes to its end at once, since each pause would save it."""
    warnings.simplefilter("ignore")  # every run would repeat those that the recipe has given
    trainers: list[Trainer] = []
    pauses: list[bool] = []

    def pause(row: Mapping[str, Any]) -> bool:
        if row["eval_return"] is not None and trainers[0].folder is None:
            pauses.append(True)
        return bool(pauses)

    def answer(arguments: Any) -> Any:
        if arguments is not None:
            while trainers:
                trainers.pop().close()
            trainers.append(recipe.trainer(callback=pause, **arguments))
        return list(_to_next_evaluation(trainers[0], pauses))

    yield answer


def run_jobs(recipe: Recipe, jobs: Iterable[Job], count: int, is_late: Callable[[], bool]) -> None:
    """`count` at a time. Once it `is_late`, the jobs in progress are closed."""
    waiting = iter(jobs)
    running: dict[int, Job] = {}  # by worker
    with contextlib.closing(Workers(count, lambda *_: _service(recipe), math.inf)) as workers:
        try:
            while not is_late():
                for worker in set(range(count)) - running.keys():
                    if (job := next(waiting, None)) is not None:
                        running[worker] = job
                        workers.ask(next(job), only=worker)
                if not running:
                    break
                for worker, outcome in workers.outcomes(list(running)).items():
                    try:
                        if isinstance(outcome, Exception):
                            workers.replace(worker)
                            running[worker].throw(RunFailedError(str(outcome)))
                        workers.ask(running[worker].send(Progress(*outcome)), only=worker)
                    except StopIteration:
                        del running[worker]
        finally:
            for job in running.values():
                job.close()
