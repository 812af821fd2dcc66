"""Running a notebook through papermill, and exporting it."""

from __future__ import annotations

import ast
import logging
import platform
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from rocmlab.api.gate import FindingError
from rocmlab.engine import outputs
from rocmlab.investigation.program.folder import first_only_in, without_folder
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.notebook_parameters import assigned_names, parse_like
from rocmlab.model.resources import NOTEBOOKS
from rocmlab.share.notebook_page import notebook_page, read_notebook
from rocmlab.views.progress import working

_nbformat: Any = nbformat


class _OwnKernelManager(AsyncKernelManager):
    """Starts a kernel in this Python. A `python3` kernel that the user installed may have no rocmlab."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


class _CellError(NamedTuple):
    """The exception that stopped a notebook."""

    type_name: str
    message: str


def find_notebook(name: str) -> Path:
    """Return the file of that name, or else the shipped notebook."""
    if (path := outputs.expand_home(name)).is_file():
        return path
    shipped = {path.stem: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    stem = name.removesuffix(".ipynb")
    if stem not in shipped:
        raise unknown_name("notebook", name, shipped)
    return shipped[stem]


def _parameter_defaults(notebook: Any) -> dict[str, Any]:
    """Return each name that the parameters cells set, with its value if that is a literal, and else None."""
    defaults: dict[str, Any] = {}
    for cell in notebook.cells:
        if "parameters" not in cell.metadata.get("tags", ()):
            continue
        source = "\n".join(line for line in cell.source.splitlines() if not line.startswith(("%", "!")))
        defaults.update(dict.fromkeys(assigned_names(source)))
        for statement in ast.parse(source).body:
            names, value = assigned_names(ast.unparse(statement)), getattr(statement, "value", None)
            if names and value:
                with suppress(ValueError):
                    defaults[names[0]] = ast.literal_eval(value)
    return defaults


def _typed_parameters(notebook: Any, parameters: Mapping[str, str]) -> dict[str, Any]:
    """Return each value in the type of its default. An unknown name is refused before a kernel starts."""
    defaults = _parameter_defaults(notebook)
    if parameters and not defaults:
        raise LabError("that notebook has no parameters cell")
    for name in parameters:
        if name not in defaults:
            raise unknown_name("parameter", name, defaults)
    return {name: parse_like(defaults[name], name, value) for name, value in parameters.items()}


def _execute(notebook: Any, parameters: dict[str, Any], folder: Path, output: Path) -> _CellError | None:
    """Run a notebook in `folder`, write it with its outputs to `output`, and return what stopped it."""
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    source = output.with_name("in.ipynb")
    _nbformat.write(notebook, source)
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        papermill.execute_notebook(
            source,
            output,
            parameters,
            cwd=folder,
            progress_bar=False,
            request_save_on_cell_execute=False,
            kernel_manager_class=_OwnKernelManager,
            extra_arguments=["--log-level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        return _CellError(error.ename, error.evalue)
    except DeadKernelError:
        return _CellError("DeadKernelError", "the kernel died")
    return None


def _file_beside_notebook(notebook: Path, cwd: Path, message: str) -> str:
    """Return a file or module that an error names and that only the notebook's own folder has, if any."""
    text = without_folder(message, cwd)
    quoted = re.findall(r"""['"]([^'"\n]+)['"]""", text)
    modules = [f"{name}.py" for name in quoted]
    words = [word.rstrip(".,:;") for word in text.split()]
    paths = [word for word in words if re.search(r"[./\\]", word)]
    return first_only_in(notebook.absolute().parent, cwd, (*quoted, *modules, *paths))


def _explain(error: _CellError, notebook: Path, cwd: Path) -> str:
    """Return the message for a notebook that has stopped, with a hint if it ran in the wrong folder."""
    if error.type_name == LabError.__name__:
        message = error.message
    else:
        message = f"{notebook.name} stopped: {error.type_name}: {error.message}"
    if notebook.parent != NOTEBOOKS and (name := _file_beside_notebook(notebook, cwd, error.message)):
        home = notebook.absolute().parent
        hint = f'It ran in {cwd}, but {name} lies beside the notebook: add --cwd "{home}"'
        return f"{message.rstrip('.')}. {hint}"
    return message


def run_notebook(
    path: Path,
    parameters: Mapping[str, str],
    html: Path | None,
    redact: bool,
    cwd: Path | None = None,
    overwrite: bool = False,
) -> str:
    """Run a notebook, and return what it found if it was told to fail on that, or else nothing.

    Any other error in it raises LabError. The page `html` is written in every case.
    """
    notebook, folder = read_notebook(path), outputs.expand_home(cwd or ".").absolute()
    if not folder.is_dir():
        raise LabError(f"--cwd needs a folder, and {cwd} is none")
    typed = _typed_parameters(notebook, parameters)
    if html:
        if html.suffix.lower() not in (".html", ".htm"):
            raise LabError(f"--html needs a name that ends with .html, not {html.name}")
        outputs.writable_report_path(html, overwrite)
    with working(f"Running {path.name}"), tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.ipynb")
        error = _execute(notebook, typed, folder, output)
        if html:
            origin = f"Run on {platform.system()} {platform.machine()}, {date.today()}."
            outputs.write_whole(html, notebook_page(read_notebook(output), path.stem, redact, origin).html)
    if error is None:
        return ""
    if error.type_name == FindingError.__name__:
        return error.message
    raise LabError(_explain(error, path, folder))
