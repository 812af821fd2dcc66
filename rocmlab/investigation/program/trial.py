"""Running a program with one setting, and making a result of how it ended."""

from __future__ import annotations

import json
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rocmlab.engine.child import Child
from rocmlab.engine.databases import private_databases
from rocmlab.engine.exits import crashed, describe_exit
from rocmlab.engine.log import decoded
from rocmlab.engine.pool import Options, turn
from rocmlab.engine.process import POLL_S
from rocmlab.engine.sweep import Runner
from rocmlab.engine.switches import inapplicable, thrown
from rocmlab.investigation.idle import ALREADY
from rocmlab.investigation.logs import diagnosis_of
from rocmlab.investigation.program import launcher
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.program import Program, parse_pattern
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError, exception_line
from rocmlab.model.result import Check, Latency, Result
from rocmlab.ops import operators

GRACE_S = 3.0  # for a program to end by itself once it has printed its failure
TRACEBACK_S = 1.5  # for it to say where it hangs
LONGEST_LINE = 16 << 10
_NOT_FOUND = (126, 127, 9009)  # what shells exit with
# In the stacks that a crash or a hang prints: the launcher's thread, and its frames.
_OWN_FRAMES = re.compile(
    r"^(Current t|T)hread .*\n  File .* in show_where_it_hangs\n\n?"
    r'|^  File "site.sitecustomize.py", line \d+ in .*\n',
    re.MULTILINE,
)

Told = dict[str, list[Any]]


class _Lines:
    """Looks for the failure pattern in all of one stream, of which only the ends are kept."""

    def __init__(self, pattern: str, matches: list[str]) -> None:
        self._pattern, self._matches, self._held = pattern and parse_pattern(pattern), matches, b""

    def __call__(self, data: bytes) -> None:
        if self._pattern and not self._matches:
            *lines, self._held = re.split(rb"[\r\n]", self._held + data)
            if not data or len(self._held) > LONGEST_LINE:
                lines.append(self._held)
                self._held = self._held[-LONGEST_LINE // 16 :]
            texts = (decoded(line) for line in lines if line)
            self._matches += [text.strip()[:400] for text in texts if self._pattern.search(text)][:1]


def _told(folder: Path) -> Told:
    told: Told = defaultdict(list)
    for file in folder.iterdir():
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):  # it was killed as it wrote
                for name, value in json.loads(line).items():
                    told[name] += value if isinstance(value, list) else [value]
    return told


def _last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:])[:400]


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
            command = self._command(case, setup, scratch, options.timeout, survey)
            env = self._env(setup, keep or scratch)
            child, matches = self._watch(command, env, scratch, options)
            told = _told(scratch / "told")
            result = self._judged(case, child, matches, told, options.timeout)
            if result.verdict == "pass" and self.program.check:
                result = self._checked(result, scratch, options)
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
        result = replace(
            result,
            log=_OWN_FRAMES.sub("", child.output.replace(f"{scratch}{os.sep}", "")),
            latency=Latency(child.seconds * 1e6, 0, (child.seconds * 1e6,)) if timed else None,
            notes=(*result.notes, *self._notes(told, child.status)),
            machine=machine.name,
        )
        diagnosis = diagnosis_of(result, machine)
        seen = {
            "diagnosis": [finding.id for finding in diagnosis.findings] if diagnosis else [],
            "idle": self._idle(case, told),
            **({"held": True} if told["held"] else {}),
            **({"refused": told["refused"][0]} if told["refused"] else {}),
            **({"operators": sorted(set(told["used"]))} if survey else {}),
        }
        return replace(result, details={**asdict(ending), **seen})

    @property
    def _cwd(self) -> Path:
        return Path(self.program.cwd or ".").absolute()

    def _command(
        self, case: Case, setup: launcher.Setup, scratch: Path, seconds: float, survey: bool
    ) -> list[str]:
        program, words = self.program, self.program.words(self.build.python)
        if program.cell:
            words = [str(scratch / "cell.py")]
            Path(words[0]).write_text(program.cell.source(case.axes), encoding="utf-8")
        kernels = {op.name: list(op.kernels) for op in operators().values() if op.kernels and survey}
        observed = launcher.Observed(str(scratch / "told"), time.time() + min(seconds, 1e6), kernels)
        file = scratch / "site" / "sitecustomize.py"  # under that name it needs no temporary copy
        for folder in ("told", "site"):
            (scratch / folder).mkdir()
        file.write_text(launcher.source(setup, words, program.args, observed=observed), encoding="utf-8")
        return [self.build.python, "-u", "-B", str(file)]

    def _env(self, setup: launcher.Setup, databases: Path) -> dict[str, str | None]:
        env: dict[str, str | None] = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        if "matplotlib_inline" in os.environ.get("MPLBACKEND", ""):  # a notebook's, which needs a notebook
            env["MPLBACKEND"] = "Agg"
        if self.program.cell:  # it may import what lies beside the notebook
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(self._cwd), os.environ.get("PYTHONPATH"))))
        return {**env, **setup.variables, **private_databases(setup.variables, databases, self._cwd)}

    def _watch(
        self, command: list[str], env: dict[str, str | None], scratch: Path, options: Options
    ) -> tuple[Child, list[str]]:
        matches: list[str] = []
        listeners = [_Lines(self.program.fail_pattern, matches) for _ in range(2)]
        with Child(command, env=env, cwd=self._cwd, scratch=scratch, listeners=listeners) as child:
            deadline = time.monotonic() + options.timeout + TRACEBACK_S
            while not child.wait(POLL_S, options.stop) and time.monotonic() < deadline:
                if matches:  # a training run would go on for hours with its NaN
                    deadline = min(deadline, time.monotonic() + GRACE_S)
        if not child.seconds:
            raise LabError(_last_line(child.output) or f"{self.build.python} cannot be started")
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
            notes = ("If it is only slow, give it a longer --timeout.",)
            return replace(result, verdict="timeout", message=f"it timed out after {limit:g} s", notes=notes)
        if status == 0:
            return result
        if crashed(status, child.output):
            how = describe_exit(status) if status != 3 else "the process aborted"
            return replace(result, verdict="crash", message=how)
        said = _last_line(child.output)
        message = describe_exit(status) + (said and f": {said}")
        if told["exception"]:
            message = exception_line(*told["exception"][:2])
        for name, value in thrown(case.switches).items():
            if value.declines and re.search(value.declines, message):
                message = f"{name}={case.switches[name]} does not suit it: {message}"
                return Result(case, "unsupported", message=message)
        return replace(result, verdict="error", message=message)

    def _checked(self, result: Result, scratch: Path, options: Options) -> Result:
        """It runs without the setting, which could bend its judgement. Its `python` is the program's."""
        path = os.pathsep.join((str(Path(self.build.python).parent), os.environ.get("PATH", "")))
        own = {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        with Child(self.program.check, env=own, cwd=self._cwd, scratch=scratch) as child:
            child.wait(options.timeout, options.stop)
        said = _last_line(child.output)
        if child.status in _NOT_FOUND or "is not recognized as an internal" in child.output:
            raise LabError(f"the check cannot be run: {said}")
        if child.status is None:
            message = f"the check timed out after {options.timeout:g} s"
            return replace(result, verdict="unsupported", unjudged="method", message=message)
        result = replace(result, checks=(*result.checks, Check("check", child.status == 0, note=said)))
        if child.status == 0:
            return result
        message = describe_exit(child.status).replace("the process", "the check") + (said and f": {said}")
        return replace(result, verdict="wrong", impact="serious", message=message)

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
