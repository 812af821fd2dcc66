"""The workers of a pool: lending a warm one or a fresh one, each with its own copy of MIOpen's database."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.engine.databases import Copies
from rocmlab.engine.launcher import Launcher, settle
from rocmlab.engine.process import START_S, Reply, Worker
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Case, Env
from rocmlab.model.codec import decode_result
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

TIMEOUT_S = 120.0
MOST_IDLE = 4  # for each device; each holds a GPU context
# Cases, after which a worker is replaced. It bounds the suspects of an order-dependent failure.
MOST_HISTORY = 500


@dataclass(frozen=True)
class Options:
    timing: bool = True
    timeout: float = TIMEOUT_S
    prelude: str = ""  # Python to run right after `import torch`: a workaround on trial
    fresh: bool = False  # use a worker that has run nothing
    stop: Stop = field(default_factory=Stop)
    # The caller makes sure of what it hears: a worker serves on after an error, and gets no second opinion.
    reuse: bool = False
    undo: bool = False  # with `reuse`: take the prelude back first, for the worker's last case

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, (int, float)) or not self.timeout > 0:
            raise LabError(f"timeout must be a positive number of seconds, not {self.timeout!r}")


@dataclass(frozen=True)
class Attempt:
    result: Result
    reply: Reply
    earlier: tuple[Case, ...]  # the cases that its worker had run before


def _setting(env: Env, prelude: str) -> Hashable:
    return prelude, *sorted(item for item in env.items() if os.environ.get(item[0]) != item[1])


def _give(worker: Worker, databases: Mapping[str, str], stop: Stop) -> Reply:
    """Not at its start: where there is no fork, each new folder would cost an import of torch."""
    if databases:
        return worker.call("serve.set_variables", {"variables": databases}, START_S, stop)
    return Reply()


def _paste(worker: Worker, options: Options) -> Reply:
    """Put the prelude in force, or out of it."""
    reply, paste = Reply(), "undo.paste" if options.reuse else "execute.paste"
    if options.prelude and not worker.history:
        reply = worker.call(paste, {"source": options.prelude}, options.timeout, options.stop)
    if options.undo and not reply.failure:
        reply = worker.call("undo.undo", {}, options.timeout, options.stop)
    return reply


def _will_do(worker: Worker, options: Options) -> bool:
    most = 1 if options.fresh else MOST_HISTORY
    return worker.alive and len(worker.history) < most and (options.reuse or not worker.raised)


def _survived(worker: Worker, device: str, options: Options) -> bool:
    """An error can poison the GPU context."""
    worker.raised = True
    return bool(worker.call("execute.works", {"device": device}, options.timeout, options.stop).value)


class Workers:
    def __init__(self, python: str) -> None:
        self.launcher, self._copies = Launcher(python), Copies()
        self._idle: defaultdict[str, dict[tuple[str, Hashable], Worker]] = defaultdict(dict)

    def rest(self) -> None:
        for idle in list(self._idle.values()):
            while idle:
                idle.popitem()[1].close()

    def close(self) -> None:
        self.rest()
        self.launcher.close()
        self._copies.close()

    def keep(self, worker: Worker, function: str, device: str, env: Env, prelude: str = "") -> None:
        idle, key = self._idle[device], (function, _setting(env, prelude))
        if replaced := idle.pop(key, None):
            replaced.close()
        idle[key] = worker
        while len(idle) > MOST_IDLE:
            idle.pop(next(iter(idle))).close()

    def expect(self, env: Env, count: int) -> None:
        setting = _setting(env, "")
        idle = (item for each in list(self._idle.values()) for item in list(each.items()))
        self.launcher.expect(env, count - sum(key[1] == setting and not one.history for key, one in idle))

    def forget(self, case: Case, machine: Machine, options: Options) -> None:
        """Drop what MIOpen has learnt with this setting, and the workers that know it."""
        setting, idle = _setting(case.env, options.prelude), self._idle[machine.device]
        if (machine.device, setting) in self._copies:
            for key in [key for key in idle if key[1] == setting]:
                idle.pop(key).close()
            self._copies.drop((machine.device, setting))

    @contextmanager
    def alone(self, env: Env, stop: Stop, rocm: bool) -> Iterator[Worker]:
        key = object()
        try:
            with closing(self.launcher.launch(env, stop)) as worker:
                _give(worker, self._copies.of(key, env) if rocm else {}, stop)
                yield worker
        finally:
            self._copies.drop(key)

    def ask(self, function: str, case: Case, machine: Machine, options: Options, **arguments: Any) -> Attempt:
        """Each `function` has workers of its own."""
        device, stop, setting = machine.device, options.stop, _setting(case.env, options.prelude)
        worker, reply = self._idle[device].pop((function, setting), None), Reply()
        if worker and not _will_do(worker, options):
            worker.close()
            worker = None
        try:
            worker = worker or self.launcher.launch(case.env, stop)
            if not worker.history and machine.kind == "rocm":
                reply = _give(worker, self._copies.of((device, setting), case.env), stop)
            if not reply.failure:
                reply = _paste(worker, options)
            if options.timing:
                settle(stop)
            if not reply.failure:
                request = {"case": case.to_json(), "device": device, **arguments}
                reply = worker.call(function, request, options.timeout, stop)
        except BaseException:
            if worker:
                worker.close()
            raise
        result = (
            Result(case, reply.failure, message=reply.message)
            if reply.failure
            else decode_result(reply.value)
        )
        imported = worker.started.log if worker.started and worker.started is not reply else ""
        result = replace(result, log=(imported if result.is_finding else "") + reply.log)
        earlier = tuple(worker.history)
        worker.history.append(case)
        if not options.undo and (
            result.verdict in ("pass", "wrong", "unsupported")
            or (options.reuse and not reply.failure and _survived(worker, device, options))
        ):
            self.keep(worker, function, device, case.env, options.prelude)
        else:
            worker.close()
        return Attempt(result, reply, earlier)
