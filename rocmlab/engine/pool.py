"""Warm workers for one Python, and the rules for running a case in them."""

from __future__ import annotations

import copy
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
from rocmlab.engine.case_hooks import CaseHooks
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.plan import why_too_big
from rocmlab.engine.process import POLL_S, START_S, Reply, Worker
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.workers import Attempt, CaseOptions, Workers
from rocmlab.knowledge.faults import known_fault
from rocmlab.knowledge.gpus import is_integrated
from rocmlab.knowledge.variables import variables
from rocmlab.model.case import Case, Env
from rocmlab.model.codec import decode_machine
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, UnusableTorch
from rocmlab.model.machine import Machine
from rocmlab.model.result import IN_SEARCH, NOT_RUN, Result
from rocmlab.model.side_environment import SideEnvironment
from rocmlab.model.words import spell_command, spell_option
from rocmlab.worker.miopen_search import FAST, FIND_MODE

__all__ = ["CaseOptions", "Pool", "device_turn", "parse_device"]

_RUN = "execute.run"
_WITHOUT_SEARCH = f"\nimport os\nos.environ[{FIND_MODE!r}] = {FAST!r}\n"

# One case at a time on each device, across all the panels and runs of this process.
_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


@contextmanager
def device_turn(device: str, stop: Stop) -> Iterator[None]:
    """Wait until no other case of this process runs on `device`, and keep others off it for the block."""
    while not _turns[device].acquire(timeout=POLL_S):
        stop.check()
    try:
        yield
    finally:
        _turns[device].release()


def parse_device(given: str | None) -> str:
    """Return a device as torch spells it, or an empty string for any. Raise LabError for an unknown one."""
    name = re.sub(r"^(gpu|hip|rocm)", "cuda", str(given or "").strip().lower())
    if not re.fullmatch(r"|auto|cpu|cuda(:\d+)?", name):
        raise LabError(f"unknown device {given!r}; choose from cpu, cuda, cuda:N (ROCm GPUs are cuda too)")
    return "" if name == "auto" else name


def _with_note(result: Result, note: str) -> Result:
    return replace(result, notes=(*result.notes, note))


def _completed(machine: Machine, side: SideEnvironment | None) -> Machine:
    """Return a worker's description of its machine, with what only the lab knows."""
    return replace(
        machine,
        side=side.title if side else "",
        memory_bytes=machine.memory_bytes or psutil.virtual_memory().total,
        # Older HIP runtimes call a GPU integrated only if it has HSA's full profile.
        integrated=machine.integrated or (machine.kind == "rocm" and is_integrated(machine.arch)),
    )


