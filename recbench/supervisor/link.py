"""A connection between rank 0 and another rank, which notices when the other end has gone silent.

A frame is two lengths, a JSON `[kind, body]` and raw bytes. Nothing is unpickled, and no torch is needed.
"""

import hmac
import json
import math
import os
import secrets
import socket
import struct
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from recbench.errors import UsageError

LOST = "lost"
"""The kind of a link's last message. Its body says why."""
MOST_BYTES = 2**22

_LENGTHS = struct.Struct("<II")
_SECONDS_BETWEEN_BEATS = 1
_SECONDS_TO_GREET, _SECONDS_TO_CONNECT, _SECONDS_TO_CLOSE = 5, 60, 5
_DEFAULT_NODE_TIMEOUT, _LEAST_NODE_TIMEOUT = 30, 3


class Message(NamedTuple):
    kind: str
    body: Any
    data: bytes
    arrived: float


class Invitation(NamedTuple):
    """Where rank 0 waits for the others, and the token that shows them to be of its job."""

    address: str
    port: int
    token: str

    def by_own_route(self, address: str, nodes: int) -> "Invitation":
        """With this rank's address for rank 0's node, as rank 0's own may be `localhost`."""
        return self._replace(address=address) if nodes > 1 else self


def node_timeout() -> float:
    """Seconds of silence after which the other end counts as gone."""
    setting = os.environ.get("RECBENCH_NODE_TIMEOUT", _DEFAULT_NODE_TIMEOUT)
    with suppress(ValueError):
        if _LEAST_NODE_TIMEOUT <= float(setting) < math.inf:
            return float(setting)
    raise UsageError(f"RECBENCH_NODE_TIMEOUT is a number of seconds, at least {_LEAST_NODE_TIMEOUT}, not {setting!r}.")


class Link:
    """Threads do the reading and writing, so that neither a busy owner nor a signal breaks the stream."""

    def __init__(self, connection: socket.socket) -> None:
        self.last_heard = time.time()
        self._connection = connection
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._lost: Message | None = None
        connection.settimeout(node_timeout())
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, kind: str, body: Any = None, data: bytes = b"") -> None:
        if self._reader.is_alive():
            self._outbox.put(_frame(kind, body, data))

    def receive(self, seconds: float | None = None) -> Message | None:
        """None if nothing came in time. A lost link says so again at every call."""
        if self._lost:
            return self._lost
        try:
            message = self._inbox.get(timeout=seconds)
        except Empty:
            return None
        if message.kind == LOST:
            self._lost = message
        return message

    def wait_for(self, *kinds: str) -> Message:
        """Passes over all else, but for the link's loss."""
        while not (message := self.receive()) or message.kind not in (*kinds, LOST):
            pass
        return message

    def close(self) -> None:
        """Lets the other end read what has been sent: closing at once could reset the connection."""
        self._outbox.put(None)
        self._reader.join(_SECONDS_TO_CLOSE)
        self._connection.close()

    def _read(self) -> None:
        try:
            while True:
                message = _read_frame(self._connection)
                self.last_heard = message.arrived
                if message.kind != "beat":
                    self._inbox.put(message)
        except TimeoutError:
            reason = f"nothing was heard from it for {node_timeout():g} s"
        except (OSError, ValueError):
            reason = "its connection was closed"
        self._inbox.put(Message(LOST, reason, b"", time.time()))
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with suppress(OSError):  # The reader reports it.
            while frame := self._next_frame():
                self._connection.sendall(frame)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def _next_frame(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=_SECONDS_BETWEEN_BEATS)
        except Empty:
            return _frame("beat")


def listen(nodes: int) -> socket.socket:
    """On a free port, which other machines can reach only if there are some."""
    if nodes > 1 and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    return socket.create_server(("" if nodes > 1 else "127.0.0.1", 0), backlog=socket.SOMAXCONN)


def invite(address: str, nodes: int) -> tuple[socket.socket, Invitation]:
    """For rank 0, whose node is at `address`. It then calls `accept`, and the others `connect`."""
    listener = listen(nodes)
    return listener, Invitation(address if nodes > 1 else "127.0.0.1", listener.getsockname()[1], secrets.token_hex())


def accept(listener: socket.socket, invitation: Invitation, ranks: int) -> dict[int, Link]:
    """The ranks that come in time with the job's token. Then the port is closed."""
    links: dict[int, Link] = {}
    deadline = time.monotonic() + _SECONDS_TO_CONNECT
    with listener:
        listener.settimeout(1)
        while len(links) < ranks - 1 and time.monotonic() < deadline:
            with suppress(TimeoutError):
                connection, _ = listener.accept()
                rank = _greeted_by(connection, invitation.token)
                if rank is not None and 0 < rank < ranks and rank not in links:
                    links[rank] = Link(connection)
                else:
                    connection.close()
    return links


def connect(invitation: Invitation, rank: int) -> Link:
    address, port, token = invitation
    try:
        connection = socket.create_connection((address, port), _SECONDS_TO_CONNECT)
        connection.sendall(_frame(token, rank))
    except OSError as error:
        advice = "Nodes must be able to reach any port of rank 0's."
        raise UsageError(f"Rank {rank} cannot reach rank 0 at {address}, port {port}: {error}. {advice}") from None
    return Link(connection)


def _greeted_by(connection: socket.socket, token: str) -> int | None:
    connection.settimeout(_SECONDS_TO_GREET)
    with suppress(OSError, ValueError):
        greeting = _read_frame(connection)
        if hmac.compare_digest(greeting.kind.encode(), token.encode()) and type(greeting.body) is int:
            return greeting.body
    return None


def _frame(kind: str, body: Any = None, data: bytes = b"") -> bytes:
    head = json.dumps([kind, body]).encode()
    return _LENGTHS.pack(len(head), len(data)) + head + data


def _read_frame(connection: socket.socket) -> Message:
    lengths = _LENGTHS.unpack(_read_exactly(connection, _LENGTHS.size))
    if max(lengths) > MOST_BYTES:
        raise ValueError("The frame is too long.")
    head, data = (_read_exactly(connection, length) for length in lengths)
    match json.loads(head):
        case [str(kind), body]:
            return Message(kind, body, data, time.time())
    raise ValueError("The frame has no kind.")


def _read_exactly(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        if not (part := connection.recv(count - len(received))):
            raise ConnectionResetError
        received += part
    return bytes(received)
