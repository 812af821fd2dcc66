"""`rocmlab lab` and `rocmlab notebook`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import completing, options
from rocmlab.cli.printing import say
from rocmlab.engine import outputs
from rocmlab.model.errors import LabError
from rocmlab.model.resources import NOTEBOOKS

_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("--dir", help="Where your copy of the notebooks is kept.")] = Path(
        "rocmlab-notebooks"
    ),
    python: options.Python = None,
) -> None:
    """Open JupyterLab on a copy of the notebooks. Other options, such as --port, go to JupyterLab."""
    from jupyterlab.labapp import LabApp

    from rocmlab.api.exporter import PLAIN_HTML
    from rocmlab.lab.workspace import copy_notebooks, prepare_lab

    folder = outputs.expanded(folder)
    if said := prepare_lab(folder, python):
        say(said)
    if kept := copy_notebooks(folder):
        say(f"Kept your changes to {', '.join(kept)}; delete one to get it anew.")
    settings = {
        "ServerApp.root_dir": folder.resolve(),
        "LabApp.default_url": "/lab/tree/start_here.ipynb",
        "ServerApp.allow_root": True,  # the usual ROCm containers have no other user
        **PLAIN_HTML,
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    LabApp.launch_instance([*arguments, *context.args])  # type: ignore[no-untyped-call]


def notebook(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME [-p KEY VALUE]...",
            autocompletion=completing.notebooks,
            help=f"A path, or one of: {', '.join(sorted(path.stem for path in NOTEBOOKS.glob('*.ipynb')))}.",
        ),
    ],
    html: Annotated[
        Optional[Path], typer.Option(metavar="FILE", help="Export it as one offline page.")
    ] = None,
    redact: options.Redact = True,
    python: options.Python = None,
    cwd: Annotated[
        Optional[Path], typer.Option(metavar="FOLDER", help="The folder to run it in. Default: this one.")
    ] = None,
    overwrite: options.Overwrite = False,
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
    from rocmlab.lab.run_notebook import find_notebook, run_notebook
    from rocmlab.lab.workspace import prepare_run

    path = find_notebook(names[0])
    if path.parent == NOTEBOOKS:
        say(f"Running the shipped copy of {path.name}. For your own copy, give its path.")
    if said := prepare_run(path, python):
        say(said)
    found = run_notebook(path, parameters, html, redact, cwd, overwrite)
    say("\n".join(line for line in (found, f"Wrote {html}" if html else "The notebook ran.") if line))
    raise typer.Exit(1 if found else 0)


def register(app: typer.Typer) -> None:
    for command in (lab, notebook):
        app.command(context_settings=_PASS_THROUGH)(command)
