"""What a panel runs: an operator in workers, or the user's program.

The rest of the panel knows only the interface, `Subject`.
"""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from rocmlab.api.investigate import run_investigation
from rocmlab.api.results import Run
from rocmlab.api.run import run_program_cases
from rocmlab.api.workaround import ProgramWorkarounds, Workarounds, search_program
from rocmlab.engine import plan
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.outputs import write_under_free_name
from rocmlab.engine.pool import Pool, device_turn
from rocmlab.engine.runners import Runner, local_runners
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.compare import without_repeats
from rocmlab.investigation.comparing import sweep_under_each
from rocmlab.investigation.finding.evidence import Evidence
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from rocmlab.investigation.other_builds.of_program import OWN_BUILD, ProgramBuilds
from rocmlab.investigation.program import cases as program_cases
from rocmlab.investigation.program import fixed_py
from rocmlab.investigation.program.application_switches import offered_switches
from rocmlab.investigation.program.builds import PythonBuild, open_builds
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.permission import Ask, Permission, halt_as_error
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.request import SEVERAL_TIMES, PathLike, ProgramRequest, SweepRequest
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.search.of_call import related_findings, search_call
from rocmlab.knowledge.switch_entries import Switch
from rocmlab.knowledge.switches import owner_of, parse_switch_value, switches, why_switch_is_inapplicable
from rocmlab.knowledge.variables import why_variable_is_ignored
from rocmlab.lab.panel.selection import key_of
from rocmlab.lab.panel.toggles import Grid, ToggleOffer, ToggleValues
from rocmlab.model import defaults
from rocmlab.model.axes import Axis
from rocmlab.model.case import DEFAULT, SCRIPT, Case
from rocmlab.model.ending import Ending
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.packages import without_credentials
from rocmlab.model.record import RunRecord, calls_among, name_of
from rocmlab.model.result import Result
from rocmlab.ops import operator, operators
from rocmlab.share.issue_of_run import issue_for, issue_of
from rocmlab.views.case_command import chosen_axes, python_call
from rocmlab.views.phrases import count
from rocmlab.views.program_search import fixed_py_document
from rocmlab.views.view import View

BUILD = "build"  # the toggle of a program's builds
_CODE_WIDTH = 100  # characters of Python on one line
_COMPILER_SWITCHES = ("compile_backend", "compile_mode", "compile_dynamic")
_COMPILER_VARIABLES = ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCHINDUCTOR_EMULATE_PRECISION_CASTS")
_CALLED_AGAIN = " Its compiled functions are also called again after it ends, to time them."
_FILES_TURN = "the user's files"  # a turn like a device's: an investigation's files are no run's to put back
_NO_SEARCH_YET = "press Workaround first: the launcher is written for what that finds"


@dataclass(frozen=True)
class ButtonPress:
    """What was selected and typed when a button was pressed, and the stop that its Cancel requests."""

    run: Run  # the one in the grid
    result: Result  # the selected one, which may be the shrunk form of one in the grid
    result_run: RunRecord  # the run that `result` belongs to
    text: str  # in the button's field
    stop: Stop

    @property
    def machine(self) -> Machine:
        """The machine that the selected case ran on."""
        return self.run.machine_of(self.result)


class Subject(ABC):
    """What a panel sweeps, and what its buttons work on."""

    offer: ToggleOffer
    runs_on_every_runner: bool  # else each case runs once, on whichever runner is free
    ask: Ask  # the panel sets it, to ask whether a program may run again

    @abstractmethod
    def cases(self, axes: Grid, env: Grid) -> list[Case]:
        """Return a case for every combination of the toggles. Raise LabError for bad values."""

    @abstractmethod
    def python_code(self, axes: Grid, env: Grid) -> str:
        """Return the Python that makes the same run, or nothing if none can."""

    @abstractmethod
    def runners(
        self, cases: Sequence[Case], toggles: ToggleValues, stop: Stop
    ) -> AbstractContextManager[list[Runner]]:
        """Lend the runners for one sweep of these cases."""

    @abstractmethod
    def search_workarounds(self, press: ButtonPress) -> View:
        """Search for what mends the selected case or speeds it up, and remember it for `write_launcher`."""

    @abstractmethod
    def write_launcher(self, press: ButtonPress, path: str) -> View:
        """Write a file that runs a program with the selected case's workaround."""

    @abstractmethod
    def issue_text(self, press: ButtonPress) -> str:
        """Return an issue about the selected finding, as Markdown."""

    @abstractmethod
    def run_under(self, python: str, press: ButtonPress) -> RunRecord:
        """Run the cases of the grid under another Python."""

    @abstractmethod
    def close(self) -> None:
        """End its processes. A later sweep or button starts them again."""


