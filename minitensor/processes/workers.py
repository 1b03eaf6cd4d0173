"""Forked processes that answer requests, and that cannot fail unnoticed or outlive their parent.

A fork inherits any factory or custom layer as it is, so nothing is pickled. Messages are JSON.

Workers are forked directly, because `multiprocessing.Process` refuses to start inside a daemonic process,
such as a `Pool`'s worker, and never learns of a child's end in a program that ignores SIGCHLD.
"""

from __future__ import annotations

import contextlib
import gc
import math
import mmap
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.signals import end_with_parent, handle_here

CAN_FORK = hasattr(os, "fork")
_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 3.0  # for a worker to close its environments, before it is killed
_DYING_SECONDS = 10.0  # for a killed worker to be gone, however busy the machine

# A service is given the worker's number, and a heartbeat to call after each step.
# It yields the function that answers requests.
Service = Callable[[int, Callable[[], None]], AbstractContextManager[Callable[[Any], Any]]]


class WorkerError(RuntimeError):
    pass


def shared_array(shape: Sequence[int], dtype: Any) -> Array:
    """Shared with the processes forked afterwards. It has no name, so nothing is left to clean up."""
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)  # mmap refuses a length of 0
    return np.frombuffer(mmap.mmap(-1, size), dtype, count).reshape(shape)


def _send(pipe: Connection, message: Any) -> None:
    pipe.send_bytes(to_bytes(message).tobytes())


def _receive(pipe: Connection) -> Any:
    return from_bytes(np.frombuffer(pipe.recv_bytes(), np.uint8))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def detach(parent: int) -> None:
    """Set up a forked child. Only its parent stops it, since a checkpoint needs the work in progress."""
    from threadpoolctl import threadpool_limits

    gc.freeze()  # the parent's garbage may own GPU memory, which a child must not touch
    os.setpgid(0, 0)  # a group of its own, for whatever the environment starts
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handle_here(number, lambda _: None)  # SIG_IGN would pass to the environment's own processes
    end_with_parent(parent)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    threadpool_limits(1)


