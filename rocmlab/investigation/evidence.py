"""What a maintainer asks for about one result: a script that was run, what avoids the fault, the versions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rocmlab.engine.pool import TIMEOUT_S, Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.repro.script import Script, script, trial
from rocmlab.investigation.repro.script_text import source
from rocmlab.investigation.search.of_call import search
from rocmlab.investigation.search.result import SearchResult
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

# It starts pip, which must leave no byte code. An embedded Python would ignore the variable for that.
_COLLECT_ENV = """
import sys
from torch.utils import collect_env
run, python = collect_env.run, [sys.executable]
collect_env.run = lambda words: run([*python, "-B", *words[1:]] if words[:1] == python else words)
print(collect_env.get_pretty_env_info())
"""


@dataclass(frozen=True)
class Evidence:
    script: Script | None = None
    no_script: str = ""  # why there is none
    search: SearchResult | None = None
    not_run: str = ""  # why nothing was run for the report
    ran_on: Machine | None = None  # set if that is not the run's own device and build
    collect_env: str = ""
    processor: str = ""


def untried(machine: Machine, result: Result, reason: str) -> Evidence:
    """For a validated result that cannot be run here."""
    try:
        return Evidence(Script(machine, result, source(machine, result)), not_run=reason)
    except LabError as error:
        return Evidence(no_script=str(error), not_run=reason)


def _identity(machine: Machine) -> tuple[str, ...]:
    return machine.device_name, machine.torch, machine.python, machine.os


def gather(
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
    them, if they have been tried already.
    """
    same = _identity(machine) == _identity(recorded) and recorded.executable in ("", machine.executable)
    found = Evidence(ran_on=None if same else machine)
    try:
        found = replace(found, script=script(pool, machine, result, timeout=timeout, stop=stop))
    except LabError as error:
        found = replace(found, no_script=str(error))
    if result.verdict != "pass":
        found = replace(found, search=searched or search(pool, machine, result, others=others, stop=stop))
    if same and not stop.requested:  # of another machine, these would mislead
        status, printed = trial(pool.python, _COLLECT_ENV, START_S, stop)
        found = replace(found, collect_env=printed if status == 0 else "")
        with suppress(LabError, Stopped):
            found = replace(found, processor=pool.machines("cpu", stop=stop)[0].device_name)
    return found
