"""The door: it admits clients without ever waiting for one, and forks a process for each."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
import selectors
import signal
import socket
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import unquote

from websockets.http11 import Request
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from minitensor.envs import make
from minitensor.envs.remote import session
from minitensor.envs.remote.channel import TOKEN_VARIABLE, VERSION, Channel
from minitensor.processes.workers import CAN_FORK, detach

_SHORTEST_TOKEN = 16
# What a stranger may cost before it is admitted. When there are too many, the oldest goes.
_MOST_CALLERS, _HANDSHAKE_BYTES, _HANDSHAKE_SECONDS = 128, 2**14, 5.0
_CLOSING_SECONDS = 3.0  # for sessions to close their environments


@dataclass(frozen=True)
class Limits:
    clients: int
    copies: int  # for each client
    message_bytes: int
    idle_seconds: float


@dataclass
class _Caller:
    channel: Channel
    peer: str
    deadline: float
    bytes_read: int = 0


def _say(text: str) -> None:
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
    ) -> None:
        if not CAN_FORK:
            raise RuntimeError("a server needs fork(), which this system lacks. On Windows, run it under WSL")
        self._names, self._arguments, self._limits = list(dict.fromkeys(names)), arguments, limits
        self._authorisation = f"Bearer {token.encode().hex()}" if token else ""
        try:
            family, *_, place = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        except OSError as error:
            raise ValueError(f"cannot listen on {host!r}: {error}") from None
        if not ipaddress.ip_address(place[0]).is_loopback and len(token) < _SHORTEST_TOKEN:
            raise ValueError(
                f"other machines can reach {place[0]}, so set {TOKEN_VARIABLE}, here and for clients, to a "
                f"secret of {_SHORTEST_TOKEN} characters or more, such as `openssl rand -hex 16` gives"
            )
        for name in self._names:  # a mistake shows now, and the imports are done for every session
            with make.opened(name, arguments) as env:
                if make.is_vector(env):
                    raise TypeError(f"{name} is a batch of environments: serve a function that makes one")
                session.description(env)  # type: ignore[arg-type]
        try:
            self._listener = socket.create_server(place, family=family, backlog=_MOST_CALLERS)
        except OSError as error:
            raise OSError(
                f"cannot listen on {place[0]}, port {port}: {os.strerror(error.errno or 0)}"
            ) from None
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._callers: list[_Caller] = []
        self._sessions: dict[int, str] = {}  # peers, by process id

    def addresses(self) -> list[str]:
        host, port, *_ = self._listener.getsockname()
        host = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host
        return [f"ws://{f'[{host}]' if ':' in host else host}:{port}/{name}" for name in self._names]

    def serve(self, signals: Sequence[int]) -> None:
        """Until that list has something in it."""
        try:
            while not signals:
                for key, _ in self._selector.select(0.1):
                    self._hear(key.data) if key.data else self._accept()
                now, surplus = time.monotonic(), len(self._callers) - _MOST_CALLERS
                for at, caller in enumerate(self._callers.copy()):
                    if at < surplus or now > caller.deadline:
                        self._forget(caller)
                self._reap()
        finally:
            self._close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # it has already gone
            link, peer = self._listener.accept()
            link.setblocking(False)
            # A browser always names an origin, and no web page may drive a server on its visitor's machine.
            protocol = ServerProtocol(
                origins=[None], subprotocols=[Subprotocol(VERSION)], max_size=self._limits.message_bytes
            )
            deadline = time.monotonic() + _HANDSHAKE_SECONDS
            self._callers.append(_Caller(Channel(link, protocol), f"{peer[0]}:{peer[1]}", deadline))
            self._selector.register(link, selectors.EVENT_READ, self._callers[-1])

    def _forget(self, caller: _Caller) -> None:
        self._callers.remove(caller)
        self._selector.unregister(caller.channel.link)
        caller.channel.link.close()

    def _hear(self, caller: _Caller) -> None:
        try:
            caller.bytes_read += caller.channel.read_some()
            if caller.channel.has_event():
                self._answer(caller, caller.channel.next_event())
            elif caller.bytes_read <= _HANDSHAKE_BYTES:
                return
        except BlockingIOError:
            return
        except Exception:  # whatever a stranger sends, it costs only its own connection
            pass
        self._forget(caller)

    def _refusal(self, request: Request, name: str) -> tuple[int, str] | None:
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._authorisation and not hmac.compare_digest(given, self._authorisation.encode()):
            return (
                401,
                f"the token is {'wrong' if given else 'missing'}: set {TOKEN_VARIABLE} to the server's",
            )
        if VERSION not in ",".join(request.headers.get_all("Sec-WebSocket-Protocol")).replace(" ", "").split(
            ","
        ):
            return 426, f"this server speaks {VERSION}: use the same version of minitensor on both sides"
        if name not in self._names:
            return 404, f"end the address with one of the environments here: /{', /'.join(self._names)}"
        self._reap()
        if len(self._sessions) >= self._limits.clients:
            return (
                503,
                f"it already has its --max-clients, {self._limits.clients}: raise it, or lower envs",
            )
        return None

    def _answer(self, caller: _Caller, request: Request) -> None:
        protocol: Any = caller.channel.protocol
        name = unquote(request.path).strip("/") or (self._names[0] if len(self._names) == 1 else "")
        refusal = self._refusal(request, name)
        response = protocol.reject(*refusal) if refusal else protocol.accept(request)
        protocol.send_response(response)
        caller.channel.flush()
        if response.status_code != 101:
            _say(f"{caller.peer} was refused: {refusal[1] if refusal else 'it is not a minitensor client'}")
            return
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")
            pid = os.fork()
        if not pid:
            self._attend(caller, name, parent)
        self._sessions[pid] = caller.peer

    def _attend(self, caller: _Caller, name: str, parent: int) -> NoReturn:
        channel, limits = caller.channel, self._limits
        try:
            for link in (
                self._listener,
                *(other.channel.link for other in self._callers if other is not caller),
            ):
                link.close()
            detach(parent)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that its environments are closed
            channel.link.settimeout(limits.idle_seconds)
            _say(f"{caller.peer} opened {name}")
            session.attend(channel, name, self._arguments, limits.copies, limits.message_bytes)
        except Exception as error:
            reason = (
                f"silent for {limits.idle_seconds:g} s" if isinstance(error, TimeoutError) else str(error)
            )
            _say(f"{caller.peer} left" + f": {reason[:200]!r}" * (channel.protocol.close_rcvd is None))
            channel.close(1008, reason)
        finally:
            os._exit(0)

    def _reap(self) -> None:
        for pid, peer in list(self._sessions.items()):
            if (found := os.waitpid(pid, os.WNOHANG))[0]:
                del self._sessions[pid]
                with contextlib.suppress(OSError):  # whatever its environments started
                    os.killpg(pid, signal.SIGKILL)
                if status := os.waitstatus_to_exitcode(found[1]):
                    _say(f"{peer}'s process ended with status {status}")

    def _close(self) -> None:
        for caller in self._callers.copy():
            self._forget(caller)
        self._listener.close()
        self._selector.close()
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + _CLOSING_SECONDS
            for pid in self._sessions:
                os.kill(pid, number)
            while self._sessions and time.monotonic() < deadline:
                time.sleep(0.01)
                self._reap()
