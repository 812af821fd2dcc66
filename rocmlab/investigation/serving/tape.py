"""Reading the traffic that `worker/traffic.py` writes down, as it is written."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from rocmlab.investigation.serving.exchange import Exchange
from rocmlab.worker import traffic

_PAGE_PART = re.compile(r"\.(m?js|css|map|woff2?|ttf|otf|svg|ico|wasm|webmanifest)$")
_SAME_MOMENT_S = 5.0  # a client's port is given to another connection only much later


@dataclass
class _Connection:
    port: int
    client_port: int
    opened: float
    exchange: Exchange | None = None  # the latest


class Tape:
    """The exchanges of one run with its clients. Any thread may call `read`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self.has_unreadable_client = False  # such as one that encrypts its requests
        self._offsets: defaultdict[Path, int] = defaultdict(int)
        self._connections: dict[tuple[Path, int], _Connection] = {}
        self._opened: dict[tuple[int, int], float] = {}  # when each was accepted, by its two ports
        self._own: dict[tuple[int, int], float] = {}  # when the program itself made one
        self._exchanges: list[tuple[Exchange, float]] = []  # each with when its connection was accepted

    def read(self) -> None:
        """Take in what has been written since the last call."""
        with self._lock:
            for path in sorted(self._folder.iterdir()):
                if path.stat().st_size > self._offsets[path]:
                    self._read_file(path)

    def _read_file(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._offsets[path])
            while len(header := file.read(traffic.HEADER.size)) == traffic.HEADER.size:
                time, kind, number, size = traffic.HEADER.unpack(header)
                if len(data := file.read(size)) < size:
                    return
                self._offsets[path] = file.tell()
                self._add((path, number), kind, data, time)

    def _add(self, key: tuple[Path, int], kind: int, data: bytes, time: float) -> None:
        if kind == traffic.CONNECTED:
            self._own[traffic.PORTS.unpack(data)] = time
        elif kind == traffic.UNREADABLE:
            self.has_unreadable_client = True
        elif kind == traffic.OPENED:
            port, client_port = traffic.PORTS.unpack(data)
            self._connections[key] = _Connection(port, client_port, time)
            self._opened[port, client_port] = time
        elif not (connection := self._connections.get(key)):
            return
        elif kind == traffic.RECEIVED:
            self._add_request(connection, data, time)
        elif kind == traffic.SENT and connection.exchange:
            connection.exchange.add_reply(data, time)
        elif kind == traffic.CLOSED:
            if connection.exchange:
                connection.exchange.close()
            del self._connections[key]

    def _add_request(self, connection: _Connection, data: bytes, time: float) -> None:
        exchange = connection.exchange
        if exchange is None or exchange.has_reply:
            if exchange:
                exchange.is_closed = True  # its client has gone on, so the reply was whole
            goes_on = exchange.line if exchange and (exchange.status == 101 or not exchange.method) else ""
            exchange = connection.exchange = Exchange(connection.port, connection.client_port, time, goes_on)
            self._exchanges.append((exchange, connection.opened))
        had_head = bool(exchange.method)
        exchange.add_request(data, time)
        if not had_head and exchange.only_reads and _PAGE_PART.search(exchange.path):
            self._exchanges.remove((exchange, connection.opened))
            connection.exchange = None

    @property
    def exchanges(self) -> list[Exchange]:
        """The exchanges with outside clients, the earliest first, without a page's scripts and styles."""
        outside = (
            exchange
            for exchange, opened in list(self._exchanges)
            if abs(self._own.get((exchange.port, exchange.client_port), 0) - opened) > _SAME_MOMENT_S
        )
        return sorted(outside, key=lambda exchange: exchange.start)

    def has_accepted(self, port: int, client_port: int, since: float) -> bool:
        """Return whether the program has accepted the connection between these ports, after that time."""
        return self._opened.get((port, client_port), 0) >= since

    def latest_from(self, client_port: int) -> Exchange | None:
        """Return the last exchange with the client at this port."""
        for exchange, _ in reversed(self._exchanges):
            if exchange.client_port == client_port:
                return exchange
        return None
