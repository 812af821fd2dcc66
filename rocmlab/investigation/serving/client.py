"""Sending requests to the program that rocmlab has started: on loopback, and to no other."""

from __future__ import annotations

import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rocmlab.investigation.serving.exchange import Exchange
from rocmlab.investigation.serving.tape import Tape

Address = tuple[str, int]
POLL_S = 0.01
_CLOCK_S = 0.05  # two processes' clocks may differ by a tick


class GaveUp(Exception):
    """The run has ended, or the time is up, before the server did what was waited for."""


def loopback_address(host: str, port: int) -> Address | None:
    """Return where on loopback a listener is reached, or None if it is only on another network."""
    address = ipaddress.ip_address(host.partition("%")[0])
    if address.is_unspecified:
        return ("127.0.0.1" if address.version == 4 else "::1"), port
    return (host, port) if address.is_loopback else None


def authority(address: Address) -> str:
    """Return an address as it stands in a URL."""
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _discard_replies(connection: socket.socket) -> None:
    with suppress(OSError):
        while connection.recv(1 << 16):
            pass


class ServerClient:
    """Talks to one run's server. Replies are read from the tape, as those to any other client are."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._closed = threading.Event()
        self._connections: set[socket.socket] = set()

    def close(self) -> None:
        """Hang up, and make whatever waits raise GaveUp."""
        self._closed.set()
        for connection in list(self._connections):
            self.hang_up(connection)

    def hang_up(self, connection: socket.socket) -> None:
        self._connections.discard(connection)
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def wait_until(self, condition: Callable[[], object], deadline: float = float("inf")) -> None:
        """Read the tape until `condition` holds. Raise GaveUp once closed, or past a monotonic deadline."""
        while not self._closed.is_set() and time.monotonic() < deadline:
            self._tape.read()
            if condition():
                return
            self._closed.wait(POLL_S)
        raise GaveUp

    def pause(self, seconds: float) -> None:
        """Wait for so long. Raise GaveUp once closed."""
        if self._closed.wait(seconds):
            raise GaveUp

    def connect(self, address: Address, deadline: float = float("inf")) -> socket.socket:
        """Return a connection that the program itself has accepted. Another may have taken its port."""
        began = time.time() - _CLOCK_S
        connection = socket.create_connection(address, timeout=5)
        self._connections.add(connection)
        try:
            client_port = connection.getsockname()[1]
            self.wait_until(lambda: self._tape.has_accepted(address[1], client_port, began), deadline)
        except GaveUp:
            self.hang_up(connection)
            raise
        connection.settimeout(None)
        threading.Thread(target=_discard_replies, args=(connection,), daemon=True).start()
        return connection

    def send(self, connection: socket.socket, request: bytes, deadline: float = float("inf")) -> Exchange:
        """Send a request, and return its exchange once the program has begun to read it."""
        client_port, began = connection.getsockname()[1], time.time() - _CLOCK_S
        earlier = self._tape.latest_from(client_port)
        earlier_size = len(earlier.raw) if earlier else 0
        connection.sendall(request)

        def has_arrived() -> bool:
            latest = self._tape.latest_from(client_port)
            if latest is None or latest is earlier:  # an unanswered turn may go on
                return latest is not None and (latest.is_closed or len(latest.raw) > earlier_size)
            return latest.start >= began

        self.wait_until(has_arrived, deadline)
        exchange = self._tape.latest_from(client_port)
        assert exchange
        return exchange

    def get(self, address: Address, path: str, seconds: float) -> Exchange | None:
        """Ask for a path, and return the exchange, or None if no whole reply came in so many seconds."""
        request = f"GET {path} HTTP/1.1\r\nHost: {authority(address)}\r\nConnection: close\r\n\r\n"
        deadline = time.monotonic() + seconds
        with suppress(GaveUp, OSError):
            connection = self.connect(address, deadline)
            try:
                exchange = self.send(connection, request.encode(), deadline)
                self.wait_until(lambda: not exchange.is_open, deadline)
                return exchange
            finally:
                self.hang_up(connection)
        return None
