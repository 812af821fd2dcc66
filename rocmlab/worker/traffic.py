"""Writes down what a server is asked over TCP, and what it replies, for `investigation/serving/tape.py`.

A run's launcher loads this file by its path, so it imports nothing of rocmlab. It hooks Python's sockets, and
the servers of asyncio and uvloop, which read in native code. Encrypted connections are left alone.
"""

from __future__ import annotations

import _thread
import functools
import itertools
import os
import struct
import sys
import time
import weakref
from contextlib import suppress
from typing import Any, Callable

TCP_FAMILIES = (2, 10, 23, 30)  # the address families of IPv4, and of IPv6 on each system
# A record is this header and then its data: the time, the kind, the connection's number, the data's length.
HEADER = struct.Struct("<dBII")
PORTS = struct.Struct("<HH")  # the data of OPENED and CONNECTED: the server's port, and the client's
OPENED, RECEIVED, SENT, CLOSED = range(4)
CONNECTED = 4  # the program itself is a client
UNREADABLE = 5  # a client has come whose requests cannot be written down
MOST_RECEIVED, MOST_SENT = 256 << 20, 64 << 20  # bytes of one connection that are written down


class _TapedConnection:
    """One client's connection to the server."""

    def __init__(self, tape: TapeWriter, own_address: Any, client_address: Any) -> None:
        self.tape, self.number = tape, next(tape.numbers)
        self.room = {RECEIVED: MOST_RECEIVED, SENT: MOST_SENT}
        tape.write(OPENED, self.number, PORTS.pack(own_address[1], client_address[1]))

    def note(self, kind: int, data: Any) -> None:
        """Write down bytes that were RECEIVED or SENT. Past the limit, the connection counts as closed."""
        if data and self.room[kind] >= 0:
            self.room[kind] -= len(data)
            if self.room[kind] >= 0:
                self.tape.write(kind, self.number, bytes(data))
            else:
                self.close()

    def close(self) -> None:
        self.tape.write(CLOSED, self.number)


