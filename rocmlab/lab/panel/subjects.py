"""What a panel runs: an operator in workers, or the user's program."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.api.programs import Pythons, each_python
from rocmlab.engine import plan
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.runners import Runner, local_runners
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program import cases as program_cases
from rocmlab.investigation.program.builds import PythonBuild, open_builds
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Ask, Halted, Session
from rocmlab.knowledge.switches import inapplicable, parse_value, switches
from rocmlab.lab.panel.controls import Toggles
from rocmlab.model.axes import Axis
from rocmlab.model.case import DEFAULT, SCRIPT, Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.model.words import NO
from rocmlab.ops import operator, operators
from rocmlab.views.case_command import chosen_axes, python_call
from rocmlab.views.program import SEVERAL_TIMES

Grid = Mapping[str, list[Any]]
WIDEST = 100  # characters of Python on one line


def _call(first: str, axes: Grid, more: Mapping[str, Any], function: str = "run") -> str:
    given = {name: values[0] if len(values) == 1 else values for name, values in axes.items()}
    given |= {name: value for name, value in more.items() if value}
    return python_call(function, first, given, WIDEST)


class OperatorBench:
    each_runner = False  # the cases are split among the runners
    ask: Ask | None = None  # the panel's

    def __init__(self, op: str, python: str | os.PathLike[str] | None, device: str | None) -> None:
        self.op, self.pool, self._device = operator(op), Pool(python), device
        self._where = {"python": python and os.fspath(python), "device": device}
        self.toggles = Toggles(op, self.op.title, self.op.axes, self.op.variables, self._idle)

    def _idle(self, axis: str, machine: Machine) -> str:
        return "matters only on a GPU" if machine.kind == "cpu" and axis in self.op.gpu_axes else ""

    def cases(self, axes: Grid, env: Grid) -> list[Case]:
        return plan.expand(self.op.name, axes, env)

    def code(self, axes: Grid, env: Grid) -> str:
        return _call(repr(self.op.name), axes, {"env": env, **self._where})

    def code_of(self, result: Result) -> str:
        case = result.case
        axes = {name: [value] for name, value in chosen_axes(case).items()}
        return _call(repr(case.op), axes, {"env": dict(case.env), **self._where})

    def capture_code(self, script: str, args: list[str]) -> str:
        return _call(repr(script), {}, {"args": args, "python": self._where["python"]}, "capture")

    def runners(self, cases: Sequence[Case], stop: Stop) -> list[Runner]:
        return local_runners(self.pool, cases, self._device, stop)

    def warm(self, envs: Iterable[Env]) -> None:
        self.pool.warm(envs)

    def close(self) -> None:
        self.pool.close()


def _switch_axis(name: str) -> Axis:
    switch = switches()[name]
    main = "cpu" in switch.used_by and switch.ops  # these apply everywhere, so they start unfolded
    choices = (DEFAULT, *switch.words())
    return Axis(name, switch.about, DEFAULT, lambda word: parse_value(name, word), choices, advanced=not main)


def _variables(program: Program) -> list[str]:
    """Those that a cell reads, and those of the operators that it names."""
    if not program.cell:
        return []
    text = program.cell.text.lower().replace("_", "")
    own = (name for op in operators().values() if op.name in text for name in op.variables)
    return list(dict.fromkeys((*program.cell.variables, *own)))


class ProgramBench:
    each_runner = True  # every case runs under every Python
    ask: Ask | None = None  # the panel's

    def __init__(
        self, program: Program, python: Pythons, device: str | None, timeout: float, yes: bool = False
    ) -> None:
        self.session = Session(
            program, yes, lambda question, stop: self.ask(question, stop) if self.ask else NO
        )
        self.program, self.timeout = program, Options(timeout=timeout).timeout
        self._pythons, self._device = each_python(python), device
        self._builds: list[PythonBuild] = []
        for one in self._pythons:
            find_python(one)  # a wrong one is refused in the cell
        own = program.cell.axes if program.cell else ()
        axes = (*own, *map(_switch_axis, switches()), program_cases.REPEAT)
        variables = (*_variables(program), "OMP_NUM_THREADS")
        name = "The cell" if program.cell else program.name
        self.toggles = Toggles(
            SCRIPT, name, axes, variables, self._idle, "More switches", SEVERAL_TIMES.format(name)
        )

    def _idle(self, axis: str, machine: Machine) -> str:
        return inapplicable(axis, DEFAULT, machine) if axis in switches() and machine.torch else ""

    def _parts(self, axes: Grid) -> tuple[Grid, Grid, Any]:
        """A cell's names, the switches, and the repeats."""
        names = {name: values for name, values in axes.items() if name not in (*switches(), "repeat")}
        thrown = {name: values for name, values in axes.items() if name in switches()}
        return names, thrown, max(axes.get("repeat", [1]))

    def cases(self, axes: Grid, env: Grid) -> list[Case]:
        names, thrown, repeat = self._parts(axes)
        return program_cases.expand(self.program, env, thrown, repeat, self._device, names)

    def code(self, axes: Grid, env: Grid) -> str:
        program, (_, thrown, repeat) = self.program, self._parts(axes)
        if program.cell:
            return ""
        more = {name: getattr(program, name) for name in ("module", "args", "cwd", "fail_pattern", "check")}
        more |= {"switches": thrown, "env": env, "repeat": repeat > 1 and repeat, "device": self._device}
        more |= {"python": [os.fspath(one) for one in self._pythons if one], "timeout": self.timeout}
        return _call(repr(first) if (first := program.path or program.command) else "", {}, more)

    def code_of(self, result: Result) -> str:
        """A program is never shrunk, so its cases have none of their own."""
        return ""

    def runner_on(self, machine: Machine) -> ProgramRunner:
        return ProgramRunner(self.session, next(build for build in self._builds if build.machine == machine))

    def _run(self, runner: ProgramRunner, case: Case, options: Options) -> Result:
        """Run a case once for both its verdict and its time. It says what became of the user's files."""
        try:
            result = runner.run(case, replace(options, timing=True, timeout=self.timeout))
        except Halted as halted:
            raise LabError(str(halted)) from None
        return replace(result, notes=(*result.notes, *self.session.notes))

    def runners(self, cases: Sequence[Case], stop: Stop) -> list[Runner]:
        self._builds = self._builds or open_builds(self.program, self._pythons, stop)
        return [Runner(b.machine, partial(self._run, ProgramRunner(self.session, b))) for b in self._builds]

    def warm(self, envs: Iterable[Env]) -> None:
        """Each run starts a Python of its own."""

    def close(self) -> None:
        self.session.close()


Bench = OperatorBench | ProgramBench
