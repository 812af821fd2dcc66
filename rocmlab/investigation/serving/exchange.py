"""One request to a server and its reply, parsed as their bytes come in."""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h11

JsonPath = tuple[str | int, ...]
OTHER_PROTOCOL = "a request"  # the `line` of one that is not HTTP
_LONGEST_HEAD = 1 << 20


def _texts_in(value: Any, path: JsonPath) -> Iterator[tuple[JsonPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, (dict, list)):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts_in(member, (*path, key))


def json_texts(body: bytes) -> dict[JsonPath, str]:
    """Return each string of a JSON body by its place. In a stream of events, the last at each place wins."""
    events = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    texts: dict[JsonPath, str] = {}
    for message in events or [body]:
        with suppress(ValueError, RecursionError):
            texts.update(_texts_in(json.loads(message), ()))
    return texts


class HttpMessage:
    """A request or a reply, as far as it has come. `head` is None until that is whole and is HTTP."""

    def __init__(self, parser: h11.Connection) -> None:
        self._parser = parser
        self.head: h11.Request | h11.Response | h11.InformationalResponse | None = None
        self.body = bytearray()
        self.is_whole = self.is_broken = False

    def add(self, data: bytes) -> None:
        """Take in more bytes. Empty ones say that the connection has closed."""
        if self.is_whole or self.is_broken:
            return
        try:
            self._parser.receive_data(data)
            while not self.is_whole and isinstance(event := self._parser.next_event(), h11.Event):
                self._take(event)
        except h11.ProtocolError:
            self.is_broken = True

    def _take(self, event: h11.Event) -> None:
        if isinstance(event, (h11.Request, h11.Response)):
            self.head = event
        elif isinstance(event, h11.InformationalResponse) and event.status_code == 101:  # a websocket begins
            self.head, self.is_whole = event, True
        elif isinstance(event, h11.Data):
            self.body += event.data
        elif isinstance(event, h11.EndOfMessage):
            self.is_whole = True
        elif isinstance(event, h11.ConnectionClosed):
            raise h11.RemoteProtocolError("it was cut short")

    def headers(self, name: bytes) -> list[bytes]:
        """Return the values of a header, whose name is given in lower case."""
        return [value for key, value in (self.head.headers if self.head else ()) if key == name]

    @property
    def content(self) -> bytes:
        """The body, unpacked if it came packed."""
        if self.headers(b"content-encoding") == [b"gzip"]:
            with suppress(OSError, EOFError, zlib.error):
                return gzip.decompress(self.body)
        return bytes(self.body)


class Exchange:
    """A request and its reply. In another protocol than HTTP, they are one turn of each side.

    Times are by `time.time`. `client_port` and `port` are the two ends of its connection. In a WebSocket,
    `line` is that of the request which opened it.
    """

    def __init__(self, port: int, client_port: int, start: float, line: str = "") -> None:
        self.port, self.client_port = port, client_port
        self.line = line or OTHER_PROTOCOL  # the method and the path, as in `POST /prompt`
        self.start = self.end = start  # of its first byte, and of its last so far
        self.raw = bytearray()  # all of the request, unless that is HTTP
        self.request = HttpMessage(h11.Connection(h11.SERVER, _LONGEST_HEAD))
        self._reply_parser = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        self.reply = HttpMessage(self._reply_parser)
        self.method = self.path = self.query = ""  # empty unless it is HTTP
        self.has_reply = self.is_closed = False

    def add_request(self, data: bytes, time: float) -> None:
        """Take in bytes that the server has received."""
        self.end = time
        self.request.add(data)
        if self.method:
            return
        self.raw += data
        if isinstance(head := self.request.head, h11.Request):
            self.method, self.raw = head.method.decode(), bytearray()
            self.path, _, self.query = head.target.decode("latin-1").partition("?")
            self.line = f"{self.method} {self.path}"
            # The method decides whether a reply has a body, and only an upgrade may be answered by one.
            upgrade = [(b"upgrade", value) for value in self.request.headers(b"upgrade")]
            self._reply_parser.send(
                h11.Request(method=head.method, target="/", headers=[(b"host", b"x"), *upgrade])
            )

    def add_reply(self, data: bytes, time: float) -> None:
        """Take in bytes that the server has sent."""
        if not self.reply.is_whole:  # a websocket goes on
            self.end = time
        if self.method:
            self.reply.add(data)
        self.has_reply = not self.method or self.reply.head is not None or self.reply.is_broken

    def close(self) -> None:
        """Note that the connection has closed, which ends a reply that did not give its length."""
        if self.method:
            self.reply.add(b"")
        self.is_closed = True

    @property
    def status(self) -> int:
        """The reply's status, or 0 if it has none."""
        return int(getattr(self.reply.head, "status_code", 0))

    @property
    def is_answered(self) -> bool:
        """Whether all of its reply has been sent."""
        return self.reply.is_whole if self.method and not self.reply.is_broken else self.has_reply

    @property
    def is_open(self) -> bool:
        """Whether its client is still waiting for the reply, or for the rest of it."""
        return not (self.is_answered or self.is_closed)

    @property
    def only_reads(self) -> bool:
        """Whether its method is one that is meant to change nothing."""
        return self.method in ("GET", "HEAD", "OPTIONS")
