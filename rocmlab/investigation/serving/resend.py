"""Sending a run's recorded requests to a later run, in the order and with the waits that they had."""

from __future__ import annotations

import re
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from rocmlab.investigation.serving.client import Address, ServerClient
from rocmlab.investigation.serving.exchange import Exchange, JsonPath, json_texts

_IDENTIFIER = re.compile(r"(?=.*\d)[^\r\n]{6,400}")  # what a server makes up, as against a word like "done"
_RECOMPUTED = (b"content-length", b"transfer-encoding", b"expect")


@dataclass(frozen=True)
class RecordedRequest:
    """A request to send again. The exchange also has the reply that it got at first."""

    exchange: Exchange
    listener: int  # which of the program's ports it went to, in the order in which they were opened
    after_work: bool = False  # it came once the server had finished its work, as when a result is fetched


def _made_up_texts(exchange: Exchange) -> dict[JsonPath, str]:
    """Return what a reply says that a later request may repeat: its strings, its cookies and its redirect."""
    reply = exchange.reply
    texts = json_texts(reply.content) or {("body",): reply.content[:400].decode("latin-1").strip()}
    for cookie in reply.headers(b"set-cookie"):
        name, _, value = cookie.decode("latin-1").partition(";")[0].partition("=")
        texts["cookie", name] = value
    for location in reply.headers(b"location"):
        texts["location",] = re.sub(r"^\w+://[^/]*", "", location.decode("latin-1"))
    return texts


class _Renames:
    """The ids, file names and cookies that this run's server has made up, by those of the recorded one."""

    def __init__(self) -> None:
        self._new: dict[bytes, bytes] = {}

    def learn(self, recorded: Exchange, resent: Exchange) -> None:
        """Note what stands in the new reply where the recorded one had something else."""
        new_texts = _made_up_texts(resent)
        for place, old in _made_up_texts(recorded).items():
            new = new_texts.get(place, old)
            if new != old and _IDENTIFIER.fullmatch(old) and "\n" not in new and "\r" not in new:
                for spelt_old, spelt_new in zip(self._spellings(old), self._spellings(new)):
                    self._new[spelt_old] = spelt_new

    @staticmethod
    def _spellings(text: str) -> Iterator[bytes]:
        """Yield a text as it stands in a query, in a path, in JSON and by itself."""
        plain = text.encode(errors="replace")
        yield from (
            quote(plain, safe="").encode(),
            quote(plain).encode(),
            plain.replace(b"\\", b"\\\\"),
            plain,
        )

    def apply(self, data: bytes) -> bytes:
        """Return a part of a request with the new names."""
        if not self._new:
            return data
        pattern = b"|".join(map(re.escape, sorted(self._new, key=len, reverse=True)))
        return re.sub(pattern, lambda old: self._new[old[0]], data)


def _http_request(recorded: Exchange, port: int, renames: _Renames) -> bytes:
    """Return a recorded HTTP request as it is sent to the server at `port`."""
    head, body = recorded.request.head, renames.apply(bytes(recorded.request.body))
    assert head
    target = recorded.path + (f"?{recorded.query}" if recorded.query else "")
    lines = [b"%s %s HTTP/1.1" % (recorded.method.encode(), renames.apply(target.encode("latin-1")))]
    for name, value in head.headers.raw_items():
        if name.lower() in (b"host", b"origin", b"referer"):
            lines.append(name + b": " + value.replace(b":%d" % recorded.port, b":%d" % port))
        elif name.lower() not in _RECOMPUTED:
            lines.append(name + b": " + renames.apply(value))
    if body or not recorded.only_reads:
        lines.append(b"Content-Length: %d" % len(body))
    return b"\r\n".join((*lines, b"", body))


@dataclass(frozen=True)
class _Sent:
    recorded: Exchange
    resent: Exchange
    connection: socket.socket


class Resender:
    """Sends recorded requests to one run.

    `address_of` returns where a request goes, once the program listens there. `is_resting` returns whether
    the server has finished all the work that it was given.
    """

    def __init__(
        self,
        client: ServerClient,
        address_of: Callable[[RecordedRequest], Address | None],
        is_resting: Callable[[], bool],
    ) -> None:
        self._client, self._address_of, self._is_resting = client, address_of, is_resting
        self._renames = _Renames()
        self._awaited: list[_Sent] = []
        self._connections: dict[int, socket.socket] = {}  # by the recorded client's port
        self.refusal = ""  # says which request the server took at first, and has refused now

    def send_all(self, requests: Sequence[RecordedRequest]) -> None:
        """Send each request once the replies are in that it had waited for, and wait for the last ones."""
        for request in requests:
            self._await_replies(before=request.exchange.start)
            if request.after_work:
                self._client.wait_until(self._is_resting)
            self._send(request)
        self._await_replies(before=float("inf"))

    def _send(self, request: RecordedRequest) -> None:
        client, recorded = self._client, request.exchange
        client.wait_until(lambda: self._address_of(request))
        address = self._address_of(request)
        assert address
        # HTTP needs no particular connection. Any other protocol goes on in its own, as a websocket does.
        if recorded.method or recorded.client_port not in self._connections:
            self._connections[recorded.client_port] = client.connect(address)
        connection = self._connections[recorded.client_port]
        data = _http_request(recorded, address[1], self._renames) if recorded.method else bytes(recorded.raw)
        try:
            sent = _Sent(recorded, client.send(connection, data), connection)
        except OSError:
            if recorded.method:
                raise
            return  # the server has hung up before the client's last word
        if not recorded.is_answered and (recorded.has_reply or recorded.is_closed) and recorded.only_reads:
            return  # a stream of events may have no end
        self._awaited.append(sent)

    def _await_replies(self, before: float) -> None:
        """Wait for the replies that had come by a time of the recording, and learn their new names."""
        for sent in list(self._awaited):
            if before == float("inf") or (sent.recorded.is_answered and sent.recorded.end <= before):
                self._awaited.remove(sent)
                self._await_reply(sent)

    def _await_reply(self, sent: _Sent) -> None:
        recorded, resent = sent.recorded, sent.resent
        if not (recorded.method or recorded.is_answered):
            return  # in another protocol, a message need not have a reply
        self._client.wait_until(lambda: not resent.is_open)
        if recorded.method and resent.status != 101:
            self._client.hang_up(sent.connection)
        if 400 <= resent.status < 500 and not recorded.only_reads:
            self.refusal = self.refusal or f"it refused {recorded.line} this time, with {resent.status}"
        self._renames.learn(recorded, resent)
