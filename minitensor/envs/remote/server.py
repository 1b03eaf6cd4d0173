"""Accepts connections without blocking, and forks a process for each client."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
import selectors
import signal
import socket
import ssl
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NoReturn
from urllib.parse import unquote

from websockets.frames import CloseCode
from websockets.http11 import Request

from minitensor.envs import make
from minitensor.envs.game import check_has_one_agent
from minitensor.envs.remote import session
from minitensor.envs.remote.channel import TOKEN_VARIABLE, VERSION, authorization, format_address
from minitensor.envs.remote.handshake import Handshake, RefusalError
from minitensor.processes.workers import CAN_FORK, detach

_SHORTEST_TOKEN = 16
_MOST_HANDSHAKES = 128  # in progress at once; past that, the oldest is dropped
_CLOSING_SECONDS = 3.0  # for sessions to close their environments


@dataclass(frozen=True)
class Limits:
    clients: int
    copies: int  # for each client
    message_bytes: int
    idle_seconds: float


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not end the service
        print(text, flush=True)


class Server:
    def __init__(
        self,
        names: Sequence[str],
        arguments: Mapping[str, Any],
        host: str,
        port: int,
        token: str,
        limits: Limits,
        tls_context: ssl.SSLContext | None = None,
    ) -> None:
        if not CAN_FORK:
            raise RuntimeError("a server needs fork(), which this system lacks. On Windows, run it under WSL")
        self._names = list(dict.fromkeys(names))
        self._arguments = arguments
        self._host = host
        self._token = token
        self._limits = limits
        self._tls_context = tls_context

        try:
            family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        except OSError as error:
            raise ValueError(f"cannot listen on {host!r}: {error}") from None
        ip = address[0]
        if not ipaddress.ip_address(ip).is_loopback and len(token) < _SHORTEST_TOKEN:
            raise ValueError(
                f"other machines can reach {ip}, so set {TOKEN_VARIABLE}, here and for clients, to a "
                f"secret of {_SHORTEST_TOKEN} characters or more, such as `openssl rand -hex 16` gives"
            )
        self._check_environments()
        try:
            self._listener = socket.create_server(address, family=family, backlog=_MOST_HANDSHAKES)
        except OSError as error:
            raise OSError(f"cannot listen on {ip}, port {port}: {os.strerror(error.errno or 0)}") from None
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._handshakes: dict[int, Handshake] = {}  # by file descriptor, oldest first
        self._sessions: dict[int, str] = {}  # each client's address, by process id

    def addresses(self) -> list[str]:
        host, port, *_ = self._listener.getsockname()
        secure = self._tls_context is not None
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        elif secure:
            host = self._host  # a certificate for a name does not cover that name's IP address
        return [format_address(host, port, f"/{name}", secure=secure) for name in self._names]

    def serve(self, signals: Sequence[int]) -> None:
        """Serves until a signal handler appends to `signals`."""
        try:
            while not signals:
                for key, _ in self._selector.select(0.1):
                    if key.fileobj is self._listener:
                        self._accept()
                    else:
                        self._advance_handshake(key.fd)
                self._drop_stalled_handshakes()
                self._reap_sessions()
        finally:
            self._close()

    def _check_environments(self) -> None:
        """Making each one now shows a mistake at once, and does the imports for every later session."""
        for name in self._names:
            with make.opened(name, self._arguments) as env:
                check_has_one_agent(env, "serve")
                if make.is_vector(env):
                    raise TypeError(f"{name} is a batch of environments: serve a function that makes one")
                session.description(env)  # type: ignore[arg-type]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # the client has already gone
            sock, (host, port, *_) = self._listener.accept()
            handshake = Handshake(sock, f"{host}:{port}", self._tls_context, self._limits.message_bytes)
            # Starting TLS replaces the socket object, but keeps its descriptor.
            self._selector.register(sock.fileno(), selectors.EVENT_READ)
            self._handshakes[sock.fileno()] = handshake

    def _advance_handshake(self, descriptor: int) -> None:
        handshake = self._handshakes[descriptor]
        try:
            request = handshake.advance()
            if request is None:
                return
            name = self._admit(request)
            if handshake.accept(request):
                self._fork_session(handshake, name)
            else:
                _log(f"{handshake.peer} was refused: it is not a minitensor client")
        except RefusalError as refusal:
            _log(f"{handshake.peer} was refused: {refusal}")
            with contextlib.suppress(OSError):
                handshake.refuse(refusal)
        except ssl.SSLError as error:
            _log(f"{handshake.peer} failed the TLS handshake: {error.reason}")
        except Exception:  # whatever a client sends, it costs only its own connection
            pass
        self._drop_handshake(descriptor)

    def _drop_handshake(self, descriptor: int) -> None:
        """Closes this process's descriptor. A session that was forked keeps its own."""
        self._selector.unregister(descriptor)
        self._handshakes.pop(descriptor).channel.socket.close()

    def _drop_stalled_handshakes(self) -> None:
        now = time.monotonic()
        for descriptor, handshake in list(self._handshakes.items()):
            if now > handshake.deadline or len(self._handshakes) > _MOST_HANDSHAKES:
                self._drop_handshake(descriptor)

    def _admit(self, request: Request) -> str:
        """Returns the name of the environment to open, or raises a RefusalError."""
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._token and not hmac.compare_digest(given, authorization(self._token).encode()):
            problem = "wrong" if given else "missing"
            raise RefusalError(
                HTTPStatus.UNAUTHORIZED, f"the token is {problem}: set {TOKEN_VARIABLE} to the server's"
            )

        versions = ",".join(request.headers.get_all("Sec-WebSocket-Protocol")).split(",")
        if VERSION not in map(str.strip, versions):
            raise RefusalError(
                HTTPStatus.UPGRADE_REQUIRED,
                f"this server speaks {VERSION}: use the same version of minitensor on both sides",
            )

        name = unquote(request.path).strip("/")
        if not name and len(self._names) == 1:
            name = self._names[0]
        if name not in self._names:
            raise RefusalError(
                HTTPStatus.NOT_FOUND,
                f"end the address with one of the environments here: /{', /'.join(self._names)}",
            )

        self._reap_sessions()
        if len(self._sessions) >= self._limits.clients:
            raise RefusalError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"it already has its --max-clients, {self._limits.clients}: raise it, or lower envs",
            )
        return name

    def _fork_session(self, client: Handshake, name: str) -> None:
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")
            pid = os.fork()
        if pid == 0:
            self._run_session(client, name, parent)
        self._sessions[pid] = client.peer

    def _run_session(self, client: Handshake, name: str, parent: int) -> NoReturn:
        """The whole life of a forked process."""
        channel = client.channel
        limits = self._limits
        try:
            self._listener.close()
            for other in self._handshakes.values():
                if other is not client:
                    other.channel.socket.close()
            detach(parent)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that its environments are closed
            channel.socket.settimeout(limits.idle_seconds)
            _log(f"{client.peer} opened {name}")
            session.serve_client(channel, name, self._arguments, limits.copies, limits.message_bytes)
        except Exception as error:
            reason = str(error)
            if isinstance(error, TimeoutError):
                reason = f"silent for {limits.idle_seconds:g} s"
            if channel.protocol.close_rcvd is None:
                _log(f"{client.peer} left: {reason[:200]!r}")
            else:
                _log(f"{client.peer} left")
            channel.close(CloseCode.POLICY_VIOLATION, reason)
        finally:
            os._exit(0)

    def _reap_sessions(self) -> None:
        for pid, peer in list(self._sessions.items()):
            ended, wait_status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            del self._sessions[pid]
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # whatever processes its environments started
            if status := os.waitstatus_to_exitcode(wait_status):
                _log(f"{peer}'s process ended with status {status}")

    def _close(self) -> None:
        for descriptor in list(self._handshakes):
            self._drop_handshake(descriptor)
        self._listener.close()
        self._selector.close()
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + _CLOSING_SECONDS
            for pid in self._sessions:
                os.kill(pid, number)
            while self._sessions and time.monotonic() < deadline:
                time.sleep(0.01)
                self._reap_sessions()
