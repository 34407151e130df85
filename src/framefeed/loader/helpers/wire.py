"""Pickled messages, and descriptors, over a socket."""

import os
import pickle
import socket
import threading
from collections import deque
from contextlib import suppress
from typing import Any

_LENGTH_BYTES = 8
_RECEIVE_BYTES = 1 << 16


class Wire:
    """Any thread may send, and one receives."""

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(True)
        self.channel = channel
        self.descriptors: deque[int] = deque()
        """Those received so far. Each is there by the time that its message is."""
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._sending = threading.Lock()
        self._received = bytearray()

    def send(self, *message: Any, descriptor: int | None = None) -> None:
        """Takes over `descriptor`. It never waits for a lock, so a finaliser may call it.

        A failure shows at the receiving end, as the end of the wire.
        """
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outbox.append(
            (len(data).to_bytes(_LENGTH_BYTES) + data, [] if descriptor is None else [descriptor])
        )
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                if self._outbox:
                    self._write(*self._outbox.popleft())
            finally:
                self._sending.release()

    def _write(self, data: bytes, descriptors: list[int]) -> None:
        try:
            sent = socket.send_fds(self.channel, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self.channel.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)
        except BaseException as error:
            self.end()  # Half a message may have gone.
            if not isinstance(error, OSError):
                raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def end(self) -> None:
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def receive(self) -> tuple[Any, ...]:
        """Raises `EOFError` or `OSError` once the other end has gone."""
        received = self._received
        while len(received) < (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            data, descriptors, _, _ = socket.recv_fds(self.channel, _RECEIVE_BYTES, 1)
            if not data:
                raise EOFError
            received += data
            self.descriptors += descriptors
        message: tuple[Any, ...] = pickle.loads(received[_LENGTH_BYTES:end])
        del received[:end]
        return message
