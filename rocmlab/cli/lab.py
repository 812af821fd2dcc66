"""`rocmlab lab` and `rocmlab notebook`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import say
from rocmlab.engine import interpreter, outputs
from rocmlab.model.errors import LabError
from rocmlab.model.resources import NOTEBOOKS

_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def _hand_to_kernels(python: Optional[str]) -> None:
    """A kernel's own default is its own Python, which is not the terminal's."""
    if (found := interpreter.find_python(python)) != sys.executable or python:
        os.environ[interpreter.VARIABLE] = found


def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("--dir", help="Where your copy of the notebooks is kept.")] = Path(
        "rocmlab-notebooks"
    ),
    python: options.Python = None,
) -> None:
    """Open JupyterLab on a copy of the notebooks. Other options, such as --port, go to JupyterLab."""
    from jupyterlab.labapp import LabApp

    from rocmlab.api.workspace import copy_notebooks

    _hand_to_kernels(python)
    folder = outputs.expanded(folder)
    if kept := copy_notebooks(folder):
        say(f"Kept your changes to {', '.join(kept)}; delete one to get it anew.")
    settings = {
        "ServerApp.root_dir": folder.resolve(),
        "LabApp.default_url": "/lab/tree/start_here.ipynb",
        "ServerApp.allow_root": True,  # the usual ROCm containers have no other user
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    LabApp.launch_instance([*arguments, *context.args])  # type: ignore[no-untyped-call]


def notebook(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME [-p KEY VALUE]...",
            help=f"A path, or one of: {', '.join(sorted(path.stem for path in NOTEBOOKS.glob('*.ipynb')))}.",
        ),
    ],
    html: Annotated[
        Optional[Path], typer.Option(metavar="FILE", help="Export it as one offline page.")
    ] = None,
    redact: options.Redact = True,
    python: options.Python = None,
) -> None:
    """Run a notebook through papermill. With -p fail_on_finding true, or serious, a finding exits 1."""
    names, parameters = [], {}
    while words:
        word = words.pop(0)
        if word in ("-p", "--parameters") and len(words) >= 2:
            parameters[words[0]] = words[1]
            del words[:2]
        else:
            names.append(word)
    if len(names) != 1:
        raise LabError(
            f"expected one notebook, and each parameter as -p KEY VALUE; got {' '.join(names) or 'none'}"
        )
    _hand_to_kernels(python)
    from rocmlab.api.batch import run_notebook

    found = run_notebook(names[0], parameters, html, redact)
    say("\n".join(line for line in (found, f"Wrote {html}" if html else "The notebook ran.") if line))
    raise typer.Exit(1 if found else 0)


def register(app: typer.Typer) -> None:
    for command in (lab, notebook):
        app.command(context_settings=_PASS_THROUGH)(command)
