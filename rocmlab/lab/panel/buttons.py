"""What the panel's buttons do, for an operator and for a program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, Union

from markupsafe import Markup

from rocmlab.api.capture import capture_in
from rocmlab.api.compare import compare, under_each
from rocmlab.api.issue import issue_for, issue_of
from rocmlab.api.mending import Mended, search_switches
from rocmlab.api.run import Run
from rocmlab.api.sweeps import RECORDED
from rocmlab.api.workaround import Workarounds
from rocmlab.engine import activity, filing
from rocmlab.engine.pool import Options
from rocmlab.engine.stop import Stop
from rocmlab.engine.sweep import sweep
from rocmlab.investigation.evidence import Evidence
from rocmlab.investigation.program import fixed_py as launcher
from rocmlab.investigation.program.builds import open_builds
from rocmlab.investigation.program.cases import once
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import program_of, split_arguments
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.repro.script import script
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.investigation.search.of_call import akin, search
from rocmlab.investigation.search.trials import SECONDS
from rocmlab.lab.panel.subjects import OperatorBench, ProgramBench
from rocmlab.model.case import Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, calls_among
from rocmlab.model.result import Result
from rocmlab.views import script as script_view
from rocmlab.views import shrink as shrink_view
from rocmlab.views.program_search import launcher_view
from rocmlab.views.summary import count
from rocmlab.views.view import View, code

Found = TypeVar("Found")


@dataclass(frozen=True)
class Chosen:
    """What was selected when a button was pressed."""

    run: Run  # in the grid
    result: Result
    swept: Result  # its cell there, which it may have been shrunk from
    own: RunRecord  # the run that `result` is in
    report: Callable[[str, int, int], None]  # the step's progress

    @property
    def machine(self) -> Machine:
        return self.run.machine_of(self.result)


@dataclass(frozen=True)
class Captured:
    """It takes the place of the toggles and their run."""

    run: Run
    title: str
    code: str


@dataclass(frozen=True)
class Shrunk:
    run: RunRecord  # its first case becomes the selected one
    view: View


Outcome = Union[View, Captured, Shrunk]
Take = Callable[[Chosen, str, Stop], Outcome]  # with the text of the step's field


@dataclass(frozen=True)
class Step:
    name: str
    about: str
    take: Take
    needs_finding: bool = False
    asks: str = ""  # what its field wants, if it has one
    optional: bool = False  # the field may stay empty
    of_run: bool = False  # its outcome is not about the selected case


def _saved(name: str, text: str) -> Markup:
    said = Markup("<p>Saved as <code>{}</code> in the notebook's folder.</p>")
    return said.format(filing.file(name, text).name)


def _issue(text: str) -> View:
    advice = Markup('<p class="rl-dim">Nothing is uploaded. Read it before you post it.</p>')
    parts = (_saved("issue.md", text) + advice + code(text, "issue.md"),)
    return View("An issue, ready to file.", parts, label="issue")


def _compare_step(take: Take) -> Step:
    about = "Compare these cases with an earlier build."
    return Step("Compare", about, take, asks="Another Python, or a run", of_run=True)


def _is_run(text: str) -> bool:
    return text.startswith(RECORDED) or bool({".jsonl", ".json", ".gz"} & set(Path(text).suffixes))


def _launcher_step(take: Take) -> Step:
    about = "Write a file that runs your program with the workaround, and needs no rocmlab."
    return Step("Launcher", about, take, asks="fixed.py, or another name", optional=True)


def _searched(found: dict[Case, Found], chosen: Chosen) -> Found:
    if chosen.result.case not in found:
        raise LabError("press Workaround first: the launcher is written for what that finds")
    return found[chosen.result.case]


class OperatorSteps:
    def __init__(self, bench: OperatorBench) -> None:
        self.bench, self.pool = bench, bench.pool
        self.found: dict[Case, Workarounds] = {}

    def workaround(self, chosen: Chosen, text: str, stop: Stop) -> View:
        found = search(
            self.pool, chosen.machine, chosen.result, others=akin(chosen.run, chosen.result), stop=stop
        )
        self.found[chosen.result.case] = Workarounds(**vars(found), _python=self.pool.python)
        return self.found[chosen.result.case].view()

    def launcher(self, chosen: Chosen, text: str, stop: Stop) -> View:
        return _searched(self.found, chosen).launcher(text or "fixed.py").view()

    def shrink(self, chosen: Chosen, text: str, stop: Stop) -> Outcome:
        shrunk = shrink(self.pool, chosen.machine, chosen.result, stop=stop)
        view, smallest, large = shrink_view.view(shrunk), shrunk.smallest, chosen.result
        changed = (smallest.case, smallest.depends_on) != (large.case, large.depends_on)
        return Shrunk(shrunk.record, view) if shrunk.reproduced and changed else view

    def script(self, chosen: Chosen, text: str, stop: Stop) -> View:
        written = script(self.pool, chosen.machine, chosen.result, stop=stop)
        view = script_view.view(written)
        return replace(view, parts=(_saved("repro.py", written.source), *view.parts))

    def report(self, chosen: Chosen, text: str, stop: Stop) -> View:
        return _issue(issue_for(self.pool, chosen.machine, chosen.own, chosen.result, stop))

    def compare(self, chosen: Chosen, text: str, stop: Stop) -> View:
        if _is_run(text):
            return compare(text, chosen.run).view()
        cases = [result.case for result in calls_among(chosen.run.results)]
        (other,) = under_each(cases, [text], chosen.machine.device, Options(stop=stop))
        stop.check()
        return compare(other, chosen.run).view()

    def capture(self, chosen: Chosen, text: str, stop: Stop) -> Captured:
        path, *arguments = [text] if Path(text).is_file() else split_arguments(text)
        program = program_of(path, args=arguments, pythons=[self.pool.python])
        with Session(program, ask=self.bench.ask) as session:
            run = capture_in(self.pool, session, Options(stop=stop))
        return Captured(run, f"The calls of {program.name}", self.bench.capture_code(path, arguments))

    def of_a_call(self, take: Take) -> Take:
        """It shows what the step is doing. After Capture, the selection can be the whole script."""

        def guarded(chosen: Chosen, text: str, stop: Stop) -> Outcome:
            if chosen.result.case.is_script:
                raise LabError(
                    "that is the whole script; select one of its calls, or give it to rocmlab.explore"
                )
            with activity.shown(lambda task, _: chosen.report(task.text, task.done, task.total)):
                return take(chosen, text, stop)

        return guarded

    def all(self) -> tuple[Step, ...]:
        call = self.of_a_call
        return (
            Step(
                "Workaround",
                "Try changes on the selected case: what mends it, or speeds it up.",
                call(self.workaround),
            ),
            Step(
                "Shrink",
                "Find the smallest case that fails in the same way.",
                call(self.shrink),
                needs_finding=True,
            ),
            Step(
                "Script",
                "Write a torch-only script that shows the fault.",
                call(self.script),
                needs_finding=True,
            ),
            Step("Report", "Write an issue that is ready to file.", call(self.report), needs_finding=True),
            _launcher_step(self.launcher),
            _compare_step(self.compare),
            Step(
                "Capture",
                "Run a script, and show its calls here.",
                self.capture,
                asks="A script and its arguments",
                of_run=True,
            ),
        )


class ProgramSteps:
    def __init__(self, bench: ProgramBench) -> None:
        self.bench = bench
        self.found: dict[Case, Mended] = {}

    def workaround(self, chosen: Chosen, text: str, stop: Stop) -> View:
        case, slow = chosen.result.case, chosen.result.verdict == "pass"
        runner, options = self.bench.runner_on(chosen.machine), Options(timeout=self.bench.timeout, stop=stop)
        self.found[case] = search_switches(runner, once(case), slow, options, SECONDS, chosen.report)
        return self.found[case].view()

    def launcher(self, chosen: Chosen, text: str, stop: Stop) -> View:
        """Of the search's answer, or else of a setting that passes."""
        result, path = chosen.result, text or "fixed.py"
        found = self.found.get(result.case)
        change = Change.of_case(result.case)
        if result.verdict != "pass" or not change.snippet() or (found and found.workarounds):
            return _searched(self.found, chosen).launcher(path).view()
        about = [f"It passed {count(Ending.of(result).runs, 'run')} as {result.case.label()}."]
        python = self.bench.runner_on(chosen.machine).build.python
        return launcher_view(launcher.write(path, change, about, python, self.bench.program))

    def report(self, chosen: Chosen, text: str, stop: Stop) -> View:
        return _issue(
            issue_of(chosen.run, chosen.result, Evidence(search=self.found.get(chosen.result.case)))
        )

    def compare(self, chosen: Chosen, text: str, stop: Stop) -> View:
        if _is_run(text):
            return compare(text, chosen.run).view()
        (build,) = open_builds(self.bench.program, [text], stop)
        runner, options = (
            ProgramRunner(self.bench.session, build).runner,
            Options(timeout=self.bench.timeout, stop=stop),
        )
        other = sweep([result.case for result in chosen.run.results], [runner], options)
        stop.check()
        return compare(other, chosen.run).view()

    def all(self) -> tuple[Step, ...]:
        return (
            Step(
                "Workaround",
                "Search the switches: what mends the selected case, or speeds it up.",
                self.workaround,
            ),
            Step("Report", "Write an issue that is ready to file.", self.report, needs_finding=True),
            _launcher_step(self.launcher),
            _compare_step(self.compare),
        )