class _Proxy:
    """Passes for the object `real`, also to `isinstance`, but for the methods that a subclass defines."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)


class _TapedTransport(_Proxy):
    """The sending side of a connection in asyncio."""

    connection: _TapedConnection

    def write(self, data: Any) -> None:
        self.connection.note(SENT, data)
        self._real.write(data)

    def writelines(self, pieces: Any) -> None:
        self.write(b"".join(pieces))

    def set_protocol(self, protocol: Any) -> None:
        """Go on taping when the server hands the connection over, as it does for a WebSocket."""
        if type(protocol) is not _TapedProtocol and not hasattr(protocol, "get_buffer"):
            protocol = _TapedProtocol(protocol)
            protocol.connection = self.connection
        self._real.set_protocol(protocol)


class _TapedProtocol(_Proxy):
    """The receiving side of a connection in asyncio."""

    tape: TapeWriter
    connection: _TapedConnection | None = None

    def connection_made(self, transport: Any) -> None:
        addresses = [transport.get_extra_info(name) for name in ("sockname", "peername")]
        if all(isinstance(address, tuple) for address in addresses):  # the client may have left already
            transport = _TapedTransport(transport)
            transport.connection = self.connection = _TapedConnection(self.tape, *addresses)
        self._real.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.connection:
            self.connection.note(RECEIVED, data)
        self._real.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.connection:
            self.connection.close()
        self._real.connection_lost(error)


def _call_after(kind: Any, name: str, action: Callable[..., None]) -> None:
    """Have `action` called after a class's method, with the object, the result and the arguments."""
    method = getattr(kind, name)

    @functools.wraps(method)
    def with_action(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        action(self, result, *args, *kwargs.values())
        return result

    setattr(kind, name, with_action)


class TapeWriter:
    """Writes this process's traffic to a file in `folder`. `report` tells the lab where it listens."""

    def __init__(self, folder: str, report: Callable[..., None]) -> None:
        self.folder, self.report = folder, report
        self.numbers = itertools.count()
        self._connections: weakref.WeakKeyDictionary[Any, _TapedConnection] = weakref.WeakKeyDictionary()
        self._listeners: weakref.WeakKeyDictionary[Any, Any] = (
            weakref.WeakKeyDictionary()
        )  # each reports its end
        self._tapes_sockets = False
        self._start_new_file()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._start_new_file)

    @property
    def import_actions(self) -> dict[str, Callable[[Any], None]]:
        """What to do to each module, once the program has imported it."""
        return {
            "socket": self._watch_sockets,
            "asyncio.base_events": lambda module: self._watch_loop(module.BaseEventLoop),
            "uvloop": lambda module: self._watch_loop(module.Loop),
        }

    def _start_new_file(self) -> None:
        self._path = os.path.join(self.folder, f"{time.time_ns()}-{os.getpid()}")
        self._lock = _thread.allocate_lock()

    def write(self, kind: int, number: int, data: bytes = b"") -> None:
        """Add a record. A full disk must not break the server."""
        with self._lock, suppress(OSError), open(self._path, "ab") as file:
            file.write(HEADER.pack(time.time(), kind, number, len(data)) + data)

    def _report_listener(self, listener: Any) -> None:
        if listener.family in TCP_FAMILIES:
            host, port = listener.getsockname()[:2]
            self.report(listens=[host, port])

    def _watch_sockets(self, socket: Any) -> None:
        """Report each port on which Python code listens, and note the connections that it makes itself."""
        connect = socket.socket.connect

        def on_listen(listener: Any, *rest: Any) -> None:
            if listener.family not in TCP_FAMILIES:
                return
            if not self._tapes_sockets:
                self._tapes_sockets = True
                self._tape_sockets(socket)
            self._report_listener(listener)
            port = listener.getsockname()[1]
            self._listeners[listener] = weakref.finalize(listener, self.report, stops_listening=port)

        @functools.wraps(connect)
        def noting_connect(client: Any, address: Any) -> None:
            try:
                connect(client, address)
            finally:  # a socket that does not block raises here
                with suppress(OSError, struct.error, TypeError, IndexError):
                    if client.family in TCP_FAMILIES:
                        self.write(CONNECTED, 0, PORTS.pack(address[1], client.getsockname()[1]))

        _call_after(socket.socket, "listen", on_listen)
        socket.socket.connect = noting_connect

    def _tape_sockets(self, socket: Any) -> None:
        """Write down the traffic of each socket that `accept` returns from now on."""
        connections = self._connections

        def on_accept(listener: Any, accepted: tuple[Any, Any]) -> None:
            is_asyncios = sys._getframe(2).f_code.co_name == "_accept_connection"  # its protocol is taped
            if listener.family in TCP_FAMILIES and not is_asyncios:
                connections[accepted[0]] = _TapedConnection(self, listener.getsockname(), accepted[1])

        def on_recv(own: Any, data: bytes, size: int, flags: int = 0) -> None:
            if own in connections and not flags & socket.MSG_PEEK:
                connections[own].note(RECEIVED, data)

        def on_recv_into(own: Any, count: int, buffer: Any, size: int = 0, flags: int = 0) -> None:
            if own in connections:
                on_recv(own, bytes(memoryview(buffer).cast("B")[:count]), count, flags)

        def on_send(own: Any, count: int | None, data: Any, flags: int = 0) -> None:
            if own in connections:
                connections[own].note(SENT, bytes(data)[:count])

        def on_close(own: Any, *rest: Any) -> None:
            if own in connections:
                connections.pop(own).close()
            elif own in self._listeners:
                self._listeners.pop(own)()

        def on_detach(own: Any, *rest: Any) -> None:  # TLS takes it over, or another process
            if connections.pop(own, None):
                self.write(UNREADABLE, 0)
            elif own in self._listeners:
                self._listeners.pop(own).detach()

        actions: dict[str, Callable[..., None]] = {
            "detach": on_detach,
            "accept": on_accept,
            "recv": on_recv,
            "recv_into": on_recv_into,
            "send": on_send,
            "sendall": on_send,
            "_real_close": on_close,
        }
        for name, action in actions.items():
            _call_after(socket.socket, name, action)

    def _watch_loop(self, kind: Any) -> None:
        """Write down the traffic of the servers that a class of event loops creates."""
        create_server = kind.create_server

        @functools.wraps(create_server)
        async def taping(loop: Any, protocol_factory: Any, *args: Any, **kwargs: Any) -> Any:
            def make_protocol() -> Any:
                protocol = protocol_factory()
                if kwargs.get("ssl") or hasattr(protocol, "get_buffer"):
                    self.write(UNREADABLE, 0)
                    return protocol
                taped = _TapedProtocol(protocol)
                taped.tape = self
                return taped

            server = await create_server(loop, make_protocol, *args, **kwargs)
            for listener in server.sockets:
                self._report_listener(listener)
            return server

        kind.create_server = taping