class Pool:
    """The workers of one Python, in a `side` environment or as it is.

    Use it in a `with` block, or close it. Threads may share it. Its workers have the `inherited` variables,
    such as those of a start script.
    """

    def __init__(
        self,
        python: str | os.PathLike[str] | None = None,
        side: SideEnvironment | None = None,
        inherited: Env | None = None,
    ) -> None:
        self.python, self.side = find_python(python), side
        self.hooks = CaseHooks()
        self._workers = Workers(self.python, side, inherited)
        self._machines: dict[Hashable, tuple[Machine, ...]] = {}
        self._unprofiled: set[str] = set()  # the devices on which the profiler has failed

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def with_hooks(self, hooks: CaseHooks) -> Pool:
        """Return a pool of the same workers, which calls `hooks` around each run of a case."""
        pool = copy.copy(self)
        pool.hooks = hooks
        return pool

    def close_idle_workers(self) -> None:
        """End the idle workers, which hold GPU memory. New ones start quickly."""
        self._workers.close_idle()

    def close(self) -> None:
        """End every process. The pool starts new ones if it is used again."""
        self._workers.close()

    def warm(self, envs: Iterable[Env]) -> None:
        """Begin to start the interpreters that these settings need."""
        self._workers.launcher.warm(envs)

    @property
    def forks(self) -> bool:
        """Whether fresh workers are forks. If not, each costs an import of torch."""
        return self._workers.launcher.forks

    def start_ahead(self, env: Env, count: int) -> None:
        """Without fork, begin to start the next of `count` fresh workers.

        It replaces the last such call. Searches leave this to their `SearchRunner`.
        """
        self._workers.start_ahead(env, count)

    def call(
        self, function: str, *, env: Env | None = None, options: CaseOptions | None = None, **arguments: Any
    ) -> Reply:
        """Call a function of rocmlab.worker, such as `describe.machines`, in a worker of its own.

        If that worker is killed from outside, the call is made once more.
        """
        options = options or CaseOptions()
        for _ in range(2):
            with self.worker(env or {}, options.stop) as worker:
                reply = worker.call(function, arguments, options.timeout, options.stop)
            if not reply.killed:
                break
        return reply

    def worker(self, env: Env, stop: Stop) -> AbstractContextManager[Worker]:
        """Lend a fresh worker that is the caller's alone, for a `with` block."""
        rocm = any(machines[0].kind == "rocm" for machines in list(self._machines.values()))
        return self._workers.lend_fresh(env, stop, rocm)

    def machines(
        self, device: str | None = None, env: Env | None = None, stop: Stop | None = None
    ) -> tuple[Machine, ...]:
        """Return a machine for each device that `device` selects, in torch's order.

        Raise LabError if there is none.
        """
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
                raise self._why_unusable(reply, imported=worker.started is not reply)
            self._machines[key] = tuple(_completed(decode_machine(data), self.side) for data in reply.value)
            self._workers.keep(worker, _RUN, self._machines[key][0].device, env)
        return self._machines[key]

    def _why_unusable(self, reply: Reply, imported: bool) -> UnusableTorch:
        """Return the error for a torch that could not be imported, or could not describe its devices."""
        if "No module named 'torch'" in reply.message:
            advice = f"pass {spell_option('python')} with a Python that has it"
            return UnusableTorch(f"{self.python} has no torch", advice, missing=True)
        printed, hung = reply.log.strip().splitlines(), reply.failure == "timeout"
        reason = f"import torch hangs: {reply.message}" if hung and not imported else reply.message
        if printed and (hung or reply.exited):
            reason += f": {printed[-1][:200]}"
        advice = f"{spell_command('doctor')} looks for the cause" if printed or hung else ""
        return UnusableTorch(f"cannot use {self.python}: {reason}", advice)

    def run(self, case: Case, machine: Machine, options: CaseOptions) -> Result:
        """Run a case, and return its result.

        Whatever happens to the worker is a result. It raises only Stopped and KeyboardInterrupt.
        """
        if reason := why_too_big(case, machine):
            return Result(case, "unsupported", message=reason, machine=machine.name, details={NOT_RUN: True})
        with device_turn(machine.device, options.stop):
            if options.fresh:
                self._workers.forget(case, machine, options)
            result = self._run_and_verify(case, machine, options)
            if result.latency and machine.kind != "cpu":
                result = self._with_kernels(result, machine, options)
        details = dict(result.details)
        gpu = details.pop("gpu", machine.device_name)
        known = known_fault(result, machine)
        if gpu != machine.device_name:
            result = _with_note(result, f"With these variables it ran on {gpu}.")
        return replace(result, machine=machine.name, details=details, known=known)

    def tell_hooks(self, result: Result, reply: Reply, machine: Machine) -> None:
        """Tell the hooks of one run of a case, and of the worker's reply that gave its result."""
        ended = replace(result, details={IN_SEARCH: True}) if reply.searching else result
        self.hooks.after_run(ended, machine, reply.survivors)

    def _run_once(self, case: Case, machine: Machine, options: CaseOptions) -> Attempt:
        self.hooks.before_run(options.stop)
        attempt = self._workers.run_case(_RUN, case, machine, options, timed=options.timing)
        self.tell_hooks(attempt.result, attempt.reply, machine)
        return attempt

    def _run_despite_kill(self, case: Case, machine: Machine, options: CaseOptions) -> Attempt:
        """Run a case, and once more if it is killed.

        A death from outside says nothing of it, unless it recurs.
        """
        first = self._run_once(case, machine, options)
        if not first.reply.killed:
            return first
        again = self._run_once(case, machine, replace(options, fresh=True))
        if again.reply.killed:
            return replace(again, result=_with_note(again.result, "It was run twice, and killed both times."))
        then = "passed when it was run again" if again.result.verdict == "pass" else "was run again"
        note = f"It was killed once from outside, and {then}: {first.reply.message}."
        return replace(again, result=_with_note(again.result, note))

    def _run_and_verify(self, case: Case, machine: Machine, options: CaseOptions) -> Result:
        """Run a case. If it fails seriously in a used worker, see whether it does so in a fresh one."""
        first = self._run_despite_kill(case, machine, options)
        try:
            return self._verified(first, machine, options)
        except Stopped:
            if not self.hooks.refusals:
                raise
            return _with_note(first.result, "It was not run again to confirm this.")

    def _verified(self, first: Attempt, machine: Machine, options: CaseOptions) -> Result:
        """Return the result of an attempt, after the further runs that it takes to be sure of it."""
        result, earlier = first.result, first.earlier
        doubtful = earlier and result.is_serious and not (options.reuse or first.reply.searching)
        if doubtful and not known_fault(result, machine):
            again = self._run_despite_kill(result.case, machine, replace(options, fresh=True))
            if again.result.is_finding:
                first = again
            elif result.verdict == "timeout":
                why = "The first try may only have filled the caches of compiled kernels."
                return _with_note(result, f"It finished in time when it was run again. {why}")
            else:
                note = f"It passes in a fresh process, and failed after {len(earlier)} earlier case(s)."
                return replace(_with_note(result, note), depends_on=earlier)
        return (
            self._explain_long_search(first.result, machine, options)
            if first.reply.searching
            else first.result
        )

    def _explain_long_search(self, late: Result, machine: Machine, options: CaseOptions) -> Result:
        """Return a timeout in a first call, saying whether the call hangs or only MIOpen's search goes on."""
        quick = replace(options, timing=False, fresh=True, prelude=options.prelude + _WITHOUT_SEARCH)
        fast, way = self._run_despite_kill(late.case, machine, quick).result, f"{FIND_MODE}={FAST}"
        if fast.verdict == "timeout":
            return _with_note(late, f"It also hangs with {way}, which skips the search.")
        then = "passes" if fast.verdict == "pass" else f"ends ({fast.shown}: {fast.message})"
        message = f"{late.message}; with {way}, which skips the search, it {then}"
        return replace(late, message=message, backend=fast.backend, details={IN_SEARCH: True})

    def _with_kernels(self, result: Result, machine: Machine, options: CaseOptions) -> Result:
        """Return a timed result with the kernels that the profiler lists, or a note on why it has none."""
        if not machine.profiles or machine.device in self._unprofiled:
            return result
        # In a worker of its own: the profiler slows every later launch, and its failure is not the case's.
        traced = self._workers.run_case("trace.run", result.case, machine, replace(options, fresh=False))
        trace, reply = traced.result, traced.reply
        if reply.failure and not (reply.killed or reply.searching or OUT_OF_MEMORY.search(reply.message)):
            self._unprofiled.add(machine.device)
            why = reply.message.rstrip(".")
            return _with_note(result, f"The profiler failed, so no kernels are listed from here on: {why}.")
        if not trace.kernels:
            return _with_note(result, f"The profiler listed no kernels. {trace.message}".strip())
        notes = tuple(dict.fromkeys((*result.notes, *trace.notes)))
        return replace(result, kernels=trace.kernels, backend=result.backend or trace.backend, notes=notes)
