"""Which of a run's exchanges gave the server work, how that turned out, and what is kept to send again."""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from rocmlab.engine.log import decoded
from rocmlab.investigation.serving.exchange import OTHER_PROTOCOL, Exchange, json_texts
from rocmlab.investigation.serving.resend import RecordedRequest
from rocmlab.investigation.serving.tape import Tape
from rocmlab.knowledge.applications import ServerProtocol
from rocmlab.privacy.arguments import is_secret

LAG_S = 0.3  # from a torch call until the lab has seen it
_NOT_YET_UP = 503
_FREE_TEXT = re.compile(r"(?i)text|prompt|content|input|query|message|data")  # the names of such fields
_SHORTEST_PRIVATE = 6
_HEADERS_WITH_SECRETS = (b"authorization", b"cookie", b"x-api-key")


@dataclass(frozen=True, repr=False)
class Recording:
    """The requests that a user has made once. They are private, and stay in the lab's memory."""

    requests: tuple[RecordedRequest, ...]
    longest_pause_s: float  # in the server's work, while no client was waiting for it
    is_whole: bool  # no failure cut that work short, so it has no longer pause


def private_texts(exchange: Exchange) -> Iterator[str]:
    """Yield what a server might print of a request, and must stay out of logs: prompts, keys, the query."""
    fields = [
        (str(path[-1]) if path else "", text) for path, text in json_texts(exchange.request.content).items()
    ]
    fields += parse_qsl(exchange.query)
    texts = [
        text
        for name, text in fields
        if " " in text or _FREE_TEXT.search(name) or is_secret(name, text) or name.isdigit()
    ]
    texts += [exchange.query, *decoded(bytes(exchange.raw[:4096])).splitlines()]
    for name in _HEADERS_WITH_SECRETS:
        texts += (decoded(value).removeprefix("Bearer ") for value in exchange.request.headers(name))
    return (text.strip() for text in texts if len(text.strip()) >= _SHORTEST_PRIVATE)


@dataclass
class Workload:
    """What one run's server was asked, beside the times at which it was seen to work.

    A known application's `protocol` says which requests matter. Of any other server, all are kept.
    """

    tape: Tape
    protocol: ServerProtocol | None
    work_times: list[float] = field(default_factory=list)  # by `time.time`

    def worked_between(self, start: float, end: float = math.inf) -> bool:
        """Return whether the server was seen to work between two times."""
        at = bisect.bisect_left(self.work_times, start)
        return at < len(self.work_times) and self.work_times[at] <= end

    def _matters(self, exchange: Exchange) -> bool:
        if 400 <= exchange.status < 500:
            return False
        if not self.protocol:
            return True
        return any(re.fullmatch(line, exchange.line) for line in (*self.protocol.work, *self.protocol.also))

    def _gives_work(self, exchange: Exchange) -> bool:
        if self.protocol:
            return any(re.fullmatch(line, exchange.line) for line in self.protocol.work)
        end = math.inf if exchange.is_open and not exchange.has_reply else exchange.end + LAG_S
        return bool(exchange.method and not exchange.only_reads) or self.worked_between(exchange.start, end)

    @property
    def exchanges(self) -> list[Exchange]:
        """The exchanges that matter, the earliest first."""
        return list(filter(self._matters, self.tape.exchanges))

    @property
    def work_requests(self) -> list[Exchange]:
        """The exchanges that gave the server work, or may have, the earliest first."""
        return list(filter(self._gives_work, self.exchanges))

    @property
    def began(self) -> float:
        """When the first request for work came, or infinity."""
        return min((exchange.start for exchange in self.work_requests), default=math.inf)

    @property
    def awaited(self) -> list[Exchange]:
        """The exchanges whose clients still wait for work. A page's endless stream of events is none."""
        return [
            exchange
            for exchange in self.exchanges
            if exchange.is_open
            and (
                exchange.method or exchange.line == OTHER_PROTOCOL
            )  # a WebSocket's message need have no reply
            and (
                self.protocol
                or (self._gives_work(exchange) and not (exchange.only_reads and exchange.has_reply))
            )
        ]

    def failed_reply(self) -> str:
        """Return the first reply that tells of a failure, in words that follow the program's name."""
        patterns = self.protocol.reply_errors if self.protocol else ()
        began = self.began
        for exchange in self.exchanges:
            was_starting = exchange.status == _NOT_YET_UP and not self.worked_between(exchange.start)
            if exchange.status >= 500 and self._gives_work(exchange) and not was_starting:
                return f"answered {exchange.line} with the error {exchange.status}"
            if patterns and exchange.is_answered and exchange.start >= began:
                text = exchange.reply.content.decode(errors="replace")
                if any(re.search(pattern, text) for pattern in patterns):
                    return f"answered {exchange.line} with an error"
        return ""

    def _longest_pause_s(self) -> float:
        """Return the longest time for which the server rested, and then went on with no new request."""
        requests, began = self.work_requests, self.began
        times = sorted((*self.work_times, *(request.end for request in requests)))
        pauses = (
            after - before
            for before, after in zip(times, times[1:])
            if before >= began
            and not any(request.start < after and request.end > before for request in requests)
        )
        return max(pauses, default=0.0)

    def recording(self, ports: Sequence[int], is_whole: bool) -> Recording | None:
        """Return the requests to send to later runs, if any gave work. `ports` are the program's."""
        if not self.work_requests:
            return None
        requests, last_rest = [], self.began
        for exchange in self.exchanges:
            is_idle_poll = exchange.only_reads and not exchange.has_reply and not self._gives_work(exchange)
            if (is_idle_poll and not self.protocol) or (exchange.method and not exchange.request.is_whole):
                continue
            after_work = (
                not (self.protocol and exchange.method)
                and self.worked_between(last_rest, exchange.start + LAG_S)
                and not self.worked_between(exchange.start + LAG_S, exchange.end + 1.0)
                and exchange.start > last_rest
            )
            if after_work:
                last_rest = exchange.start + LAG_S
            listener = ports.index(exchange.port) if exchange.port in ports else 0
            requests.append(RecordedRequest(exchange, listener, after_work))
        return Recording(tuple(requests), self._longest_pause_s(), is_whole)
