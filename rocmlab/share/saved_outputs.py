"""A saved notebook, made fit to leave the machine: each output in one harmless form, and without names."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode, from_dict

from rocmlab.privacy.redact import Redactor
from rocmlab.share.safe_html import cleaned
from rocmlab.share.transcript import transcript
from rocmlab.views.page import plot_html
from rocmlab.views.sharing import plain
from rocmlab.views.view import PLOTLY_MIME, WIDGET

SVG = "image/svg+xml"
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_HIDDEN_CELLS = {"papermill-error-cell-tag", "lab-only"}
_LEFT_OUT = '<p class="rl-dim">An interactive output is left out here.</p>'


def outputs_of(notebook: NotebookNode) -> Iterator[Any]:
    return (output for cell in notebook.cells for output in cell.get("outputs", ()))


def prose_html(source: str, attachments: Any = None) -> Markup:
    markdown: Any = MarkdownWithMath
    renderer: Any = IPythonRenderer
    # An attachment that is missing would raise.
    text = source if attachments else source.replace("attachment:", "")
    return cleaned(markdown(renderer(escape=False, attachments=attachments or {})).render(text), prose=True)


def _one_form(data: Any, ours: Any) -> dict[str, str]:
    """The richest form that a page can show. Empty if there is nothing to show."""
    if ours == {"kept": []}:  # a form that was never used
        return {}
    if PLOTLY_MIME in data:
        return {"text/html": plot_html(data[PLOTLY_MIME])}
    html = cleaned(data.get("text/html", "")) or prose_html(data.get("text/markdown", ""))
    if html or WIDGET in data:  # a widget's text is its repr
        return {"text/html": html} if html else {}
    for mime in data.keys() & {*PICTURES, SVG}:
        return {mime: data[mime]}
    if not ours and (
        "application/javascript" in data
        or "<iframe" in data.get("text/html", "")
        or "<script" in data.get("text/html", "")
    ):
        return {"text/html": _LEFT_OUT}
    if "application/json" in data:
        return {"text/plain": json.dumps(data["application/json"], indent=1, ensure_ascii=False)}
    text = "" if "text/html" in data else plain(data.get("text/latex") or data.get("text/plain", ""))
    return {"text/plain": text} if text.strip() else {}


def _tidied(outputs: list[Any]) -> Iterator[dict[str, Any]]:
    for output in outputs:
        if output.output_type == "stream":
            yield output
        elif output.output_type == "error":  # colour codes would split a name that is to be removed
            traceback = [plain("\n".join(output.traceback))]
            yield {
                **output,
                "ename": plain(output.ename),
                "evalue": plain(output.evalue),
                "traceback": traceback,
            }
        else:
            ours = output.get("metadata", {}).get("rocmlab")
            if data := _one_form(output.get("data", {}), ours):
                yield {
                    "output_type": "display_data",
                    "data": data,
                    "metadata": {"rocmlab": ours} if ours else {},
                }


def _joined(outputs: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for streams, group in groupby(outputs, lambda output: output["output_type"] == "stream"):
        if not streams:
            yield from group
            continue
        chunks = [(output["name"], output["text"]) for output in group]
        if text := transcript(chunks):
            name = "stdout" if all(name == "stdout" for name, _ in chunks) else "stderr"
            yield {"output_type": "stream", "name": name, "text": text}


def _redact(notebook: NotebookNode) -> Redactor:
    samples = [cell.source for cell in notebook.cells]
    for output in outputs_of(notebook):
        data = output.get("data", {})
        samples += [output.get("text", ""), output.get("evalue", ""), *output.get("traceback", ())]
        html = Markup(data.get("text/html") or data.get(SVG, ""))
        # Highlighting may put a name and the path that gives it away in different elements.
        samples += [data.get("text/plain", ""), html.unescape(), html.striptags()]
    summaries = (output.get("metadata", {}).get("rocmlab") or {} for output in outputs_of(notebook))
    views = (view for summary in summaries for view in summary.get("kept", [summary]))
    lines = [list(map(str, words)) for view in views for words in view.get("command_lines", ())]
    redactor = Redactor(*map(str, samples), command_lines=lines)
    for cell in notebook.cells:
        cell.source = redactor(cell.source)
    for output in outputs_of(notebook):
        for key in output.keys() & {"text", "evalue", "traceback", "metadata"}:
            output[key] = redactor.data(output[key])
        for mime, content in output.get("data", {}).items():
            if mime not in PICTURES:
                output.data[mime] = redactor(content) if mime == "text/plain" else str(redactor.html(content))
    return redactor


def shareable(saved: NotebookNode, name: str, redact: bool) -> tuple[NotebookNode, str]:
    """A copy of the notebook, and its name."""
    notebook = copy.deepcopy(saved)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [c for c in notebook.cells if _HIDDEN_CELLS.isdisjoint(c.metadata.get("tags", ()))]
    as_node: Any = from_dict
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = as_node(list(_joined(_tidied(cell.outputs))))
    return notebook, _redact(notebook)(name) if redact else name
