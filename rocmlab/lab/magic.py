"""`%%rocmlab`: the panel for the lines of a cell."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from rocmlab.api.questions import usual_asker
from rocmlab.api.results import Run
from rocmlab.api.run import run_program_cases
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.other_builds.of_program import ProgramBuilds
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.cell import NotebookCell
from rocmlab.investigation.program.program import split_arguments
from rocmlab.investigation.program.request import SweepRequest
from rocmlab.investigation.program.session import Session
from rocmlab.knowledge.switches import switches
from rocmlab.knowledge.variables import split_settings
from rocmlab.lab.panel.explore import Panel, program_panel
from rocmlab.model import defaults
from rocmlab.model.errors import LabError
from rocmlab.views.progress import is_unattended


class _MagicLineParser(argparse.ArgumentParser):
    """A parser that raises LabError, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise LabError(f"%%rocmlab: {message}")


def _parse_line(line: str) -> argparse.Namespace:
    parser = _MagicLineParser(add_help=False, allow_abbrev=False)
    parser.add_argument("toggles", nargs="*")
    for flag in ("--env", "--switch", "--python", "--build"):
        parser.add_argument(flag, action="append", default=[])
    for flag in ("--device", "--cwd", "--fail-pattern", "--check", "--request", "--repeat", "--index-url"):
        parser.add_argument(flag)
    for flag in ("--against-eager", "--yes"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--name")
    parser.add_argument("--timeout", type=float, default=defaults.TIMEOUT_S)
    return parser.parse_intermixed_args(split_arguments(line))


def _named_pythons(words: list[str], namespace: dict[str, Any]) -> list[Any]:
    """Return the Pythons of the line. `{name}` stands for a variable of the notebook, which may be empty."""
    pythons = []
    for word in words:
        variable = re.fullmatch(r"\{(\w+)\}", word)
        if variable and not isinstance(namespace.get(variable[1]), (str, os.PathLike)):
            raise LabError(
                f"--python {word} needs a variable of that name with a path; run the cells above first"
            )
        pythons.append(namespace[variable[1]] if variable else word)
    return [python for python in pythons if python]


def _read_cell(
    options: argparse.Namespace, text: str, namespace: dict[str, Any]
) -> tuple[SweepRequest, dict[str, str]]:
    """Return what the magic asks for, and the values that its line gives to the cell's own names.

    Each `NAME=A,B` on the line is a name in the cell, or else a switch, or else (in capitals) a variable.
    """
    toggles = dict(split_settings(options.toggles, "toggle"))
    cell = NotebookCell(text, namespace, toggles)
    cell_values = {axis.name: toggles.pop(axis.name) for axis in cell.axes if axis.name in toggles}
    for name, values in toggles.items():
        if name in switches():
            options.switch.append(f"{name}={values}")
        elif name.isupper():
            options.env.append(f"{name}={values}")
        else:
            raise LabError(
                f"{name} is no switch, and no name that the cell reads or sets; a variable needs --env"
            )
    request = SweepRequest(
        script=cell,
        cwd=options.cwd,
        fail_pattern=options.fail_pattern,
        check=options.check,
        request=options.request,
        python=_named_pythons(options.python, namespace),
        env=options.env,
        device=options.device,
        timeout=options.timeout,
        yes=options.yes,
        switches=options.switch,
        repeat=options.repeat or 1,
        builds=options.build,
        index_url=options.index_url,
        against_eager=options.against_eager,
    )
    return request, cell_values


def cell_panel(line: str, text: str, namespace: dict[str, Any]) -> Panel | Run:
    """Return the panel for a cell, whose notebook has the variables `namespace`.

    Under papermill nobody could use a panel, so this returns the run that the panel would start with.
    `--name` keeps either in a variable of the notebook.
    """
    options = _parse_line(line)
    if options.name is not None and not options.name.isidentifier():
        raise LabError(f"--name needs the name of a variable, not {options.name!r}")
    start = _first_run if is_unattended() else program_panel
    shown = start(*_read_cell(options, text, namespace))
    if options.name:
        namespace[options.name] = shown
    return shown


def _first_run(request: SweepRequest, cell_values: Mapping[str, Any]) -> Run:
    """Return the run of the settings that a cell's first line gives."""
    program = request.program()
    cases = expand(program, request.env, request.switches, request.repeat, request.device, cell_values)
    with Session(program, request.yes, usual_asker()) as session:
        builds = ProgramBuilds(program, request).open_asked(session.ask)
        return run_program_cases(session, builds, cases, CaseOptions(timeout=request.timeout))
