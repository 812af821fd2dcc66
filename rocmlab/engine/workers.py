"""The workers of a pool: lending a warm one or a fresh one, each with its own copy of MIOpen's database."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.engine.databases import DatabaseCopies
from rocmlab.engine.launcher import WorkerLauncher, wait_for_imports
from rocmlab.engine.process import START_S, Reply, Worker
from rocmlab.engine.stop import Stop
from rocmlab.model.case import Case, Env
from rocmlab.model.codec import decode_result
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.model.side_environment import SideEnvironment

MOST_IDLE = 4  # for each device; each holds a GPU context
# Cases, after which a worker is replaced. It bounds the suspects of an order-dependent failure.
MOST_HISTORY = 500


@dataclass(frozen=True)
class CaseOptions:
    """How a worker is to run a case."""

    timing: bool = True
    timeout: float = TIMEOUT_S
    prelude: str = ""  # Python to run right after `import torch`: a workaround on trial
    fresh: bool = False  # use a worker that has run nothing
    stop: Stop = field(default_factory=Stop)
    # For `SearchRunner`, which makes sure of what it hears. With `reuse`, a worker serves on after an error,
    # and a failure in a used worker is not run again in a fresh one.
    reuse: bool = False
    undo: bool = False  # with `reuse`: take the prelude back first, for the worker's last case

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, (int, float)) or not self.timeout > 0:
            raise LabError(f"timeout must be a positive number of seconds, not {self.timeout!r}")


@dataclass(frozen=True)
class Attempt:
    """One run of a case in one worker."""

    result: Result
    reply: Reply
    earlier: tuple[Case, ...]  # the cases that its worker had run before


def result_of(case: Case, reply: Reply) -> Result:
    """Return the result that a worker sent for `case`, or the one that its failure amounts to."""
    if reply.failure:
        return Result(case, reply.failure, message=reply.message, limit_s=reply.limit_s)
    return decode_result(reply.value)


def _give_databases(worker: Worker, databases: Mapping[str, str], stop: Stop) -> Reply:
    """Point a worker at its private databases.

    That is not done at its start: where there is no fork, each new folder would cost an import of torch.
    """
    if databases:
        return worker.call("serve.set_variables", {"variables": databases}, START_S, stop)
    return Reply()


def _paste(worker: Worker, options: CaseOptions) -> Reply:
    """Put the prelude in force in a new worker, or take it back for `undo`."""
    reply, paste = Reply(), "undo.paste" if options.reuse else "execute.paste"
    if options.prelude and not worker.history:
        reply = worker.call(paste, {"source": options.prelude}, options.timeout, options.stop)
    if options.undo and not reply.failure:
        reply = worker.call("undo.undo", {}, options.timeout, options.stop)
    return reply


def _can_serve(worker: Worker, options: CaseOptions) -> bool:
    """Return whether an idle worker may run the next case."""
    most = 1 if options.fresh else MOST_HISTORY
    return worker.alive and len(worker.history) < most and (options.reuse or not worker.raised)


def _survived_error(worker: Worker, device: str, options: CaseOptions) -> bool:
    """Mark a worker as having raised, and return whether its device still works. An error can poison it."""
    worker.raised = True
    return bool(worker.call("execute.device_works", {"device": device}, options.timeout, options.stop).value)


def _is_worth_keeping(worker: Worker, attempt: Attempt, device: str, options: CaseOptions) -> bool:
    if options.undo:
        return False
    if attempt.result.verdict in ("pass", "wrong", "unsupported"):
        return True
    return options.reuse and not attempt.reply.failure and _survived_error(worker, device, options)


class Workers:
    """The idle workers of one Python, by device, function and setting."""

    def __init__(
        self, python: str, side: SideEnvironment | None = None, inherited: Env | None = None
    ) -> None:
        self.launcher, self._databases = WorkerLauncher(python, side, inherited), DatabaseCopies(inherited)
        self._idle: defaultdict[str, dict[tuple[str, Hashable], Worker]] = defaultdict(dict)

    def _setting_key(self, env: Env, prelude: str) -> Hashable:
        """Return what two cases must have in common to share a worker."""
        return prelude, *sorted(self.launcher.changed(env).items())

    def close_idle(self) -> None:
        for idle in list(self._idle.values()):
            while idle:
                idle.popitem()[1].close()

    def close(self) -> None:
        self.close_idle()
        self.launcher.close()
        self._databases.close()

    def keep(self, worker: Worker, function: str, device: str, env: Env, prelude: str = "") -> None:
        """Keep a worker for the next such case. The longest unused makes room."""
        idle, key = self._idle[device], (function, self._setting_key(env, prelude))
        if replaced := idle.pop(key, None):
            replaced.close()
        idle[key] = worker
        while len(idle) > MOST_IDLE:
            idle.pop(next(iter(idle))).close()

    def start_ahead(self, env: Env, count: int) -> None:
        """Start as many of `count` fresh workers ahead as are not waiting here already."""
        setting = self._setting_key(env, "")
        for idle in list(self._idle.values()):
            for (_, its_setting), worker in list(idle.items()):
                if its_setting == setting and not worker.history:
                    count -= 1
        self.launcher.start_ahead(env, count)

    def forget(self, case: Case, machine: Machine, options: CaseOptions) -> None:
        """Drop what MIOpen has learnt with this setting, and the workers that know it."""
        setting, idle = self._setting_key(case.env, options.prelude), self._idle[machine.device]
        if (machine.device, setting) in self._databases:
            for key in [key for key in idle if key[1] == setting]:
                idle.pop(key).close()
            self._databases.drop((machine.device, setting))

    @contextmanager
    def lend_fresh(self, env: Env, stop: Stop, rocm: bool) -> Iterator[Worker]:
        """Lend a fresh worker for a `with` block, and end it afterwards."""
        key = object()
        try:
            with closing(self.launcher.launch(env, stop)) as worker:
                _give_databases(worker, self._databases.variables_for(key, env) if rocm else {}, stop)
                yield worker
        finally:
            self._databases.drop(key)

    def run_case(
        self, function: str, case: Case, machine: Machine, options: CaseOptions, **arguments: Any
    ) -> Attempt:
        """Call the worker's `function` on a case. Each function has workers of its own."""
        device, stop, setting = machine.device, options.stop, self._setting_key(case.env, options.prelude)
        worker, reply = self._idle[device].pop((function, setting), None), Reply()
        if worker and not _can_serve(worker, options):
            worker.close()
            worker = None
        try:
            worker = worker or self.launcher.launch(case.env, stop)
            if not worker.history and machine.kind == "rocm":
                reply = _give_databases(
                    worker, self._databases.variables_for((device, setting), case.env), stop
                )
            if not reply.failure:
                reply = _paste(worker, options)
            if options.timing:
                wait_for_imports(stop)
            if not reply.failure:
                request = {"case": case.to_json(), "device": device, **arguments}
                reply = worker.call(function, request, options.timeout, stop)
        except BaseException:
            if worker:
                worker.close()
            raise
        result, log = result_of(case, reply), reply.log
        if result.is_finding and worker.started and worker.started is not reply:
            log = worker.started.log + log  # what the import printed may explain it
        attempt = Attempt(replace(result, log=log), reply, tuple(worker.history))
        worker.history.append(case)
        if _is_worth_keeping(worker, attempt, device, options):
            self.keep(worker, function, device, case.env, options.prelude)
        else:
            worker.close()
        return attempt
