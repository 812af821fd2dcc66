"""A program's runs as results, which tables, plots and run files take."""

from __future__ import annotations

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rocmlab.engine.pool import device_turn
from rocmlab.engine.runners import Runner
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.ineffective import ALREADY
from rocmlab.investigation.analysis.logs import diagnosis_of
from rocmlab.investigation.program.against_eager import TIMER, with_compiled_verdict, with_times
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.folder import missing_file_notes
from rocmlab.investigation.program.run import ProgramRun, Watch, run_program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.program.supervision import Limits
from rocmlab.investigation.recording.run_end import KEYBOARD, USER
from rocmlab.knowledge.switches import active_switches, why_switch_is_inapplicable
from rocmlab.model.case import SCRIPT, Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import exception_line
from rocmlab.model.result import BAD_START, FILES_DIFFER, Latency, Result

PIPE_ANSWERS = (
    "Run rocmlab in a terminal and type the answers once, or pipe them in. Each later run gets the same."
)


def case_of(run: ProgramRun) -> Case:
    """Return the case that describes a run: its program, its variables and its switches."""
    return Case(SCRIPT, {**run.program.axes, **run.program.cell_values}, run.change.env, run.change.switches)


def _details(run: ProgramRun, failed: bool) -> dict[str, object]:
    ending = Ending(
        run.end.status,
        run.seconds,
        run.peak_bytes or None,
        max(run.reports["gpu_peak_bytes"], default=None),
        failures=int(failed),
        stdout="" if run.journals.watched else run.end.stdout,
        digest=run.program.digest,
    )
    flags = {
        "example": run.program.is_example,
        "held": bool(run.reports["held"]),
        BAD_START: run.end.is_bad_start,
    }
    return {**asdict(ending), **{name: True for name, value in flags.items() if value}, **run.end.details}


def _advice(run: ProgramRun) -> tuple[str, ...]:
    """Return notes on what the user can do about a missing file, a question or processes left running."""
    notes: list[str] = []
    if run.end.failure == "error":
        notes += missing_file_notes(run.program, run.end.log)
    if run.end.cause == KEYBOARD:
        notes.append(PIPE_ANSWERS)
    if run.left_running:
        notes.append(
            f"It left {run.left_running} process(es) running, which rocmlab waited for and then ended."
        )
    return tuple(notes)


def watched_result(run: ProgramRun) -> Result:
    """Return a watched run's result. Its message follows the program's name."""
    end = run.end
    return Result(
        case_of(run),
        end.failure or "pass",
        log=end.log if end.failure else "",
        message=f"{end.message.rstrip('.')}.",
        notes=_advice(run),
        details={**_details(run, bool(end.failure)), "captured": True},
        impact="serious" if end.failure == "wrong" else "",
    )


def _with_faults(run: ProgramRun) -> ProgramRun:
    """Return a watched run in which a program that exits 0 with wrong numbers has failed."""
    if run.end.failure or not run.culprits:
        return run
    first = run.culprits[0]
    what = "NaN or infinity" if first.growth else "wrong numbers"
    message = f"{run.end.message}, and got {what} from {first.op} at {first.site.line}"
    return replace(run, end=run.end.failed("wrong", message))


def result_with_faults(run: ProgramRun) -> Result:
    """Return a watched run's result, in which a program that exits 0 with wrong numbers has failed."""
    return watched_result(_with_faults(run))


def plain_verdict(run: ProgramRun, case: Case) -> Result:
    """Return a run's verdict by its ending alone. A switch that cannot be used makes it unsupported."""
    end = run.end
    if refusals := run.reports["refused"]:
        name, *error = refusals[0]
        message = f"this build refuses {name}={case.switches[name]}: {exception_line(*error)}"
        return Result(case, "unsupported", message=message, details={"refused": name})
    for name, value in active_switches(case.switches).items():
        if end.failure == "error" and value.declines and re.search(value.declines, end.reason):
            return Result(
                case, "unsupported", message=f"{name}={case.switches[name]} does not suit it: {end.reason}"
            )
    if end.unchecked:
        return Result(case, "unsupported", checks=end.checks, unjudged="method", message=end.unchecked)
    slow = (f"If it is only slow, give it a longer {run.program.option('timeout')}.",)
    return Result(
        case,
        end.failure or "pass",
        checks=end.checks,
        message=end.reason,
        impact="serious" if end.failure == "wrong" else "",
        notes=slow if end.failure == "timeout" else (),
    )


def _device_notes(run: ProgramRun, build: PythonBuild) -> list[str]:
    """Return notes where the program overruled a variable, or did not run on the device that was meant."""
    machine, reports = build.machine, run.reports
    overruled = dict.fromkeys(name for report in reports["overruled"] for name in report)
    notes = [f"The program sets {name} itself, so the toggle may have had no effect." for name in overruled]
    if others := sorted(set(reports["gpu"]) - {machine.device_name}):
        notes.append(f"It ran on {' and '.join(others)}.")
    elif machine.kind != "cpu" and run.end.status == 0 and not reports["gpu"]:
        notes.append("It did not use the GPU.")
    return notes


def _ineffective_switches(run: ProgramRun, build: PythonBuild) -> dict[str, str]:
    """Return the switches that changed nothing, and why."""
    ineffective, reports, chosen = {}, run.reports, run.change.switches
    for name, value in active_switches(chosen).items():
        inherited = value.env and all(
            os.environ.get(variable) == text for variable, text in value.env.items()
        )
        if not build.problem and (why := why_switch_is_inapplicable(name, chosen[name], build.machine)):
            ineffective[name] = why
        elif not reports["imported"]:
            ineffective[name] = "the program did not get as far as importing torch"
        elif name in reports["unheeded"] and name not in reports["heeded"]:
            ineffective[name] = "torch did not take it"
        elif name in reports["already"] or (inherited and not value.code):
            ineffective[name] = ALREADY
    return ineffective


