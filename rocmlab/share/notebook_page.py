"""A saved notebook as one page, with a summary of its results at the top.

nbconvert's own pages drop plotly's output, load scripts from the network and run those of the notebook.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from markupsafe import Markup
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from rocmlab.engine import outputs
from rocmlab.engine.encoding import file_decoder
from rocmlab.model.errors import LabError, exception_line
from rocmlab.model.shell import rocmlab_command
from rocmlab.share.export_summary import SummaryEntry, entries_of, stopped_entry, summary_html, worst_first
from rocmlab.share.saved_outputs import PICTURES, SVG, outputs_of, own_metadata, prose_html, shareable_copy
from rocmlab.views.page import page
from rocmlab.views.phrases import count
from rocmlab.views.progress import working
from rocmlab.views.view import WIDGET, render

AS_SAVED = "This is the notebook as it was saved. Nothing was run again."
_MOST_OPEN_LINES = 20  # a notebook's own few words are shown, and a program's output is folded

_PageBlock = dict[str, Any]  # a cell's source or one of its outputs, as notebook.html.j2 takes it


class NotebookPage(NamedTuple):
    """A whole page, and the entries of the summary at its top."""

    html: str
    summary: list[SummaryEntry]


def read_notebook(path: Path) -> Any:
    """Return the notebook in a file, in version 4 of the format. Raise LabError if it holds none."""
    untyped_nbformat: Any = nbformat
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from None
    text = file_decoder(data).decode(data, final=True).strip("\0\ufeff")
    try:
        # Not nbformat.read, which logs the whole of any cell that departs from the schema.
        notebook = untyped_nbformat.reader.reads(json.dumps(json.loads(text)))
        return notebook if notebook.nbformat == 4 else untyped_nbformat.convert(notebook, 4)
    except json.JSONDecodeError as error:
        raise LabError(f"{path} is not a notebook, or is cut short: {error}") from None
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError, nbformat.ValidationError):
        raise LabError(f"{path} is not a notebook") from None


@working("Exporting the notebook")
def export_saved(path: Path, out: Path, redact: bool) -> list[SummaryEntry]:
    """Write the notebook at `path` as the page `out`, without running it, and return the page's summary."""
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
    outputs.writable_path(out)
    html, summary = notebook_page(notebook, path.stem, redact)
    outputs.write_whole(out, html)
    return summary


def notebook_page(saved: NotebookNode, name: str, redact: bool, origin: str = AS_SAVED) -> NotebookPage:
    """Return a notebook's page, with its summary. `origin` says how the outputs came about."""
    try:
        return _build_page(saved, name, redact, origin)
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # the file may hold anything
        raise LabError(
            f"the notebook {name} is damaged: {exception_line(type(error).__name__, str(error))}"
        ) from None


def _build_page(saved: NotebookNode, name: str, redact: bool, origin: str) -> NotebookPage:
    notebook, name = shareable_copy(saved, name, redact)
    title = _take_title(notebook, name)
    blocks: list[_PageBlock] = []
    entries: list[SummaryEntry] = []
    for cell in notebook.cells:
        if cell.source.strip():
            blocks.append(_source_block(cell))
        for output in cell.get("outputs", ()):
            anchor = f"output-{len(blocks)}"
            entries += _output_entries(output, anchor)
            blocks.append({**_output_block(output), "anchor": anchor})
    summary = worst_first([*entries, *_entries_without_output(notebook, entries)])
    body = render("notebook.html.j2", blocks=blocks)
    remarks = [origin, *_omissions(saved), _privacy_remark(body, redact)]
    return NotebookPage(page(title, summary_html(summary, remarks) + body), summary)


# The body


def _take_title(notebook: NotebookNode, name: str) -> str:
    """Remove the heading that the notebook starts with, and return its text. Without one, return `name`."""
    if not notebook.cells:
        return name
    first = notebook.cells[0]
    heading, _, rest = first.source.partition("\n")
    if first.cell_type != "markdown" or not heading.startswith("# "):
        return name
    first.source = rest
    return str(heading[2:].replace("`", ""))


def _source_block(cell: Any) -> _PageBlock:
    if cell.cell_type == "markdown":
        return {"prose": prose_html(cell.source, cell.get("attachments"))}
    if cell.cell_type != "code":
        return {"text": cell.source}
    block: _PageBlock = {"source": Markup(highlight(cell.source, PythonLexer(), HtmlFormatter()))}
    if cell.metadata.get("jupyter", {}).get("source_hidden"):
        block["hidden"] = cell.source.strip().partition("\n")[0][:100]  # it is folded under its first line
    return block


def _output_block(output: Any) -> _PageBlock:
    """Return the block for an output of `shareable_copy`, where each has one form."""
    if output.output_type == "stream":
        lines = output.text.splitlines()
        is_folded = len(lines) > _MOST_OPEN_LINES or (output.name == "stderr" and len(lines) > 1)
        return {
            "text": output.text,
            "fold": f"Output, {count(len(lines), 'line')}" if is_folded else "",
            "last": lines[-1].strip("`"),
        }
    if output.output_type == "error":
        return {"text": "\n".join(output.traceback) or output.evalue, "error": True}
    ((mime, content),) = output.data.items()
    if mime == SVG:  # as an image, it runs no script
        content = base64.b64encode(content.encode(errors="replace")).decode()
    if mime in (SVG, *PICTURES):
        return {"image": f"data:{mime};base64,{''.join(content.split())}"}
    return {"html": Markup(content)} if mime == "text/html" else {"text": content}


# The summary


def _output_entries(output: Any, anchor: str) -> list[SummaryEntry]:
    if output.output_type == "error" and output.ename != "FindingError":
        return [stopped_entry(exception_line(output.ename, output.evalue), anchor)]
    metadata = own_metadata(output)
    return entries_of(metadata, anchor) if metadata else []


def _entries_without_output(notebook: NotebookNode, entries: Sequence[SummaryEntry]) -> list[SummaryEntry]:
    """Return what no other entry tells: papermill was killed, or `gate` met a finding that is not shown."""
    errors = [output for output in outputs_of(notebook) if output.output_type == "error"]
    states = {cell.metadata.get("papermill", {}).get("status") for cell in notebook.cells}
    if not errors and states & {"running", "pending"}:
        return [stopped_entry("its run was cut short")]
    if any(entry.finding for entry in entries):
        return []
    return [
        SummaryEntry(headline=error.evalue, finding=True) for error in errors if error.ename == "FindingError"
    ]


def _omissions(saved: NotebookNode) -> Iterator[str]:
    """Yield a remark for each thing that the saved notebook lacks, and its page therefore too."""
    cells = [cell for cell in saved.cells if cell.cell_type == "code" and cell.source.strip()]
    if not_run := sum(not cell.get("execution_count") and not cell.get("outputs") for cell in cells):
        yield f"{not_run} of its {count(len(cells), 'code cell')} had not been run."
    has_widgets = any(WIDGET in output.get("data", {}) for output in outputs_of(saved))
    summaries = list(filter(None, map(own_metadata, outputs_of(saved))))
    # The releases that keep what a widget showed write one of these keys into every summary.
    keeps_widgets = any("kept" in summary or "example" in summary for summary in summaries)
    if has_widgets and summaries and not keeps_widgets:
        yield "An earlier rocmlab saved it, and kept nothing of what was done in its panel or paste box."


def _privacy_remark(body: str, redact: bool) -> str:
    if not redact:
        return "Names, home folders and secrets were left in."
    if "<img" in body:
        return "Names, home folders and secrets were removed, but not from pictures."
    return "Names, home folders and secrets were removed."
