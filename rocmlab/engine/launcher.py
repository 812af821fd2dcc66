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
from rocmlab.model.side_environment import SideEnvironment

EnvKey = tuple[tuple[str, Optional[str]], ...]

CAN_FORK = sys.platform == "linux"
MOST_STANDBY = 6  # each holds an imported torch: 250 MB on a CPU build, about 1 GB on ROCm
STANDBY_ROOM = 2 << 30  # free memory for each one that is started before it is needed

_imports: WeakSet[Worker] = WeakSet()  # of every pool, since any of them can disturb a timing
_imports_lock = threading.Lock()


def wait_for_imports(stop: Stop) -> None:
    """Wait until no import of torch is under way."""
    with _imports_lock:
        workers = list(_imports)
    for worker in workers:
        worker.ready(stop)


class _WaitingTime(threading.local):
    """How long each thread has waited for new workers."""

    seconds = 0.0


_waiting_time = _WaitingTime()


def work_clock() -> float:
    """Return the time by a clock that stands still while this thread waits for a new worker."""
    return time.monotonic() - _waiting_time.seconds


def _room_for_imports() -> int:
    """Return how many imports of torch may be started before anybody waits for them."""
    return min(MOST_STANDBY - 1, psutil.virtual_memory().available // STANDBY_ROOM)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


class _Standby:
    """A process that has imported torch and done nothing else. It is forked, or else used up."""

    def __init__(self, python: str, side: SideEnvironment | None, env: Env, fork: bool) -> None:
        wanted = {**os.environ, **NOT_INHERITED, **env}
        environ = {name: value for name, value in wanted.items() if value is not None}
        self.channel: socket.socket | None = None  # carries each fork's pipes to the process
        if not fork:
            self.worker = Worker.spawn(python, environ, side=side)
        else:
            self.channel, theirs = socket.socketpair()
            with theirs:
                self.channel_fd = theirs.fileno()
                self.worker = Worker.spawn(python, environ, [self.channel_fd], side)
        with _imports_lock:
            _imports.add(self.worker)

    @property
    def has_died(self) -> bool:
        """Whether it imported torch, and has ended since."""
        started = self.worker.started
        return started is not None and not started.failure and not self.worker.alive

    def fork(self, env: Env) -> Worker | None:
        """Return a fork of this process with the variables `env`, or None if there can be none."""
        if sys.platform != "linux" or self.channel is None:
            return None
        (their_in, requests), (replies, their_out), (log, their_err) = os.pipe(), os.pipe(), os.pipe()
        child = Worker(os.fdopen(requests, "wb", 0), os.fdopen(replies, "rb", 0), os.fdopen(log, "rb", 0))
        try:
            socket.send_fds(self.channel, [b"."], [their_in, their_out, their_err])
            failed = self.worker.call(
                "zygote.fork", {"socket_fd": self.channel_fd, "env": dict(env)}, START_S, Stop()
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
        if self.channel:
            self.channel.close()


class WorkerLauncher:
    """The source of fresh workers for one Python.

    A fork takes 20 ms and an import takes seconds, but a fork only sees variables that are read late. So
    there is one standby process for each setting of those that are read early. Every worker has the
    `inherited` variables, as if the lab had been started with them.
    """

    def __init__(
        self, python: str, side: SideEnvironment | None = None, inherited: Env | None = None
    ) -> None:
        self.python, self.side, self.inherited = python, side, inherited or {}
        self.forks = CAN_FORK
        self._standby: dict[EnvKey, _Standby] = {}
        self._spares: list[_Standby] = []  # without fork, further ones for one key
        self._spares_key: EnvKey = ()
        self._lock = threading.RLock()

    def changed(self, env: Env) -> Env:
        """Return the variables of `env` that a worker would not have anyway."""
        usual = {**os.environ, **self.inherited}
        return {name: value for name, value in env.items() if usual.get(name) != value}

    def _new_standby(self, key: EnvKey) -> _Standby:
        return _Standby(self.python, self.side, {**self.inherited, **dict(key)}, self.forks)

    def _key(self, env: Env) -> EnvKey:
        """Return the variables of `env` that a worker must have from the start of its interpreter."""
        changed = self.changed(env)
        if self.forks:
            changed = {name: value for name, value in changed.items() if needs_fresh_interpreter(name)}
        return tuple(sorted(changed.items()))

    def _standby_for(self, key: EnvKey) -> _Standby:
        """Return the standby process for `key`, starting one if need be. The longest unused makes room."""
        standby = self._standby.pop(key, None)
        if not standby and self._spares and key == self._spares_key:
            standby = self._spares.pop(0)
        if standby and standby.has_died:
            standby.close()
            standby = None
        self._standby[key] = standby = standby or self._new_standby(key)
        while len(self._standby) > MOST_STANDBY:
            self._standby.pop(next(iter(self._standby))).close()
        return standby

    def warm(self, envs: Iterable[Env]) -> None:
        """Begin importing torch for the first few of these, all at once."""
        with self._lock:
            for key in list(dict.fromkeys(map(self._key, envs)))[: _room_for_imports()]:
                self._standby_for(key)

    def start_ahead(self, env: Env, count: int) -> None:
        """Without fork, begin the imports for the next of `count` launches, and end those beyond them.

        They start together, one for each core. A timing waits for every import, so one that began at each
        launch would put them all in a row again.
        """
        if self.forks:
            return
        with self._lock:
            key = self._key(env)
            if key in self._standby:
                count -= 1
            count = max(0, count)
            useful_spares = count if key == self._spares_key else 0
            while len(self._spares) > useful_spares:
                self._spares.pop().close()
            self._spares_key, cores = key, _cores()
            # A last one on its own would leave the other cores idle.
            together = min(count if count <= cores + 1 else cores, _room_for_imports())
            if not self._spares or together == count:
                for _ in range(together - len(self._spares)):
                    self._spares.append(self._new_standby(key))

    def launch(self, env: Env, stop: Stop) -> Worker:
        """Return a worker that has run nothing. If torch failed to import, every call to it says so."""
        with self._lock:
            key = self._key(env)
            standby = self._standby_for(key)
            began = time.monotonic()
            failed = standby.worker.ready(stop).failure
            _waiting_time.seconds += time.monotonic() - began
            if failed or not self.forks:
                del self._standby[key]
                if standby.channel:
                    standby.channel.close()
                return standby.worker
            can_fork = standby.worker.call("zygote.can_fork", {}, START_S, Stop()).value
            if can_fork and (child := standby.fork(env)):
                return child
            self.forks = False
            self.close()
            return self.launch(env, stop)

    def close(self) -> None:
        while self._standby:
            self._standby.popitem()[1].close()
        while self._spares:
            self._spares.pop().close()
