"""`%%rocmlab`: the panel for the lines of a cell."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from rocmlab.api.programs import new_session, sweep_program
from rocmlab.api.run import Run
from rocmlab.engine.pool import TIMEOUT_S, Options
from rocmlab.investigation.program.builds import open_builds
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.cell import Cell
from rocmlab.investigation.program.program import program_of, split_arguments
from rocmlab.knowledge.switches import switches
from rocmlab.knowledge.variables import pairs
from rocmlab.lab.explore import program_panel
from rocmlab.lab.panel.controller import Panel
from rocmlab.lab.panel.subjects import ProgramBench
from rocmlab.model.errors import LabError
from rocmlab.views.progress import unattended


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LabError(f"%%rocmlab: {message}")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("toggles", nargs="*")
    for flag in ("--env", "--switch", "--python"):
        parser.add_argument(flag, action="append", default=[])
    for flag in ("--device", "--cwd", "--fail-pattern", "--check", "--repeat"):
        parser.add_argument(flag)
    parser.add_argument("--yes", action="store_true")
    parser.add_argument("--timeout", type=float, default=TIMEOUT_S)
    return parser.parse_intermixed_args(split_arguments(line))


def cell_panel(line: str, text: str, notebook: dict[str, Any]) -> Panel | Run:
    """Under papermill nobody could use a panel, so it gives the run that the panel starts with."""
    given = _parse(line)
    asked = dict(pairs(given.toggles, "toggle"))
    cell = Cell(text, notebook, asked)
    names = {axis.name: asked.pop(axis.name) for axis in cell.axes if axis.name in asked}
    for name, values in asked.items():
        if name not in switches() and not name.isupper():
            raise LabError(
                f"{name} is no switch, and no name that the cell reads or sets; a variable needs --env"
            )
        (given.switch if name in switches() else given.env).append(f"{name}={values}")
    program = program_of(cell, cwd=given.cwd, fail_pattern=given.fail_pattern, check=given.check)
    repeat = given.repeat or 1
    if unattended():
        cases = expand(program, given.env, given.switch, repeat, given.device, names)
        with new_session(program, given.yes) as session:
            return sweep_program(
                session, open_builds(program, given.python), cases, Options(timeout=given.timeout)
            )
    bench = ProgramBench(program, given.python, given.device, given.timeout, given.yes)
    return program_panel(bench, given.switch, given.env, repeat, names)
