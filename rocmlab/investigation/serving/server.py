"""One run of a server: giving it its work, and telling when that is done."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.investigation.serving.client import (
    Address,
    GaveUp,
    ServerClient,
    authority,
    loopback_address,
)
from rocmlab.investigation.serving.pictures import pictures_in_reply
from rocmlab.investigation.serving.resend import RecordedRequest, Resender
from rocmlab.investigation.serving.tape import Tape
from rocmlab.investigation.serving.workload import Recording, Workload
from rocmlab.knowledge.applications import ServerProtocol

# A server with no client waiting has finished once it has rested so long: if its replies tell when the work
# is done, and if they may not.
REST_S, REST_UNKNOWN_S = 1.0, 6.0
START_REST_S, LONGEST_START_S = 0.5, 10.0  # before the first request, a server that listens may still load
QUEUE_POLL_S, QUEUE_REPLY_S = 0.2, 0.5
READY_POLL_S = 0.25

StartCommand = Callable[[str], Child]  # given the server's URL, starts the user's request command


@dataclass(frozen=True)
class CommandEnd:
    """How the user's request command ended."""

    status: int
    output: str


class ServerRun:
    """Follows the requests of one program run, and makes them if a `command` or a `recording` can.

    With neither, a person makes them. Call `update` as the program runs, and `close` afterwards.
    """

    def __init__(
        self,
        folder: Path,
        protocol: ServerProtocol | None,
        command: StartCommand | None,
        recording: Recording | None,
    ) -> None:
        self.workload = Workload(Tape(folder), protocol)
        self._protocol, self._command, self._recording = protocol, command, recording
        self._client = ServerClient(self.workload.tape)
        self._resender = Resender(self._client, self._address_of, self._is_resting)
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._listeners: dict[int, Address | None] = {}  # by port, in the order in which they were opened
        self._sending_began = self._sending_ended = math.inf
        self._last_busy = time.time()  # when it last worked, or kept a processor busy
        self._queue_due, self._queue_is_busy = 0.0, False
        self._problem, self._served_before = "", False
        self.command_end: CommandEnd | None = None
        self.is_done = False  # it has been given work, and has finished all of it

    def close(self) -> None:
        """Stop sending requests."""
        self._client.close()
        if self._sender.is_alive():
            self._sender.join()

    @property
    def needs_person(self) -> bool:
        """Whether somebody has to make the requests."""
        return not (self._command or self._recording)

    @property
    def ports(self) -> list[int]:
        """The ports on which the program has listened, in the order in which it opened them."""
        return list(self._listeners)

    @property
    def _address(self) -> Address | None:
        """Where the server is on loopback. A program opens its main port last."""
        requests = self.workload.work_requests
        if requests and requests[0].port in self._listeners:
            return self._listeners[requests[0].port]
        return next(filter(None, reversed(list(self._listeners.values()))), None)

    @property
    def url(self) -> str:
        """The address of the server's page, or nothing if it has none on loopback."""
        return f"http://{authority(address)}" if (address := self._address) else ""

    @property
    def began(self) -> float:
        """When it was first given work, by `time.time`, or infinity."""
        return min(self._sending_began, self.workload.began)

    @property
    def has_worked(self) -> bool:
        """Whether the server has computed since its first request for work. A loading page posts too."""
        return self.workload.worked_between(self.began)

    @property
    def was_asked(self) -> bool:
        """Whether any request has come that could matter. What the program did before was its start."""
        if self._sending_began < math.inf:
            return True
        return bool(self.workload.work_requests if self._protocol else self.workload.exchanges)

    @property
    def last_activity(self) -> float:
        """When it last worked or replied to a request for work, by `time.time`."""
        exchanges = self.workload.exchanges if self._protocol else self.workload.work_requests
        return max(self._last_busy, *(exchange.end for exchange in exchanges), 0)

    @property
    def owes_work(self) -> bool:
        """Whether a client waits for it, or its queue says that work is left."""
        is_sending = self._sending_began < math.inf and self._sending_ended == math.inf
        return is_sending or self._queue_is_busy or bool(self.workload.awaited)

    @property
    def untested(self) -> str:
        """Why the run did not get the recorded work, or nothing."""
        return self._problem or self._resender.refusal

    def update(self, addresses: Sequence[Address], serves: bool, worked: bool, is_busy: bool) -> None:
        """Take in what the program has done since the last call.

        `addresses` are all that it has listened on, and `serves` says that it waits for clients. It has
        `worked` if it made torch calls, and `is_busy` if it did that or kept a processor busy.
        """
        now = time.time()
        for host, port in addresses:
            self._listeners[port] = self._listeners.get(port) or loopback_address(host, port)
        if not (serves or self._listeners):
            return
        if worked:
            self.workload.work_times.append(now)
        if is_busy:
            self._last_busy = now
        self.workload.tape.read()
        if serves and self._served_before and not self.needs_person and self._sender.ident is None:
            self._sender.start()  # not at once: what it printed as it started must have been read
        self._served_before = serves
        has_its_work = self.workload.work_requests if self.needs_person else self._sending_ended < math.inf
        self.is_done = serves and bool(has_its_work) and self._has_finished(now)

    def _has_finished(self, now: float) -> bool:
        """Return whether the work is done: by the application's own queue, or else by a rest."""
        if self.workload.awaited or self.workload.worked_between(now - QUEUE_POLL_S):
            return False
        if self.is_done and self.last_activity < self._queue_due - QUEUE_POLL_S:
            return True  # nothing has happened since the queue was empty
        if self._protocol and self._protocol.queue and (address := self._address):
            if now < self._queue_due:
                return False
            self._queue_due = now + QUEUE_POLL_S
            asked = self._client.get(address, self._protocol.queue, QUEUE_REPLY_S)
            if not asked or asked.status == 200:  # else it has no such path, or wants a password
                reply = asked.reply.content.decode(errors="replace") if asked else ""
                self._queue_is_busy = not re.search(self._protocol.idle, reply)
                is_latest = not asked or all(work.start < now for work in self.workload.work_requests)
                return is_latest and not self._queue_is_busy
            self._queue_due, self._queue_is_busy = 0, False
        return now - self.last_activity >= self._rest_s()

    def _rest_s(self) -> float:
        """Return how long a rest shows that the server has finished."""
        recording, requests = self._recording, self.workload.work_requests
        if recording and recording.is_whole:
            return REST_S + 2 * recording.longest_pause_s
        # A reply that is the result, or an error in its place, comes when the work is over.
        last = requests[-1] if requests else None
        has_result = last and (last.status >= 500 or next(pictures_in_reply(last), None))
        is_in_websocket = last and not last.method and not last.is_closed
        return REST_S if has_result or (self._protocol and not is_in_websocket) else REST_UNKNOWN_S

    def _is_resting(self) -> bool:
        return not self.workload.awaited and time.time() - self.last_activity >= self._rest_s()

    def _address_of(self, request: RecordedRequest) -> Address | None:
        """Return where a recorded request goes: its own port, or the one that was opened in its place."""
        listeners, port = dict(self._listeners), request.exchange.port
        if port not in listeners:
            if len(listeners) <= request.listener:
                return None
            port = list(listeners)[request.listener]
        if listeners[port] is None:
            raise ConnectionError("it does not listen on loopback, and rocmlab sends requests nowhere else")
        return listeners[port]

    def _wait_until_ready(self) -> None:
        """Wait until the server takes work: by the application's own word, or else until it first rests."""
        client, protocol = self._client, self._protocol
        if protocol and protocol.ready:
            while address := self._address:
                asked = client.get(address, protocol.ready, LONGEST_START_S)
                if asked and 0 < asked.status < 500:
                    return
                client.pause(READY_POLL_S)
        elif not (protocol and protocol.queue):  # a queue holds a request until it can be served
            latest = time.time() + LONGEST_START_S
            client.wait_until(lambda: time.time() > min(self._last_busy + START_REST_S, latest))

    def _send(self) -> None:
        """Make the run's requests. This is the work of a thread of its own."""
        with suppress(GaveUp):
            try:
                self._wait_until_ready()
                self._sending_began = time.time()
                if self._command:
                    self._run_command(self._command)
                elif self._recording:
                    self._resender.send_all(self._recording.requests)
            except OSError as error:
                self._problem = f"the requests could not be sent again: {error.strerror or error}"
            self.workload.tape.read()
            self._sending_ended = time.time()

    def _run_command(self, start: StartCommand) -> None:
        with start(self.url) as command:
            self._client.wait_until(lambda: command.wait(0))
        self.command_end = CommandEnd(1 if command.status is None else command.status, command.output)
