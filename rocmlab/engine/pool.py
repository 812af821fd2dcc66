"""Warm workers for one Python, and the rules for running a case in them."""

from __future__ import annotations

import os
import re
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from rocmlab.engine.faults import known_fault
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.launcher import Launcher, settle
from rocmlab.engine.plan import too_big
from rocmlab.engine.process import POLL_S, START_S, Reply, Worker
from rocmlab.engine.stop import Stop
from rocmlab.engine.variables import variables
from rocmlab.model.case import Case, Env
from rocmlab.model.codec import decode_machine, decode_result
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

TIMEOUT_S = 120.0  # MIOpen may compile and search kernels for a minute on the first call
MOST_IDLE = 4  # for each device; each holds a GPU context
MOST_HISTORY = (
    500  # cases, after which a worker is replaced; it bounds the suspects of an order-dependent failure
)

# One case at a time on each device, across all the panels and runs of this process.
_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True)
class Options:
    timing: bool = True
    timeout: float = TIMEOUT_S
    prelude: str = ""  # Python to run right after `import torch`: a workaround on trial
    fresh: bool = False  # use a worker that has run nothing
    stop: Stop = field(default_factory=Stop)

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, (int, float)) or not self.timeout > 0:
            raise LabError(f"timeout must be a positive number of seconds, not {self.timeout!r}")


@contextmanager
def turn(device: str, stop: Stop) -> Iterator[None]:
    while not _turns[device].acquire(timeout=POLL_S):
        stop.check()
    try:
        yield
    finally:
        _turns[device].release()


def parse_device(given: str | None) -> str:
    name = re.sub(r"^(gpu|hip|rocm)", "cuda", str(given or "").strip().lower())
    if not re.fullmatch(r"|auto|cpu|cuda(:\d+)?", name):
        raise LabError(f"unknown device {given!r}; choose from cpu, cuda, cuda:N (ROCm GPUs are cuda too)")
    return "" if name == "auto" else name


