"""What a maintainer asks for about one result: a script that was run, what avoids the fault, the versions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rocmlab.engine.pool import Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.finding.choose import FindingRequest, open_finding, pick_finding, runnable
from rocmlab.investigation.repro.script import Script, run_script, script
from rocmlab.investigation.repro.script_text import script_source
from rocmlab.investigation.search.of_call import search_call
from rocmlab.investigation.search.result import SearchResult
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result

_DEVICE_KINDS = {"rocm": "an AMD GPU", "cuda": "an NVIDIA GPU", "cpu": "the CPU"}
# collect_env starts pip, which must leave no byte code. An embedded Python would ignore the
# variable for that, so it gets the flag.
_COLLECT_ENV = """
import sys
from torch.utils import collect_env
run, python = collect_env.run, [sys.executable]
collect_env.run = lambda words: run([*python, "-B", *words[1:]] if words[:1] == python else words)
print(collect_env.get_pretty_env_info())
"""


@dataclass(frozen=True)
class Evidence:
    """What an issue holds besides the result itself."""

    script: Script | None = None
    no_script: str = ""  # why there is none
    search: SearchResult | None = None  # for workarounds
    not_run: str = ""  # why nothing was run for the report
    refusals: tuple[str, ...] = ()  # why not all was
    ran_on: Machine | None = None  # set if that is not the run's own device and build
    collect_env: str = ""  # what torch.utils.collect_env prints
    processor: str = ""


def evidence_for(run: RunRecord, request: FindingRequest, rerun: bool) -> Evidence:
    """Return the evidence for a finding of any run file. If it cannot be run here, that says why."""
    result = pick_finding(run, request.finding)
    recorded = run.machine_of(result)
    if result.case.is_script:
        return Evidence(not_run="a report never starts your program")
    try:
        result = runnable(result, allow_env=True)  # writing a script applies no variable
    except LabError as error:
        return Evidence(no_script=str(error), not_run=str(error))
    if not rerun:
        return evidence_without_running(recorded, result, "rerunning was turned off")
    try:
        return _evidence_from_rerun(run, request, recorded)
    except LabError as error:
        return evidence_without_running(recorded, result, str(error))


def _evidence_from_rerun(run: RunRecord, request: FindingRequest, recorded: Machine) -> Evidence:
    with open_finding(run, request) as finding:
        if not request.device and finding.machine.kind != recorded.kind:
            then, now = (
                _DEVICE_KINDS.get(machine.kind, machine.kind) for machine in (recorded, finding.machine)
            )
            raise LabError(f"the case ran on {then}, and here it would run on {now}")
        related, refusals = finding.related_findings()
        evidence = gather_evidence(
            finding.pool, finding.machine, recorded, finding.result, finding.stop, related
        )
    if not evidence.search:
        return evidence
    return replace(evidence, search=replace(evidence.search, notes=(*refusals, *evidence.search.notes)))


def evidence_without_running(machine: Machine, result: Result, reason: str) -> Evidence:
    """Return only the untried script of a validated result."""
    try:
        return Evidence(Script(machine, result, script_source(machine, result)), not_run=reason)
    except LabError as error:
        return Evidence(no_script=str(error), not_run=reason)


def _is_same_installation(machine: Machine, recorded: Machine) -> bool:
    traits = ("device_name", "torch", "python", "os")
    is_alike = all(getattr(machine, trait) == getattr(recorded, trait) for trait in traits)
    return is_alike and recorded.executable in ("", machine.executable)


def gather_evidence(
    pool: Pool,
    machine: Machine,
    recorded: Machine,
    result: Result,
    stop: Stop,
    others: Sequence[Result] = (),
    searched: SearchResult | None = None,
    timeout: float = TIMEOUT_S,
) -> Evidence:
    """Run a validated result of the `recorded` machine's on `machine`. A stop keeps what is finished.

    The workarounds are tried on the `others` too, which must be validated as well. `searched` has
    the workarounds, if they have been tried already.
    """
    is_same = _is_same_installation(machine, recorded)
    evidence = Evidence(ran_on=None if is_same else machine)
    try:
        evidence = replace(evidence, script=script(pool, machine, result, timeout=timeout, stop=stop))
    except LabError as error:
        evidence = replace(evidence, no_script=str(error))
    if result.verdict != "pass":
        evidence = replace(
            evidence, search=searched or search_call(pool, machine, result, others=others, stop=stop)
        )
    # Another machine's versions would mislead, and so would those that a side environment has covered.
    if is_same and not (stop.requested or pool.side):
        status, printed = run_script(pool, _COLLECT_ENV, START_S, stop)
        evidence = replace(evidence, collect_env=printed if status == 0 else "")
        with suppress(LabError, Stopped):
            evidence = replace(evidence, processor=pool.machines("cpu", stop=stop)[0].device_name)
    return replace(evidence, refusals=pool.hooks.refusals)