class Workers:
    """`count` processes that each run `service`. One that has no heartbeat for `timeout` seconds has hung."""

    def __init__(self, count: int, service: Service, timeout: float) -> None:
        self._timeout = timeout
        self._service = service
        self._pipes: list[Connection] = []
        self._pids: list[int] = []
        self._starting: set[int] = set()  # replacements that have yet to say that they are ready
        self._statuses: dict[int, int] = {}  # of those that have ended
        self._failure: Exception | None = None
        self._ready = False
        self._checked_at = 0.0

        self._heartbeats = shared_array([count], np.int64)
        self._last_heartbeats = self._heartbeats.copy()
        self._silent_seconds = np.zeros(count)

        _flush()  # or each child would print it again
        try:
            for number in range(count):
                self._fork(number, service)
        except BaseException:
            self.close()
            raise

    def _fork(self, number: int, service: Service) -> None:
        parent = os.getpid()
        ours, theirs = Pipe()
        self._pipes[number : number + 1] = [ours]
        with warnings.catch_warnings():  # about threads; the cpu backend's are made to survive a fork
            warnings.filterwarnings("ignore", r".*fork\(\)")
            pid = os.fork()
        if pid == 0:
            self._serve(number, service, theirs, parent)
        self._pids[number : number + 1] = [pid]
        theirs.close()

    def _serve(self, number: int, service: Service, pipe: Connection, parent: int) -> NoReturn:
        def heartbeat() -> None:
            self._heartbeats[number] += 1

        try:
            for inherited in self._pipes:
                inherited.close()
            detach(parent)
            with service(number, heartbeat) as answer:
                _send(pipe, {"answer": "ready"})
                while True:
                    try:
                        request = _receive(pipe)
                    except (EOFError, OSError):
                        break
                    _send(pipe, {"answer": answer(request)})
        except BaseException as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
            summary = f"{type(error).__name__}: {error} ({place})"
            outage = isinstance(error, ConnectionError) and str(error)
            _send(pipe, {"error": summary, "traceback": traceback.format_exc(), "outage": outage})
        finally:
            _flush()
            os._exit(0)

    def ask(self, request: Any, only: int | None = None) -> None:
        """Send the request to every worker, or `only` to one, without waiting for the answers."""
        if not self._ready:  # a long request would block for ever on a worker that hangs while it starts
            self.answers()
            self._ready = True
        for pipe in self._pipes if only is None else [self._pipes[only]]:
            with contextlib.suppress(OSError):  # `answers` will say what became of it
                _send(pipe, request)

    def answers(self) -> list[Any]:
        """Wait for every worker's answer. After one failure, each call raises it again."""
        if self._failure is None:
            try:
                return self._wait_for_answers()
            except (WorkerError, ConnectionError) as failure:
                self._failure = failure
        raise self._failure

    def failures(self) -> dict[int, Exception]:
        """Without waiting: the workers that were asked and have failed, or have hung."""
        if time.monotonic() - self._checked_at < _POLL_SECONDS:
            return {}
        self._checked_at = time.monotonic()
        outcomes = self.outcomes(range(len(self._pipes)), 0)
        return {number: error for number, error in outcomes.items() if isinstance(error, Exception)}

    def replace(self, number: int) -> None:
        """Fork a new worker in the place of one that has failed. It has been asked nothing."""
        self._pipes[number].close()
        if not self._has_ended(number):
            os.kill(self._pids[number], signal.SIGKILL)
        self._wait_for_end([number], _DYING_SECONDS)
        self._statuses.pop(number, None)
        self._silent_seconds[number] = 0
        self._starting.add(number)
        _flush()
        self._fork(number, self._service)

    def outcomes(self, busy: Sequence[int], patience: float = _POLL_SECONDS) -> dict[int, Any]:
        """By worker: the answers that have come, and an exception for each one that has failed."""
        ready = wait([self._pipes[number] for number in busy], patience)

        # Silence is counted in polls and not by the clock, so that a suspended run does not seem to hang.
        heartbeats = self._heartbeats.copy()
        if not ready:
            self._silent_seconds += _POLL_SECONDS
        self._silent_seconds[heartbeats != self._last_heartbeats] = 0
        self._last_heartbeats = heartbeats

        outcomes: dict[int, Any] = {}
        for number in busy:
            if self._pipes[number] in ready or self._has_ended(number):
                try:
                    answer = self._answer(number)
                except (WorkerError, ConnectionError) as failure:
                    outcomes[number] = failure
                else:
                    if number not in self._starting:
                        outcomes[number] = answer
                self._starting.discard(number)
            elif self._silent_seconds[number] >= self._timeout:
                outcomes[number] = WorkerError(
                    f"worker {number} has not finished a step in {self._timeout:g} s. If the environment "
                    "is only slow, raise worker_timeout"
                )
        return outcomes

    def _wait_for_answers(self) -> list[Any]:
        answers: dict[int, Any] = {}
        while busy := [number for number in range(len(self._pipes)) if number not in answers]:
            for number, outcome in self.outcomes(busy).items():
                if isinstance(outcome, Exception):
                    raise outcome
                answers[number] = outcome
        self._silent_seconds[...] = 0
        return [answers[number] for number in range(len(self._pipes))]

    def _answer(self, number: int) -> Any:
        message = None
        with contextlib.suppress(EOFError, OSError):
            if self._pipes[number].poll():
                message = _receive(self._pipes[number])
        if message is None:
            self._wait_for_end([number], _CLOSING_SECONDS)
            code = self._statuses.get(number, 0)
            if code < 0:
                raise WorkerError(f"worker {number} was killed by signal {-code} ({signal.strsignal(-code)})")
            raise WorkerError(f"worker {number} exited with status {code}")
        if message.get("outage"):
            raise ConnectionError(f"worker {number}: {message['outage']}")
        if "error" in message:
            cause = WorkerError(f"in worker {number}:\n{message['traceback']}")
            raise WorkerError(f"worker {number} raised {message['error']}") from cause
        return message["answer"]

    def _has_ended(self, number: int) -> bool:
        """When a worker has ended, its process group is killed at once, before the id can be reused."""
        if number not in self._statuses:
            try:
                pid, status = os.waitpid(self._pids[number], os.WNOHANG)
            except ChildProcessError:  # the program ignores SIGCHLD, so nobody was told how it ended
                pid = self._pids[number]
                status = 0
            if pid:
                self._statuses[number] = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        return number in self._statuses

    def _wait_for_end(self, numbers: Sequence[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not all(map(self._has_ended, numbers)) and time.monotonic() < deadline:
            time.sleep(0.002)

    def close(self) -> None:
        everyone = range(len(self._pids))
        try:
            for pipe in self._pipes:
                pipe.close()
            self._wait_for_end(everyone, _CLOSING_SECONDS)
        finally:  # on a second Ctrl-C too
            for number in everyone:
                if not self._has_ended(number):
                    os.kill(self._pids[number], signal.SIGKILL)
            self._wait_for_end(everyone, _DYING_SECONDS)