def _call_code(function: str, first: str, axes: Grid, options: Mapping[str, Any]) -> str:
    """Return a call of one of rocmlab's functions, without the options that are not set."""
    keywords = {name: values[0] if len(values) == 1 else values for name, values in axes.items()}
    keywords |= {name: value for name, value in options.items() if value}
    return python_call(function, first, keywords, _CODE_WIDTH)


def require_call(result: Result) -> None:
    """Raise if the result is that of a whole script, which an operator's panel shows after Capture."""
    if result.case.is_script:
        raise LabError("that is the whole script; select one of its calls, or give it to rocmlab.explore")


class OperatorSubject(Subject):
    """An operator, whose cases are split among workers that stay warm."""

    runs_on_every_runner = False

    def __init__(self, op: str, python: PathLike | None, device: str | None) -> None:
        self.op = operator(op)
        self.pool = Pool(python)
        self.offer = ToggleOffer(op, self.op.title, self.op.axes, self.op.variables, self._why_ignored)
        self._python = python and os.fspath(python)
        self._device = device
        self._searches: dict[Case, Workarounds] = {}

    def _why_ignored(self, axis: str, machine: Machine) -> str:
        gpu_only = [candidate.name for candidate in self.op.axes if candidate.gpu_only]
        return "matters only on a GPU" if machine.kind == "cpu" and axis in gpu_only else ""

    def cases(self, axes: Grid, env: Grid) -> list[Case]:
        return plan.expand(self.op.name, axes, env)

    def _run_code(self, op: str, axes: Grid, env: Mapping[str, Any]) -> str:
        return _call_code("run", repr(op), axes, {"env": env, "python": self._python, "device": self._device})

    def python_code(self, axes: Grid, env: Grid) -> str:
        return self._run_code(self.op.name, axes, env)

    def case_code(self, case: Case) -> str:
        """Return the Python that runs one case, which after Capture may be another operator's."""
        axes = {name: [value] for name, value in chosen_axes(case).items()}
        return self._run_code(case.op, axes, dict(case.env))

    def capture_code(self, script: str, args: list[str]) -> str:
        """Return the Python that captures a script's calls."""
        return _call_code("capture", repr(script), {}, {"args": args, "python": self._python})

    @contextmanager
    def runners(self, cases: Sequence[Case], toggles: ToggleValues, stop: Stop) -> Iterator[list[Runner]]:
        runners = local_runners(self.pool, cases, self._device, stop)
        yield runners
        if stop.requested:
            return
        # The next toggle of a variable may need an import of its own, which can start now.
        next_envs = []
        for name, values in toggles.offered_env.items():
            if not why_variable_is_ignored(name, runners[0].machine, self.op.name):
                next_envs += [{**cases[0].env, name: value} for value in values]
        self.pool.warm(next_envs)

    def pool_for(self, press: ButtonPress) -> Pool:
        """Return the workers for one button's work. They ask before they run a case after a GPU hang."""
        permission = Permission(name_of(press.result.case), False, self.ask)
        return with_permission(self.pool, permission, press.stop)

    def search_workarounds(self, press: ButtonPress) -> View:
        require_call(press.result)
        pool, others = self.pool_for(press), related_findings(press.run, press.result)
        searched = search_call(pool, press.machine, press.result, others=others, stop=press.stop)
        searched = replace(searched, notes=(*searched.notes, *pool.hooks.refusals))
        workarounds = Workarounds(**vars(searched), _python=self.pool.python)
        self._searches[press.result.case] = workarounds
        return workarounds.view()

    def write_launcher(self, press: ButtonPress, path: str) -> View:
        if press.result.case not in self._searches:
            raise LabError(_NO_SEARCH_YET)
        return self._searches[press.result.case].launcher(path).view()

    def issue_text(self, press: ButtonPress) -> str:
        require_call(press.result)
        return issue_for(self.pool_for(press), press.machine, press.result_run, press.result, press.stop)

    def run_under(self, python: str, press: ButtonPress) -> RunRecord:
        cases = [result.case for result in calls_among(press.run.results)]
        (run,) = sweep_under_each(cases, [python], press.machine.device, CaseOptions(stop=press.stop))
        return run

    def close(self) -> None:
        self.pool.close()