class Pool:
    """Use it in a `with` block, or close it. Threads may share it."""

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self.python = find_python(python)
        self._launcher = Launcher(self.python)
        self._idle: defaultdict[str, dict[Hashable, Worker]] = defaultdict(dict)
        self._machines: dict[Hashable, tuple[Machine, ...]] = {}

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def rest(self) -> None:
        """End the idle workers, which hold GPU memory. New ones start quickly."""
        for idle in list(self._idle.values()):
            while idle:
                idle.popitem()[1].close()

    def close(self) -> None:
        """End every process. The pool starts new ones if it is used again."""
        self.rest()
        self._launcher.close()

    def warm(self, envs: Iterable[Env]) -> None:
        """Begin to start the interpreters that these settings need."""
        self._launcher.warm(envs)

    def call(
        self, function: str, *, env: Env | None = None, options: Options | None = None, **arguments: Any
    ) -> Reply:
        """Call a function of rocmlab.worker, such as `describe.machines`, in a worker of its own."""
        options = options or Options()
        with self.worker(env or {}, options.stop) as worker:
            return worker.call(function, arguments, options.timeout, options.stop)

    def worker(self, env: Env, stop: Stop) -> closing[Worker]:
        """One that is the caller's alone, for a `with` block."""
        return closing(self._launcher.launch(env, stop))

    def machines(
        self, device: str | None = None, env: Env | None = None, stop: Stop | None = None
    ) -> tuple[Machine, ...]:
        """One for each device that cases may run on. Raises LabError if that Python cannot run any."""
        device, env, stop = parse_device(device), env or {}, stop or Stop()
        key = (device, *env.items())
        if key not in self._machines:
            worker = self._launcher.launch(env, stop)
            reply = worker.call(
                "describe.machines", {"device": device, "variables": list(variables())}, START_S, stop
            )
            if reply.failure:
                worker.close()
                raise LabError(self._unusable(reply))
            memory = psutil.virtual_memory().total
            found = (decode_machine(data) for data in reply.value)
            self._machines[key] = tuple(replace(m, memory_bytes=m.memory_bytes or memory) for m in found)
            self._shelve(self._machines[key][0].device, self._key(env, ""), worker)
        return self._machines[key]

    def _unusable(self, reply: Reply) -> str:
        if "No module named 'torch'" in reply.message:
            return f"{self.python} has no torch; pass --python with a Python that has it"
        said = reply.log.strip().splitlines()
        reason = f"{reply.message}: {said[-1][:200]}" if "exited" in reply.message and said else reply.message
        advice = "; `rocmlab doctor` looks for the cause" if said else ""
        return f"cannot use {self.python}: {reason}{advice}"

    def run(self, case: Case, machine: Machine, options: Options) -> Result:
        """Whatever happens to the worker is a result. Raises only Stopped and KeyboardInterrupt."""
        if reason := too_big(case, machine):
            return Result(case, "unsupported", message=reason, machine=machine.name)
        with turn(machine.device, options.stop):
            result, earlier = self._attempt(case, machine.device, options)
            if result.is_serious and earlier and not known_fault(result, machine):
                again, _ = self._attempt(case, machine.device, replace(options, fresh=True))
                note = f"It passes in a fresh worker, and failed after {len(earlier)} earlier case(s)."
                result = (
                    again
                    if again.is_finding
                    else replace(result, depends_on=earlier, notes=(*result.notes, note))
                )
            if result.latency and machine.kind != "cpu":
                result = self._traced(result, machine.device, options)
        details = dict(result.details)
        gpu = details.pop("gpu", machine.device_name)
        moved = () if gpu == machine.device_name else (f"With these variables it ran on {gpu}.",)
        notes, known = (*result.notes, *moved), known_fault(result, machine)
        return replace(result, machine=machine.name, details=details, notes=notes, known=known)

    @staticmethod
    def _key(env: Env, role: str) -> Hashable:
        return role, *sorted(item for item in env.items() if os.environ.get(item[0]) != item[1])

    def _shelve(self, device: str, key: Hashable, worker: Worker) -> None:
        idle = self._idle[device]
        if replaced := idle.pop(key, None):
            replaced.close()
        idle[key] = worker
        while len(idle) > MOST_IDLE:
            idle.pop(next(iter(idle))).close()

    def _ask(
        self,
        function: str,
        case: Case,
        device: str,
        options: Options,
        role: str,
        arguments: Mapping[str, Any],
    ) -> tuple[Result, tuple[Case, ...]]:
        """The result, and the cases that its worker had run before."""
        key, stop = self._key(case.env, role + options.prelude), options.stop
        worker, reply = self._idle[device].pop(key, None), Reply()
        if worker and (not worker.alive or len(worker.history) >= (1 if options.fresh else MOST_HISTORY)):
            worker.close()
            worker = None
        try:
            if worker is None:
                worker = self._launcher.launch(case.env, stop)
                if options.prelude:
                    reply = worker.call("execute.paste", {"source": options.prelude}, options.timeout, stop)
            if options.timing:
                settle(stop)
            if not reply.failure:
                reply = worker.call(
                    function, {"case": case.to_json(), "device": device, **arguments}, options.timeout, stop
                )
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
        if result.verdict in ("pass", "wrong", "unsupported"):
            self._shelve(device, key, worker)
        else:
            worker.close()  # an error can poison the GPU context
        return result, earlier

    def _attempt(self, case: Case, device: str, options: Options) -> tuple[Result, tuple[Case, ...]]:
        return self._ask("execute.run", case, device, options, "", {"timed": options.timing})

    def _traced(self, result: Result, device: str, options: Options) -> Result:
        # In a worker of its own: the profiler slows every later launch, and its failure is not the case's.
        trace, _ = self._ask("trace.run", result.case, device, replace(options, fresh=False), "#trace\n", {})
        if not trace.kernels:
            return replace(
                result, notes=(*result.notes, f"The profiler listed no kernels. {trace.message}".strip())
            )
        notes = tuple(dict.fromkeys((*result.notes, *trace.notes)))
        return replace(result, kernels=trace.kernels, backend=result.backend or trace.backend, notes=notes)
