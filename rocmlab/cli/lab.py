"""`rocmlab lab` and `rocmlab notebook`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from rocmlab.cli import options
from rocmlab.cli.options import complete_notebook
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

    from rocmlab.lab.workspace import copy_notebooks, prepare_lab
    from rocmlab.share.jupyter_export import HTML_EXPORT_SETTINGS

    folder = outputs.expand_home(folder)
    if message := prepare_lab(folder, python):
        say(message)
    if changed := copy_notebooks(folder):
        say(f"Kept your changes to {', '.join(changed)}; delete one to get it anew.")
    settings = {
        "ServerApp.root_dir": folder.resolve(),
        "LabApp.default_url": "/lab/tree/start_here.ipynb",
        "ServerApp.allow_root": True,  # the usual ROCm containers have no other user
        **HTML_EXPORT_SETTINGS,
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    LabApp.launch_instance([*arguments, *context.args])  # type: ignore[no-untyped-call]


def _name_and_parameters(words: list[str]) -> tuple[str, dict[str, str]]:
    """Return the one notebook that the words name, and the value of each -p KEY VALUE among them."""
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
    return names[0], parameters


def notebook(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME [-p KEY VALUE]...",
            autocompletion=complete_notebook,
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
    name, parameters = _name_and_parameters(words)

    from rocmlab.lab.run_notebook import find_notebook, run_notebook
    from rocmlab.lab.workspace import prepare_run

    path = find_notebook(name)
    if path.parent == NOTEBOOKS:
        say(f"Running the shipped copy of {path.name}. For your own copy, give its path.")
    if message := prepare_run(path, python):
        say(message)
    findings = run_notebook(path, parameters, html, redact, cwd, overwrite)
    if findings:
        say(findings)
    say(f"Wrote {html}" if html else "The notebook ran.")
    raise typer.Exit(1 if findings else 0)


def register(app: typer.Typer) -> None:
    """Add both commands. They read the options that typer does not know themselves."""
    for command in (lab, notebook):
        app.command(context_settings=_PASS_THROUGH)(command)
