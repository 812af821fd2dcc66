"""A notebook as one page that leads with its results.

nbconvert's own pages drop plotly's output, load scripts from the network and run those of the notebook.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from rocmlab.model.errors import LabError, exception_line
from rocmlab.share import export_summary as lead
from rocmlab.share.saved_outputs import PICTURES, SVG, outputs_of, prose_html, shareable
from rocmlab.views.page import page
from rocmlab.views.summary import count
from rocmlab.views.view import WIDGET, render

AS_SAVED = "This is the notebook as it was saved. Nothing was run again."
_OPEN_LINES = 20  # a notebook's own few words are shown, and a program's output is folded


def _entries(output: Any, anchor: str) -> list[lead.Entry]:
    if output.output_type == "error" and output.ename != "FindingError":
        return [lead.stopped(exception_line(output.ename, output.evalue), anchor)]
    ours = output.get("metadata", {}).get("rocmlab")
    return lead.entries_of(ours, output.data.get("text/html", ""), anchor) if ours else []


def _unshown(notebook: NotebookNode, entries: list[lead.Entry]) -> list[lead.Entry]:
    """What no output's summary tells: papermill was killed, or `gate` met a finding that is not shown."""
    errors = [output for output in outputs_of(notebook) if output.output_type == "error"]
    states = {cell.metadata.get("papermill", {}).get("status") for cell in notebook.cells}
    if not errors and states & {"running", "pending"}:
        return [lead.stopped("its run was cut short")]
    if any(entry.finding for entry in entries):
        return []
    return [lead.Entry(headline=one.evalue, finding=True) for one in errors if one.ename == "FindingError"]


def _output(output: Any) -> dict[str, Any]:
    """As notebook.html.j2 takes it."""
    if output.output_type == "stream":
        lines = output.text.splitlines()
        folded = len(lines) > _OPEN_LINES or (output.name == "stderr" and len(lines) > 1)
        return {
            "text": output.text,
            "fold": f"Output, {count(len(lines), 'line')}" if folded else "",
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


def _source(cell: Any) -> dict[str, Any]:
    if cell.cell_type == "markdown":
        return {"prose": prose_html(cell.source, cell.get("attachments"))}
    if cell.cell_type != "code":
        return {"text": cell.source}
    coloured = Markup(highlight(cell.source, PythonLexer(), HtmlFormatter()))
    hidden = cell.metadata.get("jupyter", {}).get("source_hidden")
    return {"source": coloured, "hidden": hidden and cell.source.strip().partition("\n")[0][:100]}


def _take_title(notebook: NotebookNode, name: str) -> str:
    for cell in notebook.cells[:1]:
        heading, _, rest = cell.source.partition("\n")
        if cell.cell_type == "markdown" and heading.startswith("# "):
            cell.source = rest
            return str(heading[2:].replace("`", ""))
    return name


def _omissions(saved: NotebookNode) -> Iterator[str]:
    cells = [cell for cell in saved.cells if cell.cell_type == "code" and cell.source.strip()]
    if unrun := sum(not cell.get("execution_count") and not cell.get("outputs") for cell in cells):
        yield f"{unrun} of its {count(len(cells), 'code cell')} had not been run."
    marks = [output.get("metadata", {}).get("rocmlab", {}) for output in outputs_of(saved)]
    widgets = any(WIDGET in output.get("data", {}) for output in outputs_of(saved))
    if widgets and any(marks) and not any("kept" in mark or "example" in mark for mark in marks):
        yield "An earlier rocmlab saved it, and kept nothing of what was done in its panel or paste box."


def _privacy(body: str, redact: bool) -> str:
    if not redact:
        return "Names, home folders and secrets were left in."
    return (
        f"Names, home folders and secrets were removed{', but not from pictures' if '<img' in body else ''}."
    )


def exported(
    saved: NotebookNode, name: str, redact: bool, origin: str = AS_SAVED
) -> tuple[str, list[lead.Entry]]:
    """The page, and what it leads with. `origin` says how the outputs came about."""
    try:
        return _exported(saved, name, redact, origin)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LabError(
            f"the notebook {name} is damaged: {exception_line(type(error).__name__, str(error))}"
        ) from None


def _exported(saved: NotebookNode, name: str, redact: bool, origin: str) -> tuple[str, list[lead.Entry]]:
    notebook, name = shareable(saved, name, redact)
    title, blocks, entries = _take_title(notebook, name), [], []
    for cell in notebook.cells:
        if cell.source.strip():
            blocks.append(_source(cell))
        for output in cell.get("outputs", ()):
            anchor = f"output-{len(blocks)}"
            entries += _entries(output, anchor)
            blocks.append({**_output(output), "anchor": anchor})
    entries += _unshown(notebook, entries)
    entries, body = lead.ordered(entries), render("notebook.html.j2", blocks=blocks)
    remarks = [origin, *_omissions(saved), _privacy(body, redact)]
    return page(title, lead.lead_html(entries, remarks) + body), entries
