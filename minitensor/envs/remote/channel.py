"""Whole messages over a WebSocket, with or without TLS.

The `websockets` library implements the protocol, and this module does the I/O. The library's own clients
read in a thread, which would add a wake-up to every step, and would not survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections import deque
from typing import Any

from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, State

VERSION = "minitensor.v1"  # the WebSocket subprotocol
TOKEN_VARIABLE = "MINITENSOR_TOKEN"
DEFAULT_PORT = 7711

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # a silent machine is gone after 30 s
_SPIN_SECONDS = 0.003
_READ_BYTES = 2**16  # more than a TLS record, so that no decrypted bytes wait unseen by a selector
_LONGEST_CLOSE_REASON = 120  # bytes; a control frame holds 125
# Unlike epoll and kqueue, these hold no file descriptor that a fork would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def authorization(token: str) -> str:
    """The value of the Authorization header. Hex lets a token hold any character."""
    return f"Bearer {token.encode().hex()}"


def format_address(host: str, port: int, path: str, *, secure: bool) -> str:
    scheme = "wss" if secure else "ws"
    if ":" in host:
        host = f"[{host}]"  # IPv6
    return f"{scheme}://{host}:{port}{path}"


class Channel:
    """One end of a WebSocket. Whatever goes wrong with the connection is an OSError."""

    def __init__(self, sock: socket.socket, protocol: Protocol) -> None:
        self.socket = sock
        self.protocol = protocol
        self._events: deque[Any] = deque()  # the HTTP request or response, and then frames
        self._peer_is_quick = False
        self._selector = _Selector()
        self._selector.register(sock, selectors.EVENT_READ)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def flush(self) -> None:
        for content in self.protocol.data_to_send():
            self.socket.sendall(content)

    def read_some(self) -> int:
        """Reads the socket once, and returns the number of bytes read."""
        content = self.socket.recv(_READ_BYTES)
        if content:
            self.protocol.receive_data(content)
        else:
            self.protocol.receive_eof()
        self._events.extend(self.protocol.events_received())
        self.flush()  # a pong, or the answer to a close
        if not self._events:
            if not content:
                raise ConnectionError("the connection was closed")
            if failure := self.protocol.parser_exc or self.protocol.handshake_exc:
                raise ConnectionError(str(failure))
        return len(content)

    def has_event(self) -> bool:
        return bool(self._events)

    def next_event(self) -> Any:
        while not self._events:
            self.read_some()
        return self._events.popleft()

    def send(self, content: bytes) -> None:
        if self.protocol.state is not State.OPEN:
            raise ConnectionError("the connection was closed")
        self.protocol.send_binary(content)
        self.flush()

    def receive(self) -> bytes:
        """Waking a process takes longer than many a step, so while messages come quickly it polls first."""
        spin_deadline = time.perf_counter() + _SPIN_SECONDS
        if self._peer_is_quick and not self._events:
            self._poll_until(spin_deadline)
        content = self._next_message()
        self._peer_is_quick = time.perf_counter() < spin_deadline
        return content

    def _poll_until(self, deadline: float) -> None:
        while time.perf_counter() < deadline and not self._selector.select(0):
            if hasattr(os, "sched_yield"):
                os.sched_yield()  # the peer may be waiting for this core

    def _next_message(self) -> bytes:
        fragments = []
        while True:
            frame: Frame = self.next_event()
            if frame.opcode is Opcode.CLOSE:
                raise ConnectionResetError(f"the connection was closed: {self.protocol.close_rcvd}")
            if frame.opcode in (Opcode.PING, Opcode.PONG):
                continue
            fragments.append(frame.data)
            if frame.fin:
                return b"".join(fragments)

    def close(self, code: int = CloseCode.NORMAL_CLOSURE, reason: str = "") -> None:
        reason = reason.encode()[:_LONGEST_CLOSE_REASON].decode(errors="ignore")
        with contextlib.suppress(OSError), self.socket:
            if self.protocol.state is State.OPEN:
                self.socket.settimeout(1)
                self.protocol.send_close(code, reason)
                self.flush()
