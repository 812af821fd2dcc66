"""The work of `rocmlab.workaround`: setting up the search for a run's finding, or for a whole program."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field, replace

from rocmlab.engine import activity
from rocmlab.engine.search_runner import Purpose
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.finding.choose import FindingRequest, describe_differences, open_finding
from rocmlab.investigation.program.builds import open_builds
from rocmlab.investigation.program.cases import setting_of
from rocmlab.investigation.program.permission import Ask
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import PathLike, ProgramRequest, warn_of_repeated_runs
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.search.of_call import search_call
from rocmlab.investigation.search.of_program import find_workaround
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.search.speed import speed_up
from rocmlab.investigation.search.trials import PlainTrials, TrialLog
from rocmlab.investigation.sweeps import SweptProgram
from rocmlab.knowledge.gpus import override_refusal
from rocmlab.knowledge.variables import require_listed
from rocmlab.model import defaults
from rocmlab.model.case import PROGRAM_AXES, Case
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, name_of
from rocmlab.model.result import Result
from rocmlab.model.words import is_in_notebook, join_words, spell_command, spell_option


@dataclass(frozen=True, kw_only=True)
class WorkaroundRequest(ProgramRequest):
    """The options of `rocmlab.workaround`. Beside a run file, it need not name a program."""

    python: PathLike | None = None
    finding: int = 0
    allow_env: bool = False
    slow: bool = False
    seconds: float = defaults.WORKAROUND_S

    def program_beside_run(self) -> Program | None:
        """Return the program that is named beside a run file, if any. Refuse options that do not fit."""
        program = None
        if self.script or self.module:
            program = self.program()
        elif self.args or self.cwd or self.fail_pattern or self.check or self.request:
            names = map(spell_option, ("cwd", "fail_pattern", "check", "request"))
            options = join_words(("arguments", *names), "and")
            raise LabError(f"{options} need the script too: pass {spell_option('script')}")
        if self.env:
            raise LabError("env applies only to a script; a run has its own variables")
        return program


@dataclass(frozen=True, repr=False)
class SwitchSearch(SearchResult):
    """What a search over a program's switches found, and what a launcher for it would start."""

    _python: str = field(kw_only=True)
    _program: Program = field(kw_only=True)


def search_for_call(request: WorkaroundRequest, run: RunRecord, ask: Ask | None) -> SearchResult:
    """Try changes on a run's finding, and on those related to it. Without findings, look for speed."""
    choice = FindingRequest(
        request.finding, request.python, request.device, request.allow_env, request.yes, ask
    )
    with open_finding(run, choice, or_slowest=True, purpose=Purpose.WORKAROUND) as finding:
        related, refusals = finding.related_findings()
        result = search_call(
            finding.pool,
            finding.machine,
            finding.result,
            others=related,
            timeout=request.timeout,
            stop=finding.stop,
        )
    return replace(result, notes=(*finding.notes, *refusals, *result.notes, *finding.pool.hooks.refusals))


def search_for_program(request: WorkaroundRequest, ask: Ask | None) -> SwitchSearch:
    """Search the switches of the program that the request names."""
    program = request.program()
    return _open_and_search(request, program, request.only_case(program, "a search"), ask)


def search_from_result(
    request: WorkaroundRequest,
    program: Program | None,
    run: RunRecord,
    result: Result,
    swept: SweptProgram | None,
    ask: Ask | None,
) -> SwitchSearch:
    """Search a program's switches, starting from the variables and switches of one result of it.

    A run file chooses nothing else. If the caller has just made the run, `swept` fills in the rest.
    """
    if result.case.is_against_eager:
        raise LabError(f"to mend a compiled function, give the program to {spell_command('investigate')}")
    request, recorded = (
        replace(request, slow=request.slow or result.verdict == "pass"),
        run.machine_of(result),
    )
    if swept:
        program = program or swept.program
        timeout = swept.timeout if request.timeout == defaults.TIMEOUT_S else request.timeout
        python = request.python or swept.pythons[recorded.name]
        request = replace(request, allow_env=True, python=python, timeout=timeout)
    if not program:
        ways = f"{spell_option('script')} or {spell_option('module')}"
        raise LabError(
            f"a run file never chooses which script starts; name {name_of(result.case)} with {ways}"
        )
    case = setting_of(result.case, program, request.device)
    require_listed(case.env, request.allow_env)
    searched = _open_and_search(request, program, case, ask)
    notes = (
        *describe_differences(recorded, searched.machine, case.env),
        *_options_not_taken(result.case, case),
    )
    return replace(searched, notes=(*notes, *searched.notes))


def _options_not_taken(recorded: Case, case: Case) -> list[str]:
    """Return a note on each option of the recorded program that differs from the caller's, which was run."""
    spellings = {name: spell_option(name) for name in ("args", "fail_pattern", "check")}
    if not is_in_notebook():
        spellings["args"] = "its arguments after --"
    notes = []
    for name in PROGRAM_AXES:
        if name != "repeat" and name in recorded.axes and recorded[name] != case.get(name):
            advice = f": pass {spellings[name]}" if name in spellings else ""
            value = shlex.quote(str(recorded[name]))
            notes.append(f"The run had {name} {value}, which a run file cannot choose{advice}.")
    return notes


def _open_and_search(
    request: WorkaroundRequest, program: Program, case: Case, ask: Ask | None
) -> SwitchSearch:
    options = CaseOptions(timeout=request.timeout)
    (build,) = open_builds(program, [request.python])
    warn_of_repeated_runs(program)
    with Session(program, request.yes, ask) as session:
        return search_switches(ProgramRunner(session, build), case, request.slow, options, request.seconds)


@activity.doing("Starting the search")
def search_switches(
    runner: ProgramRunner, case: Case, slow: bool, options: CaseOptions, seconds: float
) -> SwitchSearch:
    """Search for the switches that make a program pass, or with `slow` for those that speed it up."""
    build, session = runner.build, runner.session
    if refusal := override_refusal(case.env, build.machine):
        raise LabError(refusal)
    log = TrialLog(PlainTrials(runner, case, options.timeout), options.stop, seconds=seconds)
    result = speed_up(log) if slow else find_workaround(log)
    notes = (*result.notes, *session.notes)
    if build.problem:
        notes = (build.problem, *notes)
    return SwitchSearch(**vars(replace(result, notes=notes)), _python=build.python, _program=session.program)
