"""Reading a notebook's file, and exporting it as it is."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import nbformat

from rocmlab.engine import outputs
from rocmlab.engine.encoding import file_decoder
from rocmlab.model.errors import LabError
from rocmlab.model.shell import rocmlab_command
from rocmlab.share.export_summary import Entry
from rocmlab.share.notebook_page import exported
from rocmlab.share.saved_outputs import outputs_of
from rocmlab.views.progress import working


def read_notebook(path: Path) -> Any:
    formats: Any = nbformat
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from None
    text = file_decoder(data).decode(data, final=True).strip("\0\ufeff")
    try:
        # Not nbformat.read, which logs the whole of any cell that departs from the schema.
        notebook = formats.reader.reads(json.dumps(json.loads(text)))
        return notebook if notebook.nbformat == 4 else formats.convert(notebook, 4)
    except json.JSONDecodeError as error:
        raise LabError(f"{path} is not a notebook, or is cut short: {error}") from None
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError, nbformat.ValidationError):
        raise LabError(f"{path} is not a notebook") from None


@working("Exporting the notebook")
def export_saved(path: Path, out: Path, redact: bool) -> list[Entry]:
    """Returns what the page leads with."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise LabError(
            f"a notebook can be written only as .html, not as {out.name}; .md and .xml take a run file"
        )
    notebook = read_notebook(path)
    if not any(outputs_of(notebook)):
        raise LabError(
            f"{path} has no outputs: run it in JupyterLab and save it, "
            f"or run it with `{rocmlab_command('notebook')}`"
        )
    outputs.checked(out)
    page, entries = exported(notebook, path.stem, redact)
    outputs.replace(out, page)
    return entries
