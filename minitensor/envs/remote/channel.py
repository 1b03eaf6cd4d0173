"""Whole messages over a WebSocket.

The `websockets` library does the protocol, and we do its I/O: its own clients read in a thread, which would
add a wake-up to every step, and would not survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections import deque
from typing import Any

from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, State

VERSION = "minitensor.v1"  # the WebSocket subprotocol
TOKEN_VARIABLE = "MINITENSOR_TOKEN"
DEFAULT_PORT = 7711
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # a silent machine is gone after 30 s
_SPIN_SECONDS = 0.003
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # these need no descriptor
_give_way = getattr(os, "sched_yield", int)


class Channel:
    """Whatever goes wrong with the connection is an OSError."""

    def __init__(self, link: socket.socket, protocol: Protocol) -> None:
        self.link, self.protocol = link, protocol
        self._events: deque[Any] = deque()
        self._is_brisk, self._readable = False, _Selector()
        self._readable.register(link, selectors.EVENT_READ)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def flush(self) -> None:
        for content in self.protocol.data_to_send():
            self.link.sendall(content)

    def read_some(self) -> int:
        """Returns how many bytes there were."""
        content = self.link.recv(2**16)
        self.protocol.receive_data(content) if content else self.protocol.receive_eof()
        self._events.extend(self.protocol.events_received())
        self.flush()  # a pong, or the answer to a close
        failure = self.protocol.parser_exc or self.protocol.handshake_exc
        if not self._events and (failure or not content):
            raise ConnectionError(str(failure) if content else "the connection was closed")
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
        """If the last message came quickly, it watches for this one: waking takes longer than many a step."""
        began = time.perf_counter()
        while self._is_brisk and not self._events and time.perf_counter() < began + _SPIN_SECONDS:
            if self._readable.select(0):
                break
            _give_way()
        content = self._next_message()
        self._is_brisk = time.perf_counter() < began + _SPIN_SECONDS
        return content

    def _next_message(self) -> bytes:
        parts = []
        while True:
            frame: Frame = self.next_event()
            if frame.opcode is Opcode.CLOSE:
                raise ConnectionResetError(f"the connection was closed: {self.protocol.close_rcvd}")
            if frame.opcode not in (Opcode.PING, Opcode.PONG):
                parts.append(frame.data)
                if frame.fin:
                    return b"".join(parts)

    def close(self, code: int = 1000, reason: str = "") -> None:
        with contextlib.suppress(OSError), self.link:
            if self.protocol.state is State.OPEN:
                self.link.settimeout(1)
                self.protocol.send_close(code, reason.encode()[:120].decode(errors="ignore"))
                self.flush()
