"""Running a program with one setting, and making a result of how it ended."""

from __future__ import annotations

import os
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.engine.exits import crashed, describe_exit
from rocmlab.engine.pool import Options, turn
from rocmlab.engine.process import POLL_S
from rocmlab.engine.runners import Runner
from rocmlab.investigation.idle import ALREADY
from rocmlab.investigation.logs import diagnosis_of
from rocmlab.investigation.program import launcher
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.folder import missing_file
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.start import Lines, Start, Told, log_of, told_in
from rocmlab.knowledge.switches import inapplicable, thrown
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError, exception_line
from rocmlab.model.result import Check, Latency, Result
from rocmlab.model.words import last_line

GRACE_S = 3.0  # for a program to end by itself once it has printed its failure
TRACEBACK_S = 1.5  # for it to say where it hangs


def merged(runs: Sequence[Result]) -> Result:
    """One result for several runs of one setting."""
    failed = [run for run in runs if run.is_finding]
    shown = (failed or [run for run in runs if run.verdict != "pass"] or runs[-1:])[0]
    times = sorted(run.latency.median_us for run in runs if run.latency)
    latency = None
    if times and shown.verdict == "pass":
        low, _, high = statistics.quantiles(times, method="inclusive") if times[1:] else (0, 0, 0)
        latency = Latency(statistics.median(times), high - low, tuple(times))
    notes = shown.notes
    if others := dict.fromkeys(run.message for run in failed if run.message != shown.message):
        notes += (f"Another run failed differently: {next(iter(others))}",)
    counts = {"runs": len(runs), "failures": len(failed)}
    return replace(shown, latency=latency, notes=notes, details={**shown.details, **counts})


@dataclass(frozen=True)
class Trials:
    program: Program
    build: PythonBuild

    @property
    def start(self) -> Start:
        return Start(self.program, self.build.python)

    @property
    def runner(self) -> Runner:
        return Runner(self.build.machine, self.run)

    def run(self, case: Case, options: Options) -> Result:
        return merged([self.once(case, options) for _ in range(case.get("repeat", 1))])

    def once(self, case: Case, options: Options, survey: bool = False, keep: Path | None = None) -> Result:
        """`survey` notes the operators that it uses. Runs share what they tune only through `keep`."""
        options.stop.check()
        machine, setup = self.build.machine, launcher.Setup(case.env, case.switches, options.prelude)
        with (
            turn(machine.device, options.stop),
            tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as name,
        ):
            scratch = Path(name)
            command = self.start.command(case, setup, scratch, options.timeout, survey)
            env = self.start.env(setup, keep or scratch)
            child, matches = self._watch(command, env, scratch, options)
            told = told_in(scratch / "told")
            result = self._judged(case, child, matches, told, options.timeout)
            if result.verdict == "pass" and self.program.check:
                result = self.start.checked(result, scratch, options)
        ending = Ending(
            child.status,
            round(child.seconds, 3),
            child.peak_bytes or None,
            max(told["gpu_peak_bytes"], default=None),
            failures=int(result.is_finding),
            stdout=child.stdout,
            digest=self.program.digest,
        )
        timed = options.timing and result.verdict == "pass"
        log = log_of(child, scratch)
        missing = missing_file(self.program, log) if result.verdict == "error" else ()
        result = replace(
            result,
            log=log,
            latency=Latency(child.seconds * 1e6, 0, (child.seconds * 1e6,)) if timed else None,
            notes=(*result.notes, *missing, *self._notes(told, child.status)),
            machine=machine.name,
        )
        diagnosis = diagnosis_of(result, machine)
        seen = {
            "diagnosis": [finding.id for finding in diagnosis.findings] if diagnosis else [],
            "idle": self._idle(case, told),
            **({"example": True} if self.program.is_example else {}),
            **({"held": True} if told["held"] else {}),
            **({"refused": told["refused"][0]} if told["refused"] else {}),
            **({"operators": sorted(set(told["used"]))} if survey else {}),
        }
        return replace(result, details={**asdict(ending), **seen})

    def _watch(
        self, command: list[str], env: dict[str, str | None], scratch: Path, options: Options
    ) -> tuple[Child, list[str]]:
        matches: list[str] = []
        listeners = [Lines(self.program.fail_pattern, matches) for _ in range(2)]
        with Child(command, env=env, cwd=self.start.cwd, scratch=scratch, listeners=listeners) as child:
            deadline = time.monotonic() + options.timeout + TRACEBACK_S
            while not child.wait(POLL_S, options.stop) and time.monotonic() < deadline:
                if matches:  # a training run would go on for hours with its NaN
                    deadline = min(deadline, time.monotonic() + GRACE_S)
        if not child.seconds:
            raise LabError(last_line(child.output) or f"{self.build.python} cannot be started")
        return child, matches

    def _judged(self, case: Case, child: Child, matches: list[str], told: Told, limit: float) -> Result:
        status, pattern = child.status, self.program.fail_pattern
        checks = (Check("output", not matches, note=matches[0] if matches else f"no line matches {pattern}"),)
        result = Result(case, "pass", checks=checks if pattern else ())
        if told["refused"]:
            name, *error = told["refused"][:3]
            message = f"this build refuses {name}={case.switches[name]}: {exception_line(*error)}"
            return Result(case, "unsupported", message=message)
        if matches and not status:
            return replace(result, verdict="wrong", impact="serious", message=f"it printed {matches[0]!r}")
        if status is None or child.seconds > limit:
            notes = (f"If it is only slow, give it a longer {self.program.option('timeout')}.",)
            return replace(result, verdict="timeout", message=f"it timed out after {limit:g} s", notes=notes)
        if status == 0:
            return result
        if crashed(status, child.output):
            how = describe_exit(status) if status != 3 else "the process aborted"
            return replace(result, verdict="crash", message=how)
        said = last_line(child.output)
        message = describe_exit(status) + (said and f": {said}")
        if told["exception"]:
            message = exception_line(*told["exception"][:2])
        for name, value in thrown(case.switches).items():
            if value.declines and re.search(value.declines, message):
                message = f"{name}={case.switches[name]} does not suit it: {message}"
                return Result(case, "unsupported", message=message)
        return replace(result, verdict="error", message=message)

    def _notes(self, told: Told, status: int | None) -> list[str]:
        machine = self.build.machine
        own = dict.fromkeys(told["overruled"])
        notes = [f"The program sets {name} itself, so the toggle may have had no effect." for name in own]
        if others := sorted(set(told["gpu"]) - {machine.device_name}):
            notes.append(f"It ran on {' and '.join(others)}.")
        elif machine.kind != "cpu" and status == 0 and not told["gpu"]:
            notes.append("It did not use the GPU.")
        return notes

    def _idle(self, case: Case, told: Told) -> dict[str, str]:
        """The switches that changed nothing, and why."""
        idle = {}
        for name, value in thrown(case.switches).items():
            inherited = value.env and all(os.environ.get(n) == text for n, text in value.env.items())
            if not self.build.problem and (
                why := inapplicable(name, case.switches[name], self.build.machine)
            ):
                idle[name] = why
            elif not told["imported"]:
                idle[name] = "the program did not get as far as importing torch"
            elif name in told["unheeded"] and name not in told["heeded"]:
                idle[name] = "torch did not take it"
            elif name in told["already"] or (inherited and not value.code):
                idle[name] = ALREADY
        return idle
