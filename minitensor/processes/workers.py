"""Forked processes that answer requests, and that cannot fail unnoticed or outlive their parent.

A fork inherits any factory or custom layer as it is, so nothing is pickled. Messages are JSON.
"""

from __future__ import annotations

import contextlib
import ctypes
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
from minitensor.processes.signals import handle_here

CAN_FORK = hasattr(os, "fork")
_GLANCE_SECONDS = 0.1
_CLOSING_SECONDS = 3.0  # for a worker to close its environments, before it is killed
_PR_SET_PDEATHSIG = 1

# From a worker's number and a function that shows it is alive, to a function from a request to its answer.
Service = Callable[[int, Callable[[], None]], AbstractContextManager[Callable[[Any], Any]]]


class WorkerError(RuntimeError):
    pass


def shared_array(shape: Sequence[int], dtype: Any) -> Array:
    """Shared with the processes forked afterwards. It has no name, so nothing is left to clean up."""
    count = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1)), dtype, count).reshape(shape)


def _send(pipe: Connection, message: Any) -> None:
    pipe.send_bytes(to_bytes(message).tobytes())


def _receive(pipe: Connection) -> Any:
    return from_bytes(np.frombuffer(pipe.recv_bytes(), np.uint8))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def detach(parent: int) -> None:
    """Only the parent stops a worker, since it needs the work in progress for its checkpoint."""
    from threadpoolctl import threadpool_limits

    gc.freeze()  # the parent's garbage may own GPU memory, which a child must not touch
    os.setpgid(0, 0)  # a group of its own, for whatever the environment starts
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handle_here(number, lambda _: None)  # SIG_IGN would pass to the environment's own processes
    if sys.platform == "linux":  # elsewhere it leaves on finding its pipe closed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    threadpool_limits(1)


class Workers:
    def __init__(self, count: int, service: Service, timeout: float) -> None:
        self._timeout, self._beats = timeout, shared_array([count], np.int64)
        self._pipes: list[Connection] = []
        self._pids: list[int] = []
        self._statuses: dict[int, int] = {}  # of those that have ended
        self._failure: Exception | None = None
        self._ready, self._checked_at = False, 0.0
        self._seen, self._silence = self._beats.copy(), np.zeros(count)  # beats, and seconds without one
        _flush()  # or each child would print it again
        try:
            for number in range(count):
                self._fork(number, service)
        except BaseException:
            self.close()
            raise

    def _fork(self, number: int, service: Service) -> None:
        (ours, theirs), parent = Pipe(), os.getpid()
        self._pipes.append(ours)
        with warnings.catch_warnings():  # about threads; the cpu backend's are made to survive a fork
            warnings.filterwarnings("ignore", r".*fork\(\)")
            pid = os.fork()
        if not pid:
            self._serve(number, service, theirs, parent)
        self._pids.append(pid)
        theirs.close()

    def _serve(self, number: int, service: Service, pipe: Connection, parent: int) -> NoReturn:
        def beat() -> None:
            self._beats[number] += 1

        try:
            for inherited in self._pipes:
                inherited.close()
            detach(parent)
            with service(number, beat) as answer:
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

    def ask(self, request: Any) -> None:
        if not self._ready:  # a long request would block for ever on a worker that hangs while it starts
            self._ready = bool(self.answers())
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # `answers` will say what became of it
                _send(pipe, request)

    def answers(self) -> list[Any]:
        if self._failure is None:
            try:
                return self._wait_for_answers()
            except (WorkerError, ConnectionError) as failure:
                self._failure = failure
        raise self._failure

    def check(self) -> None:
        """Without waiting: raise if a worker that was asked has failed, or has hung."""
        if time.monotonic() - self._checked_at >= _GLANCE_SECONDS:
            self._checked_at = time.monotonic()
            self._look(range(len(self._pipes)), 0)

    def _look(self, busy: Sequence[int], patience: float) -> dict[int, Any]:
        """The answers that have come. Silence is counted in glances, so that time suspended is no hang."""
        ready, answers = wait([self._pipes[number] for number in busy], patience), {}
        self._silence = np.where(self._beats == self._seen, self._silence + _GLANCE_SECONDS * (not ready), 0)
        self._seen = self._beats.copy()
        for number in busy:
            if self._pipes[number] in ready or self._has_ended(number):
                answers[number] = self._answer(number)
            elif self._silence[number] >= self._timeout:
                raise WorkerError(
                    f"worker {number} has not finished a step in {self._timeout:g} s. If the environment "
                    "is only slow, raise worker_timeout"
                )
        return answers

    def _wait_for_answers(self) -> list[Any]:
        answers: dict[int, Any] = {}
        while busy := [number for number in range(len(self._pipes)) if number not in answers]:
            answers |= self._look(busy, _GLANCE_SECONDS)
        self._silence[...] = 0
        return [answers[number] for number in range(len(self._pipes))]

    def _answer(self, number: int) -> Any:
        message = None
        with contextlib.suppress(EOFError, OSError):
            message = _receive(self._pipes[number]) if self._pipes[number].poll() else None
        if message is None:
            self._wait_for_end([number])
            code = self._statuses.get(number, 0)
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
            raise WorkerError(f"worker {number} {how or f'exited with status {code}'}")
        if message.get("outage"):
            raise ConnectionError(f"worker {number}: {message['outage']}")
        if "error" in message:
            cause = WorkerError(f"in worker {number}:\n{message['traceback']}")
            raise WorkerError(f"worker {number} raised {message['error']}") from cause
        return message["answer"]

    def _has_ended(self, number: int) -> bool:
        """One that has ended takes its process group with it, before the group's number can be reused."""
        if number not in self._statuses:
            try:
                pid, status = os.waitpid(self._pids[number], os.WNOHANG)
            except ChildProcessError:  # the program ignores SIGCHLD, so nobody was told how it ended
                pid, status = self._pids[number], 0
            if pid:
                self._statuses[number] = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        return number in self._statuses

    def _wait_for_end(self, numbers: Sequence[int]) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not all(map(self._has_ended, numbers)) and time.monotonic() < deadline:
            time.sleep(0.002)

    def close(self) -> None:
        everyone = range(len(self._pids))
        try:
            for pipe in self._pipes:
                pipe.close()
            self._wait_for_end(everyone)
        finally:  # on a second Ctrl-C too
            for number in everyone:
                if not self._has_ended(number):
                    os.kill(self._pids[number], signal.SIGKILL)
            self._wait_for_end(everyone)
