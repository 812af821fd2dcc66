"""An executed notebook as one page that leads with its findings.

nbconvert's own pages drop plotly's output and load scripts from the network, so only its bare cells are used.
"""

from __future__ import annotations

import copy
import platform
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

from markupsafe import Markup
from nbconvert import HTMLExporter
from nbformat import NotebookNode

from rocmlab.engine.log import without_colour
from rocmlab.model.state import Standing
from rocmlab.views.page import page, plot_html
from rocmlab.views.redact import Redactor
from rocmlab.views.run import RECORDED_NOTE
from rocmlab.views.view import PLOTLY_MIME, render, style

_FIRST = ("! stopped", "✗ finding", "? incomplete", "≈ minor")


def _outputs(notebook: NotebookNode) -> Iterator[Any]:
    return (output for cell in notebook.cells for output in cell.get("outputs", ()))


def _tidy(notebook: NotebookNode) -> None:
    notebook.metadata.pop("widgets", None)
    notebook.cells = [
        c for c in notebook.cells if "papermill-error-cell-tag" not in c.metadata.get("tags", ())
    ]
    for output in _outputs(notebook):
        data = output.get("data", {})
        data.pop("application/vnd.jupyter.widget-view+json", None)
        if "text/html" in data:
            data["text/html"] = data["text/html"].replace(style(), "")  # the page has it once
        if "traceback" in output:  # colour codes would split a name that is to be removed
            output.traceback = [without_colour("\n".join(output.traceback))]


def _redact(notebook: NotebookNode) -> None:
    samples = [cell.source for cell in notebook.cells]
    for output in _outputs(notebook):
        data = output.get("data", {})
        samples += [output.get("text", ""), data.get("text/plain", ""), *output.get("traceback", ())]
        samples.append(Markup(data.get("text/html", "")).unescape())
    redactor = Redactor(*samples)
    for cell in notebook.cells:
        cell.source = redactor(cell.source)
    for output in _outputs(notebook):
        for key in output.keys() & {"text", "evalue", "traceback", "metadata"}:
            output[key] = redactor.data(output[key])
        for mime, content in output.get("data", {}).items():
            if mime in ("text/html", "image/svg+xml"):
                output.data[mime] = str(redactor.html(content))
            elif not mime.startswith("image/"):
                output.data[mime] = redactor.data(content)


def _badge(summary: Mapping[str, Any]) -> tuple[str, str]:
    whole = Standing(summary["finding"], summary.get("minor", False), summary.get("gaps", ()))
    words = dict(zip(("serious", "incomplete", "minor"), _FIRST[1:]))
    return (whole.tone, words[whole.state]) if whole.state in words else ("plain", "note")


def _summaries(notebook: NotebookNode) -> list[dict[str, str]]:
    """Give each of rocmlab's outputs an anchor, and list them with the serious findings first."""
    summaries = []
    for number, output in enumerate(_outputs(notebook)):
        if output.output_type == "error" and output.ename != "FindingError":
            stopped = f"The notebook did not finish: {output.ename}: {output.evalue}"
            summaries.append(
                {"headline": stopped, "tone": "warn", "word": "! stopped", "anchor": "", "machine": ""}
            )
        data = output.get("data", {})
        if PLOTLY_MIME in data:
            data["text/html"] = str(plot_html(data.pop(PLOTLY_MIME)))
        summary = output.get("metadata", {}).get("rocmlab")
        if summary and summary["headline"]:
            data["text/html"] = f'<span id="output-{number}"></span>' + data.get("text/html", "")
            tone, word = ("plain", "recorded") if RECORDED_NOTE in data["text/html"] else _badge(summary)
            summaries.append({**summary, "tone": tone, "word": word, "anchor": f"output-{number}"})
    return sorted(summaries, key=lambda summary: [summary["word"] != word for word in _FIRST])


def _take_title(notebook: NotebookNode, name: str) -> str:
    for cell in notebook.cells[:1]:
        heading, _, rest = cell.source.partition("\n")
        if cell.cell_type == "markdown" and heading.startswith("# "):
            cell.source = rest
            return str(heading[2:].replace("`", ""))
    return name


def notebook_page(executed: NotebookNode, name: str, redact: bool) -> str:
    notebook = copy.deepcopy(executed)
    _tidy(notebook)
    if redact:
        _redact(notebook)
    title, summaries = _take_title(notebook, name), _summaries(notebook)
    named = {summary["machine"] for summary in summaries}
    machines = [name for name in named if name and not any(name in other for other in named - {name})]
    host = f"{platform.system()} {platform.machine()}, {date.today()}"
    caveats = dict.fromkeys(summary["caveat"] for summary in summaries if summary.get("caveat"))
    lead = render("lead.html.j2", summaries=summaries, machines=machines, host=host, caveats=caveats)
    exporter: Any = HTMLExporter
    body, _ = exporter(template_name="basic").from_notebook_node(notebook)
    return page(title, lead + Markup(body))
