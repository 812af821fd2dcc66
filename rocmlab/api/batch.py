"""Running a notebook through papermill, and exporting it."""

from __future__ import annotations

import ast
import logging
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from rocmlab.api.notebook import FindingError, assigned_names, like
from rocmlab.engine import outputs
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.resources import NOTEBOOKS
from rocmlab.views.export import notebook_page

_nbformat: Any = nbformat


class _ThisPython(AsyncKernelManager):
    """A `python3` kernel that the user installed may be another environment, without rocmlab."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def _find(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    if (own := outputs.expanded(name)).is_file():
        return own
    if name.removesuffix(".ipynb") not in shipped:
        raise unknown("notebook", name, shipped)
    return shipped[name.removesuffix(".ipynb")]


def _read(path: Path) -> Any:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return _nbformat.reads(text, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise LabError(f"{path} is not a notebook: {str(error)[:80]}") from None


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


def run_notebook(name: str, parameters: Mapping[str, str], html: Path | None, redact: bool) -> str:
    """Returns what was found, if the notebook was told to fail on that. The page is written either way."""
    path = _find(name)
    notebook = _read(path)
    typed = _typed(notebook, parameters)
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise LabError(f"--html needs a name that ends with .html, not {html.name}")
    if html:
        outputs.checked(html)
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    failure = kind = ""
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "in.ipynb"), Path(scratch, "out.ipynb")
        _nbformat.write(notebook, source)
        try:
            papermill.execute_notebook(
                source,
                output,
                typed,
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
            outputs.replace(html, notebook_page(_read(output), path.stem, redact))
    if kind and kind != FindingError.__name__:
        raise LabError(failure if kind == LabError.__name__ else f"{path.name} stopped: {kind}: {failure}")
    return failure
