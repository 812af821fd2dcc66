"""Making fresh workers whose environment is really the one asked for."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from typing import Optional
from weakref import WeakSet

import psutil

from rocmlab.engine.child import NOT_INHERITED
from rocmlab.engine.process import START_S, Worker
from rocmlab.engine.stop import Stop
from rocmlab.knowledge.variables import needs_fresh_interpreter
from rocmlab.model.case import Env

EnvKey = tuple[tuple[str, Optional[str]], ...]

CAN_FORK = sys.platform == "linux"
MOST_STANDBY = 6  # each holds an imported torch: 250 MB on a CPU build, about 1 GB on ROCm
STANDBY_ROOM = 2 << 30  # free memory for each one that is started before it is needed

_imports: WeakSet[Worker] = WeakSet()  # of every pool, since any of them can disturb a timing
_imports_lock = threading.Lock()


def settle(stop: Stop) -> None:
    """Wait until no import of torch is under way."""
    with _imports_lock:
        workers = list(_imports)
    for worker in workers:
        worker.ready(stop)


class _Waited(threading.local):
    seconds = 0.0


_waited = _Waited()


def work_clock() -> float:
    """A clock that stands still while this thread waits for a new worker."""
    return time.monotonic() - _waited.seconds


def _room() -> int:
    """For how many more imports of torch that nobody waits for yet."""
    return min(MOST_STANDBY - 1, psutil.virtual_memory().available // STANDBY_ROOM)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


class _Standby:
    """A process that has imported torch and done nothing else. It is forked, or else used up."""

    def __init__(self, python: str, env: Env, fork: bool) -> None:
        wanted = {**os.environ, **NOT_INHERITED, **env}
        environ = {name: value for name, value in wanted.items() if value is not None}
        self.line: socket.socket | None = None
        if not fork:
            self.worker = Worker.spawn(python, environ)
        else:
            self.line, theirs = socket.socketpair()
            with theirs:
                self.fd = theirs.fileno()
                self.worker = Worker.spawn(python, environ, [self.fd])
        with _imports_lock:
            _imports.add(self.worker)

    def fork(self, env: Env) -> Worker | None:
        if sys.platform != "linux" or self.line is None:
            return None
        (their_in, requests), (replies, their_out), (log, their_err) = os.pipe(), os.pipe(), os.pipe()
        child = Worker(os.fdopen(requests, "wb", 0), os.fdopen(replies, "rb", 0), os.fdopen(log, "rb", 0))
        try:
            socket.send_fds(self.line, [b"."], [their_in, their_out, their_err])
            failed = self.worker.call(
                "zygote.fork", {"socket_fd": self.fd, "env": dict(env)}, START_S, Stop()
            ).failure
        except OSError:
            failed = "crash"
        finally:
            for descriptor in (their_in, their_out, their_err):
                os.close(descriptor)
        if failed:
            self.close()
            child.close()
            return None
        assert self.worker.started
        child.ready(Stop())
        child.started = self.worker.started  # with what the import printed
        return child

    def close(self) -> None:
        self.worker.close()
        if self.line:
            self.line.close()


class Launcher:
    """A fork takes 20 ms and an import takes seconds, but a fork only sees variables that are read late."""

    def __init__(self, python: str) -> None:
        self.python = python
        self.forks = CAN_FORK
        self._standby: dict[EnvKey, _Standby] = {}
        self._spares: list[_Standby] = []  # without fork, further ones for one key
        self._spared: EnvKey = ()
        self._lock = threading.RLock()

    def _key(self, env: Env) -> EnvKey:
        changed = {name: value for name, value in env.items() if os.environ.get(name) != value}
        return tuple(
            sorted(item for item in changed.items() if not self.forks or needs_fresh_interpreter(item[0]))
        )

    def _ensure(self, key: EnvKey) -> _Standby:
        standby = self._standby.pop(key, None)
        if not standby and self._spares and key == self._spared:
            standby = self._spares.pop(0)
        if (
            standby
            and standby.worker.started
            and not standby.worker.started.failure
            and not standby.worker.alive
        ):
            standby.close()
            standby = None
        self._standby[key] = standby = standby or _Standby(self.python, dict(key), self.forks)
        while len(self._standby) > MOST_STANDBY:
            self._standby.pop(next(iter(self._standby))).close()
        return standby

    def warm(self, envs: Iterable[Env]) -> None:
        """Begin importing torch for the first few of these, all at once."""
        with self._lock:
            for key in list(dict.fromkeys(map(self._key, envs)))[: _room()]:
                self._ensure(key)

    def expect(self, env: Env, count: int) -> None:
        """Without fork, begin the imports for the next of `count` launches, and end those beyond them.

        They start together, one for each core. A timing waits for every import, so one that began at each
        launch would put them all in a row again.
        """
        if self.forks:
            return
        with self._lock:
            key = self._key(env)
            count = max(0, count - (key in self._standby))
            while len(self._spares) > (count if key == self._spared else 0):
                self._spares.pop().close()
            self._spared, cores = key, _cores()
            # A last one on its own would leave the other cores idle.
            together = min(count if count <= cores + 1 else cores, _room())
            if not self._spares or together == count:
                for _ in range(together - len(self._spares)):
                    self._spares.append(_Standby(self.python, dict(key), fork=False))

    def launch(self, env: Env, stop: Stop) -> Worker:
        """A worker that has run nothing. If torch failed to import, every call to it says so."""
        with self._lock:
            key = self._key(env)
            standby = self._ensure(key)
            began = time.monotonic()
            failed = standby.worker.ready(stop).failure
            _waited.seconds += time.monotonic() - began
            if failed or not self.forks:
                del self._standby[key]
                if standby.line:
                    standby.line.close()
                return standby.worker
            if standby.worker.call("zygote.can_fork", {}, START_S, Stop()).value and (
                child := standby.fork(env)
            ):
                return child
            self.forks = False
            self.close()
            return self.launch(env, stop)

    def close(self) -> None:
        while self._standby:
            self._standby.popitem()[1].close()
        while self._spares:
            self._spares.pop().close()