def _switch_axis(name: str, switch: Switch, program: Program) -> Axis:
    starts_unfolded = "cpu" in switch.used_by and bool(switch.ops or owner_of(name))
    if program.against_eager:
        starts_unfolded = name in _COMPILER_SWITCHES
    choices = (DEFAULT, *switch.words())
    parse = partial(parse_switch_value, name)
    return Axis(name, switch.about, DEFAULT, parse, choices, advanced=not starts_unfolded)


def _cell_variables(program: Program) -> list[str]:
    """Return the variables that a cell reads, and those of the operators that it names."""
    if not program.cell:
        return []
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", program.cell.text).lower()
    names = list(program.cell.variables)
    for op in operators().values():
        if re.search(r"(?<![a-z])" + "_?".join(op.name), text):  # at the start of a word, or of a part of one
            names += op.variables
    return list(dict.fromkeys(names))


def _why_switch_is_ignored(axis: str, machine: Machine) -> str:
    return why_switch_is_inapplicable(axis, DEFAULT, machine) if axis in switches() and machine.torch else ""


def _program_offer(program: Program, builds: ProgramBuilds) -> ToggleOffer:
    title = "The cell" if program.cell else program.name
    cell_axes = program.cell.axes if program.cell else ()
    has_build = builds.has_one_python and all(axis.name != BUILD for axis in cell_axes)
    about = "Another build of torch or of a package, which is downloaded beside yours after a question."
    choices = (OWN_BUILD, *(builds.worth_trying() if has_build else ()))
    build = Axis(BUILD, about, OWN_BUILD, builds.checked, choices, advanced=False, separator="\n")
    against_eager, build_axes = program.against_eager, [build] if has_build else []
    switch_axes = [_switch_axis(name, switch, program) for name, switch in offered_switches(program).items()]
    return ToggleOffer(
        SCRIPT,
        f"{title}, compiled against eager" if against_eager else title,
        axes=(
            *cell_axes,
            *((*switch_axes, *build_axes) if against_eager else (*build_axes, *switch_axes)),
            program_cases.REPEAT,
        ),
        variables=(
            *_cell_variables(program),
            *(_COMPILER_VARIABLES if against_eager else ()),
            "OMP_NUM_THREADS",
        ),
        why_ignored=_why_switch_is_ignored,
        folded_title="More switches",
        warning=SEVERAL_TIMES.format(title) + (_CALLED_AGAIN if against_eager else ""),
        open_axes={BUILD: "another, as torch==2.9.1"} if has_build else {},
    )


def _split_axes(axes: Grid) -> tuple[Grid, Grid, Any]:
    """Return the values of a cell's own names, the values of the switches, and the number of repeats."""
    cell_values = {name: values for name, values in axes.items() if name not in (*switches(), "repeat")}
    switch_values = {name: values for name, values in axes.items() if name in switches()}
    return cell_values, switch_values, max(axes.get("repeat", [1]))