def plain_result(run: ProgramRun, build: PythonBuild, case: Case, timing: bool = True) -> Result:
    """Return the result of a run that was not watched."""
    result, micros = plain_verdict(run, case), run.seconds * 1e6
    result = replace(
        result,
        log=run.end.log,
        latency=Latency(micros, 0, (micros,)) if timing and result.verdict == "pass" else None,
        notes=(*result.notes, *_advice(run), *_device_notes(run, build)),
        machine=build.machine.name,
    )
    diagnosis = diagnosis_of(result, build.machine)
    explanations = {
        "diagnosis": [finding.id for finding in diagnosis.findings] if diagnosis else [],
        "idle": _ineffective_switches(run, build),
    }
    return replace(result, details={**_details(run, result.is_finding), **result.details, **explanations})


def _latency_of(runs: Sequence[Result]) -> Latency | None:
    """Return the median and the spread of the times of several runs, if any was timed."""
    times = sorted(run.latency.median_us for run in runs if run.latency)
    if not times:
        return None
    spread: float = 0
    if len(times) > 1:
        low, _, high = statistics.quantiles(times, method="inclusive")
        spread = high - low
    return Latency(statistics.median(times), spread, tuple(times))


def merge_runs(runs: Sequence[Result]) -> Result:
    """Return one result for several runs of one setting. If any failed, it is the first such run's."""
    failed = [run for run in runs if run.is_finding]
    not_passed = failed or [run for run in runs if run.verdict != "pass"]
    shown = not_passed[0] if not_passed else runs[-1]
    latency = None if not_passed else _latency_of(runs)
    notes = shown.notes
    if others := [run.message for run in failed if run.message != shown.message]:
        notes += (f"Another run failed differently: {others[0]}",)
    counts = {"runs": len(runs), "failures": len(failed)}
    return replace(shown, latency=latency, notes=notes, details={**shown.details, **counts})


@dataclass(frozen=True)
class ProgramRunner:
    """Runs the cases of a session's program under one build. They are watched only against eager."""

    session: Session
    build: PythonBuild

    @property
    def runner(self) -> Runner:
        """This runner as a sweep takes it."""
        return Runner(self.build.machine, self.run)

    def start(
        self,
        case: Case,
        change: Change,
        limits: Limits,
        stop: Stop,
        watch: Watch | None = None,
        tuned: Path | None = None,
    ) -> ProgramRun:
        """Run the program once with a change. Of `case`, only the values of a cell's names count."""
        program = self.session.program.under(self.build.python).with_cell_values(case.axes)
        change = replace(change, packages=change.packages or self.build.side)
        self.session.has_gpu |= self.build.machine.kind != "cpu"
        with device_turn(self.build.machine.device, stop):
            return run_program(program, change, limits, watch, self.session, stop, databases=tuned)

    def run_once(
        self, case: Case, options: CaseOptions, change: Change | None = None, tuned: Path | None = None
    ) -> Result:
        """Run a case once, and return its result. `change` is the case's own, with code or packages added.

        Runs share what they tune only through the folder `tuned`.
        """
        limits = Limits(run_seconds=options.timeout, check_seconds=options.timeout)
        started_alike = not self.session.strays
        change = change or Change.of_case(case)
        if self.session.program.against_eager:
            result = self._against_eager(case, change, limits, options)
        else:
            run = self.start(case, change, limits, options.stop, tuned=tuned)
            result = plain_result(run, self.build, case, options.timing)
        return result if started_alike else replace(result, details={**result.details, FILES_DIFFER: True})

    def _against_eager(self, case: Case, change: Change, limits: Limits, options: CaseOptions) -> Result:
        """Time a case's compiled functions in one run, and judge them in another.

        The timed run is the first, since the other would fill the compiler's cache for it.
        """
        timed = self.start(case, change.plus(TIMER), limits, options.stop) if options.timing else None
        if timed and (timed.end.failure not in ("", "wrong") or timed.reports["refused"]):
            return with_times(plain_result(timed, self.build, case, timing=False), timed)
        watched = _with_faults(self.start(case, change, limits, options.stop, Watch()))
        result = plain_result(watched, self.build, case, timing=False)
        if timed and timed.end.failure and not result.is_finding:
            result = plain_result(timed, self.build, case, timing=False)
        result = with_compiled_verdict(result, watched)
        result = replace(result, details={**result.details, "stdout": watched.end.stdout})
        return with_times(result, timed) if timed else result

    def run(self, case: Case, options: CaseOptions) -> Result:
        """Run a case as often as it says. A failure is kept, even if the later runs are stopped."""
        results: list[Result] = []
        try:
            for _ in range(case.get("repeat", 1)):
                results.append(self.run_once(case, options))
        except Stopped:
            if not any(result.is_finding for result in results):
                raise
        return merge_runs(results)

    def operators_used(self, case: Case, options: CaseOptions) -> list[str]:
        """Watch one run, and return the operators that it calls."""
        limits = Limits(call_seconds=options.timeout, check_seconds=options.timeout, seconds=options.timeout)
        run = self.start(case, Change.of_case(case), limits, options.stop, Watch(judges=False))
        if run.end.stopped_by == USER:
            raise KeyboardInterrupt
        return run.summary.operators
