"""Warm workers for one Python, and the rules for running a case in them."""

from __future__ import annotations

import os
import re
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import psutil

from rocmlab.engine.activity import doing
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.plan import too_big
from rocmlab.engine.process import POLL_S, START_S, Reply, Worker
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import TIMEOUT_S, Attempt, Options, Workers
from rocmlab.knowledge.faults import known_fault
from rocmlab.knowledge.gpus import is_integrated
from rocmlab.knowledge.variables import variables
from rocmlab.model.case import Case, Env
from rocmlab.model.codec import decode_machine
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, UnusableTorch
from rocmlab.model.machine import Machine
from rocmlab.model.result import IN_SEARCH, NOT_RUN, Result
from rocmlab.model.words import command, option
from rocmlab.worker.miopen_search import FAST, FIND_MODE

__all__ = ["TIMEOUT_S", "Options", "Pool", "parse_device", "turn"]

_RUN = "execute.run"
_WITHOUT_SEARCH = f"\nimport os\nos.environ[{FIND_MODE!r}] = {FAST!r}\n"

# One case at a time on each device, across all the panels and runs of this process.
_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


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


def _noted(result: Result, note: str) -> Result:
    return replace(result, notes=(*result.notes, note))


class Pool:
    """Use it in a `with` block, or close it. Threads may share it."""

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self.python = find_python(python)
        self._workers = Workers(self.python)
        self._machines: dict[Hashable, tuple[Machine, ...]] = {}
        self._unprofiled: set[str] = set()  # the devices on which the profiler has failed

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def rest(self) -> None:
        """End the idle workers, which hold GPU memory. New ones start quickly."""
        self._workers.rest()

    def close(self) -> None:
        """End every process. The pool starts new ones if it is used again."""
        self._workers.close()

    def warm(self, envs: Iterable[Env]) -> None:
        """Begin to start the interpreters that these settings need."""
        self._workers.launcher.warm(envs)

    @property
    def forks(self) -> bool:
        """If not, each fresh worker costs an import of torch."""
        return self._workers.launcher.forks

    def expect(self, env: Env, count: int) -> None:
        """Without fork, begin to start the next of `count` fresh workers. It replaces the last such call."""
        self._workers.expect(env, count)

    def call(
        self, function: str, *, env: Env | None = None, options: Options | None = None, **arguments: Any
    ) -> Reply:
        """Call a function of rocmlab.worker, such as `describe.machines`, in a worker of its own."""
        options = options or Options()
        for _ in range(2):
            with self.worker(env or {}, options.stop) as worker:
                reply = worker.call(function, arguments, options.timeout, options.stop)
            if not reply.killed:
                break
        return reply

    def worker(self, env: Env, stop: Stop) -> AbstractContextManager[Worker]:
        """One that is the caller's alone, for a `with` block."""
        rocm = any(found[0].kind == "rocm" for found in list(self._machines.values()))
        return self._workers.alone(env, stop, rocm)

    def machines(
        self, device: str | None = None, env: Env | None = None, stop: Stop | None = None
    ) -> tuple[Machine, ...]:
        """One for each device that `device` selects, in torch's order. Raises LabError if there is none."""
        device, env, stop = parse_device(device), env or {}, stop or Stop()
        key = (device, *env.items())
        if key not in self._machines:
            with doing("Starting torch"):
                worker = self._workers.launcher.launch(env, stop)
                reply = worker.call(
                    "describe.machines", {"device": device, "variables": list(variables())}, START_S, stop
                )
            if reply.failure:
                worker.close()
                raise self._unusable(reply, imported=worker.started is not reply)
            self._machines[key] = tuple(
                replace(
                    m,
                    memory_bytes=m.memory_bytes or psutil.virtual_memory().total,
                    # Older HIP runtimes call a GPU integrated only if it has HSA's full profile.
                    integrated=m.integrated or (m.kind == "rocm" and is_integrated(m.arch)),
                )
                for m in map(decode_machine, reply.value)
            )
            self._workers.keep(worker, _RUN, self._machines[key][0].device, env)
        return self._machines[key]

    def _unusable(self, reply: Reply, imported: bool) -> UnusableTorch:
        if "No module named 'torch'" in reply.message:
            advice = f"pass {option('python')} with a Python that has it"
            return UnusableTorch(f"{self.python} has no torch", advice, missing=True)
        said, hung = reply.log.strip().splitlines(), reply.failure == "timeout"
        reason = f"import torch hangs: {reply.message}" if hung and not imported else reply.message
        if said and (hung or "exited" in reply.message):
            reason += f": {said[-1][:200]}"
        advice = f"{command('doctor')} looks for the cause" if said or hung else ""
        return UnusableTorch(f"cannot use {self.python}: {reason}", advice)

    def run(self, case: Case, machine: Machine, options: Options) -> Result:
        """Whatever happens to the worker is a result. Raises only Stopped and KeyboardInterrupt."""
        if reason := too_big(case, machine):
            return Result(case, "unsupported", message=reason, machine=machine.name, details={NOT_RUN: True})
        with turn(machine.device, options.stop):
            if options.fresh:
                self._workers.forget(case, machine, options)
            result = self._judged(case, machine, options)
            if result.latency and machine.kind != "cpu":
                result = self._traced(result, machine, options)
        details = dict(result.details)
        gpu = details.pop("gpu", machine.device_name)
        moved = () if gpu == machine.device_name else (f"With these variables it ran on {gpu}.",)
        notes, known = (*result.notes, *moved), known_fault(result, machine)
        return replace(result, machine=machine.name, details=details, notes=notes, known=known)

    def _once(self, case: Case, machine: Machine, options: Options) -> Attempt:
        return self._workers.ask(_RUN, case, machine, options, timed=options.timing)

    def _attempt(self, case: Case, machine: Machine, options: Options) -> Attempt:
        """A death from outside says nothing of the case, unless it comes again."""
        first = self._once(case, machine, options)
        if not first.reply.killed:
            return first
        again = self._once(case, machine, replace(options, fresh=True))
        if again.reply.killed:
            return replace(again, result=_noted(again.result, "It was run twice, and killed both times."))
        then = "passed when it was run again" if again.result.verdict == "pass" else "was run again"
        note = f"It was killed once from outside, and {then}: {first.reply.message}."
        return replace(again, result=_noted(again.result, note))

    def _judged(self, case: Case, machine: Machine, options: Options) -> Result:
        first = self._attempt(case, machine, options)
        result, earlier = first.result, first.earlier
        doubtful = earlier and result.is_serious and not (options.reuse or first.reply.searching)
        if doubtful and not known_fault(result, machine):
            again = self._attempt(case, machine, replace(options, fresh=True))
            if again.result.is_finding:
                first = again
            elif result.verdict == "timeout":
                why = "The first try may only have filled the caches of compiled kernels."
                return _noted(result, f"It finished in time when it was run again. {why}")
            else:
                note = f"It passes in a fresh process, and failed after {len(earlier)} earlier case(s)."
                return replace(_noted(result, note), depends_on=earlier)
        return self._unsearched(first.result, machine, options) if first.reply.searching else first.result

    def _unsearched(self, late: Result, machine: Machine, options: Options) -> Result:
        """Whether a first call that outlasted its limit hangs, or only its search goes on and on."""
        quick = replace(options, timing=False, fresh=True, prelude=options.prelude + _WITHOUT_SEARCH)
        fast, way = self._attempt(late.case, machine, quick).result, f"{FIND_MODE}={FAST}"
        if fast.verdict == "timeout":
            return _noted(late, f"It also hangs with {way}, which skips the search.")
        then = "passes" if fast.verdict == "pass" else f"ends ({fast.shown}: {fast.message})"
        message = f"{late.message}; with {way}, which skips the search, it {then}"
        return replace(late, message=message, backend=fast.backend, details={IN_SEARCH: True})

    def _traced(self, result: Result, machine: Machine, options: Options) -> Result:
        if not machine.profiles or machine.device in self._unprofiled:
            return result
        # In a worker of its own: the profiler slows every later launch, and its failure is not the case's.
        traced = self._workers.ask("trace.run", result.case, machine, replace(options, fresh=False))
        trace, reply = traced.result, traced.reply
        if reply.failure and not (reply.killed or reply.searching or OUT_OF_MEMORY.search(reply.message)):
            self._unprofiled.add(machine.device)
            said = reply.message.rstrip(".")
            return _noted(result, f"The profiler failed, so no kernels are listed from here on: {said}.")
        if not trace.kernels:
            return _noted(result, f"The profiler listed no kernels. {trace.message}".strip())
        notes = tuple(dict.fromkeys((*result.notes, *trace.notes)))
        return replace(result, kernels=trace.kernels, backend=result.backend or trace.backend, notes=notes)