class ProgramSubject(Subject):
    """The user's program. Every case runs under every Python, each time in a process of its own."""

    runs_on_every_runner = True

    def __init__(self, request: SweepRequest) -> None:
        self._request, self._program = request, request.program()
        self.is_against_eager = self._program.against_eager
        self._session = Session(self._program, request.yes, lambda question, stop: self.ask(question, stop))
        self._timeout = CaseOptions(timeout=request.timeout).timeout
        self._pythons, self._device = request.pythons, request.device
        for python in self._pythons:
            find_python(python)  # a wrong one is refused here, in the cell
        self._program_builds = ProgramBuilds(self._program, request)
        self.offer = _program_offer(self._program, self._program_builds)
        self._builds: list[PythonBuild] = []
        self._searches: dict[tuple[Case, str], ProgramWorkarounds] = {}

    def cases(self, axes: Grid, env: Grid) -> list[Case]:
        cell_values, switch_values, repeat = _split_axes(axes)
        if self.offer.open_axes:  # each build is a runner
            cell_values = {name: values for name, values in cell_values.items() if name != BUILD}
        return program_cases.expand(self._program, env, switch_values, repeat, self._device, cell_values)

    def python_code(self, axes: Grid, env: Grid) -> str:
        program = self._program.as_named
        if program.cell:
            return ""
        _, switch_values, repeat = _split_axes(axes)
        options = {
            "module": program.module,
            "args": program.args,
            "cwd": program.cwd,
            "fail_pattern": program.fail_pattern,
            "check": program.check,
            "against_eager": program.against_eager,
            "switches": switch_values,
            "env": env,
            "repeat": repeat if repeat > 1 else None,
            "device": self._device,
            "python": [os.fspath(python) for python in self._pythons if python],
            "builds": [without_credentials(text) for text in axes.get(BUILD, ()) if text != OWN_BUILD],
            "index_url": without_credentials(self._program_builds.index_url),
            "timeout": self._timeout,
        }
        script = program.path or program.command
        return _call_code("run", repr(script) if script else "", {}, options)

    @contextmanager
    def runners(self, cases: Sequence[Case], toggles: ToggleValues, stop: Stop) -> Iterator[list[Runner]]:
        chosen = toggles.axes.get(BUILD) if self.offer.open_axes else None
        self._builds = self._program_builds.open(chosen or [OWN_BUILD], self._session.ask, stop)
        yield [Runner(build.machine, partial(self._run_case, build)) for build in self._builds]

    def _run_case(self, build: PythonBuild, case: Case, options: CaseOptions) -> Result:
        """Run a case once, for both its verdict and its time. Its notes say what became of the files."""
        runner = ProgramRunner(self._session, build)
        with halt_as_error(), device_turn(_FILES_TURN, options.stop):
            result = runner.run(case, replace(options, timing=True, timeout=self._timeout))
        return replace(result, notes=(*result.notes, *self._session.notes))

    def _build_of(self, machine: Machine) -> PythonBuild:
        return next(build for build in self._builds if build.machine == machine)

    def investigate(self, press: ButtonPress) -> View:
        """Investigate the program in the selected setting. A cell is first saved, for its fix to start."""
        case, build = press.result.case, self._build_of(press.machine)
        if build.side:
            raise LabError("Investigate runs your own build; select one of its cases")
        given = {field.name: getattr(self._request, field.name) for field in fields(ProgramRequest)}
        variables = self._program.secrets.revealed(case.env)
        given |= {"python": build.python, "device": None, "env": {n: [v] for n, v in variables.items()}}
        with device_turn(_FILES_TURN, press.stop):
            if cell := self._program.cell:
                given["script"] = write_under_free_name(self._program.name, cell.source(case.axes))
            request = InvestigateRequest(**given, switches=Change.of_case(case).active_switches)
            return run_investigation(request, FrontEnd(ask=self.ask, stop=press.stop)).view()

    def search_workarounds(self, press: ButtonPress) -> View:
        case, is_for_speed = press.result.case, press.result.verdict == "pass"
        runner = ProgramRunner(self._session, self._build_of(press.machine))
        options = CaseOptions(timeout=self._timeout, stop=press.stop)
        self._searches[key_of(press.result)] = searched = search_program(
            runner, without_repeats(case), is_for_speed, options, defaults.WORKAROUND_S
        )
        return searched.view()

    def write_launcher(self, press: ButtonPress, path: str) -> View:
        """Write the search's workaround. Without one, a setting that passes is written as it stands."""
        result = press.result
        searched = self._searches.get(key_of(result))
        has_workaround = searched is not None and bool(searched.workarounds)
        change = replace(Change.of_case(result.case), packages=self._build_of(press.machine).side)
        if not has_workaround and result.verdict == "pass" and (change.snippet() or change.packages):
            about = [f"It passed {count(Ending.of(result).runs, 'run')} as {result.case.label()}."]
            about += [f"That was with {change.packages.title}."] if change.packages else []
            python = self._build_of(press.machine).python
            return fixed_py_document(fixed_py.write(path, change, about, python, self._program)).view()
        if searched is None:
            raise LabError(_NO_SEARCH_YET)
        return searched.launcher(path).view()

    def issue_text(self, press: ButtonPress) -> str:
        return issue_of(press.run, press.result, Evidence(search=self._searches.get(key_of(press.result))))

    def run_under(self, python: str, press: ButtonPress) -> RunRecord:
        builds = open_builds(self._program, [python], press.stop)
        cases = list(dict.fromkeys(result.case for result in press.run.results))
        return run_program_cases(
            self._session, builds, cases, CaseOptions(timeout=self._timeout, stop=press.stop)
        )

    def close(self) -> None:
        self._session.close()
