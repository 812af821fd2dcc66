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
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from rocmlab.api.notebook import FindingError, assigned_names, like
from rocmlab.engine import outputs
from rocmlab.investigation.program.folder import only_in, without_folder
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.resources import NOTEBOOKS
from rocmlab.share.notebook_file import read_notebook
from rocmlab.share.notebook_page import exported
from rocmlab.views.progress import working

_nbformat: Any = nbformat


class _ThisPython(AsyncKernelManager):
    """A `python3` kernel that the user installed may be another environment, without rocmlab."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def find_notebook(name: str) -> Path:
    """A file, or else one of the shipped notebooks."""
    shipped = {path.stem: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    if (own := outputs.expanded(name)).is_file():
        return own
    if name.removesuffix(".ipynb") not in shipped:
        raise unknown("notebook", name, shipped)
    return shipped[name.removesuffix(".ipynb")]


def _beside(notebook: Path, cwd: Path, failure: str) -> str:
    """A hint, if the failure names a file or a module that only the notebook's own folder has."""
    home = notebook.absolute().parent
    said = without_folder(failure, cwd)
    quoted = re.findall(r"""['"]([^'"\n]+)['"]""", said)
    words = (word.rstrip(".,:;") for word in said.split())
    names = (*quoted, *(f"{name}.py" for name in quoted), *(w for w in words if re.search(r"[./\\]", w)))
    name = only_in(home, cwd, names)
    return name and f'. It ran in {cwd}, but {name} lies beside the notebook: add --cwd "{home}"'


def _typed(notebook: Any, given: Mapping[str, str]) -> dict[str, Any]:
    """Each value takes the type of its default, and an unknown name is refused before a kernel starts."""
    defaults: dict[str, Any] = {}
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            source = "\n".join(line for line in cell.source.splitlines() if not line.startswith(("%", "!")))
            defaults.update(dict.fromkeys(assigned_names(source)))
            for node in ast.parse(source).body:
                with suppress(ValueError, AttributeError, IndexError):
                    defaults[assigned_names(ast.unparse(node))[0]] = ast.literal_eval(node.value)  # type: ignore[attr-defined]
    for name in given.keys() - defaults.keys():
        raise (
            unknown("parameter", name, defaults)
            if defaults
            else LabError("that notebook has no parameters cell")
        )
    return {name: like(defaults[name], name, value) for name, value in given.items()}


def run_notebook(
    path: Path,
    parameters: Mapping[str, str],
    html: Path | None,
    redact: bool,
    cwd: Path | None = None,
    overwrite: bool = False,
) -> str:
    """Returns what was found, if the notebook was told to fail on that. The page is written either way."""
    notebook, folder = read_notebook(path), outputs.expanded(cwd or ".").absolute()
    if not folder.is_dir():
        raise LabError(f"--cwd needs a folder, and {cwd} is none")
    typed = _typed(notebook, parameters)
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise LabError(f"--html needs a name that ends with .html, not {html.name}")
    if html:
        outputs.checked_report(html, overwrite)
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    failure = kind = ""
    with working(f"Running {path.name}"), tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "in.ipynb"), Path(scratch, "out.ipynb")
        _nbformat.write(notebook, source)
        try:
            papermill.execute_notebook(
                source,
                output,
                typed,
                cwd=folder,
                progress_bar=False,
                request_save_on_cell_execute=False,
                kernel_manager_class=_ThisPython,
                extra_arguments=["--log-level=CRITICAL"],
            )
        except papermill.PapermillExecutionError as error:
            kind, failure = error.ename, error.evalue
        except DeadKernelError:
            kind, failure = "DeadKernelError", "the kernel died"
        if html:
            origin = f"Run on {platform.system()} {platform.machine()}, {date.today()}."
            outputs.replace(html, exported(read_notebook(output), path.stem, redact, origin)[0])
    if kind and kind != FindingError.__name__:
        said = failure if kind == LabError.__name__ else f"{path.name} stopped: {kind}: {failure}"
        hint = "" if path.parent == NOTEBOOKS else _beside(path, folder, failure)
        raise LabError(said.rstrip(".") + hint if hint else said)
    return failure
