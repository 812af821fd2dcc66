"""How `shrink`, `script`, `workaround` and an issue begin: pick a finding, validate it, open a machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.search_runner import Purpose, start_workers_early
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.permission import Ask, Permission
from rocmlab.investigation.search.of_call import related_findings
from rocmlab.knowledge.gpus import GFX_OVERRIDE
from rocmlab.knowledge.variables import require_listed
from rocmlab.model.case import Case, Env, format_value
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of, tally
from rocmlab.model.result import Result
from rocmlab.model.words import spell_command, spell_option


@dataclass(frozen=True)
class FindingRequest:
    """Which of a run's findings to run again, and where. The caller chooses the Python, never the file."""

    finding: int = 0
    python: str | os.PathLike[str] | None = None
    device: str | None = None  # by default one of the kind that the finding was made on
    allow_env: bool = False  # apply the run's variables even if rocmlab does not list them
    yes: bool = False  # repeat a case that has hung the GPU, without a question
    ask: Ask | None = None  # asks that question; None if there is nobody to ask


@dataclass(frozen=True)
class OpenFinding:
    """A finding that is safe to run, with the workers and the device to run it on."""

    result: Result
    pool: Pool  # it asks before it runs a case after a GPU hang
    stop: Stop  # a refusal requests it
    machine: Machine
    notes: tuple[str, ...]  # how this machine differs from the run's
    _related: tuple[Result, ...]  # as the file has them
    _allow_env: bool

    def related_findings(self) -> tuple[list[Result], tuple[str, ...]]:
        """Return the findings that a workaround is tried on too, validated, and a note if any was refused."""
        valid, reasons = [], []
        for result in self._related:
            try:
                valid.append(validated(result, self._allow_env))
            except LabError as error:
                reasons.append(str(error).rstrip("."))
        if not reasons:
            return valid, ()
        return valid, (f"The changes were not tried on {len(reasons):,} other finding(s): {reasons[0]}.",)


@contextmanager
def open_finding(
    run: RunRecord, request: FindingRequest, *, or_slowest: bool = False, purpose: Purpose | None = None
) -> Iterator[OpenFinding]:
    """Pick a finding as `pick_finding` does, and keep workers open for it until the block ends.

    A search names its `purpose`, so that the workers that it will need can be started early.
    """
    picked = pick_finding(run, request.finding, or_slowest=or_slowest)
    result, related = runnable(picked, request.allow_env), tuple(related_findings(run, picked))
    recorded = run.machine_of(result)
    with Pool(request.python) as pool:
        machine = most_alike_machine(pool, recorded, result.case, request.device, purpose)
        notes = describe_differences(recorded, machine, result.case.env)
        permission, stop = Permission(name_of(result.case), request.yes, request.ask), Stop()
        pool = with_permission(pool, permission, stop)
        yield OpenFinding(result, pool, stop, machine, notes, related, request.allow_env)


def pick_finding(run: RunRecord, finding: int = 0, *, or_slowest: bool = False) -> Result:
    """Return a run's finding by its number.

    With `or_slowest`, a run without findings gives its first unsupported case, or else its slowest.
    """
    if isinstance(finding, bool) or not isinstance(finding, int):
        raise LabError(f"finding must be a whole number, not {finding!r}")
    if 0 <= finding < len(run.findings):
        return run.findings[finding]
    if run.findings:
        raise LabError(f"there is no finding {finding}: the run's are numbered 0 to {len(run.findings) - 1}")
    if finding or not or_slowest or not run.results:
        raise LabError(f"the run has no finding to investigate: {tally(run.results) or 'it has no results'}")
    return max(run.results, key=lambda result: (result.shown == "unsupported", _microseconds(result)))


def _microseconds(result: Result) -> float:
    if result.latency:
        return result.latency.median_us
    return result.first_us or 0


def validated(result: Result, allow_env: bool = False) -> Result:
    """Return `result` once it is safe to run its cases, or refuse it: a run file may come from a stranger."""
    cases = [_validated_case(case) for case in (result.case, *result.depends_on)]
    require_listed((name for case in cases for name in case.env), allow_env)
    return replace(result, case=cases[0], depends_on=tuple(cases[1:]))


def runnable(result: Result, allow_env: bool = False) -> Result:
    """Return a finding as `validated` does, but refuse work that no worker can repeat."""
    if result.details.get("work"):
        raise LabError(
            f"{result.case.get('function')} is no operator of torch's, so it runs only inside its program; "
            f"{spell_command('investigate')} narrows it down and looks for a fix"
        )
    return validated(result, allow_env)


def _validated_case(case: Case) -> Case:
    if case.is_script:
        capture = spell_command("capture")
        raise LabError(f"that is a result of the whole of {name_of(case)}; {capture} finds the calls in it")
    try:
        return make_case(case.op, case.axes, case.env)
    except LabError as error:
        raise LabError(f"the run holds a case that cannot be run: {error}") from None


def most_alike_machine(
    pool: Pool, recorded: Machine, case: Case, device: str | None, purpose: Purpose | None
) -> Machine:
    """Return the device here that is most like the `recorded` one."""
    # An override would hide which GPU this really is.
    env = {name: value for name, value in case.env.items() if not name.startswith(GFX_OVERRIDE)}
    if not device and recorded.kind == "cpu":
        device = "cpu"
    machines = None
    if purpose:
        start_workers_early(pool, env, purpose)
    with suppress(LabError):  # the case's variables may be what breaks torch
        machines = pool.machines(device, env)

    def likeness(machine: Machine) -> tuple[bool, ...]:
        return (
            machine.device_name == recorded.device_name,
            not machine.integrated,
            machine.device == recorded.device,
        )

    return max(machines or pool.machines(device), key=likeness)


def describe_differences(recorded: Machine, machine: Machine, case_env: Env) -> tuple[str, ...]:
    """Return sentences on how what is tested now differs from what the run tested, and how to test that.

    The case sets the variables of `case_env` itself, so those cannot differ.
    """
    notes = []
    if recorded.kind != machine.kind:
        notes.append(
            f"This is not the kind of device that the run used; {spell_option('device')} chooses one."
        )
    if recorded.executable and recorded.executable != machine.executable:
        notes.append(
            f"This is another Python than the run's: {machine.executable}. "
            f"To test that one, pass {spell_option('python', recorded.executable)}"
        )
    if any(getattr(recorded, trait) != getattr(machine, trait) for trait in ("kind", "device_name", "torch")):
        notes.append(f"The run was made on {recorded}; this is {machine}.")
    for name in sorted(recorded.env.keys() | machine.env.keys()):
        then, now = recorded.env.get(name), machine.env.get(name)
        if then != now and name not in case_env:
            notes.append(
                f"{name} was {format_value(then)} in the run's environment, and is {format_value(now)} here."
            )
    return tuple(notes)
