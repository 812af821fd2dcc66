"""A saved notebook, made fit to leave the machine: each output in one harmless form, and without names."""

from __future__ import annotations

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode, from_dict

from rocmlab.privacy.redact import Redactor
from rocmlab.share.export_summary import view_summaries
from rocmlab.share.safe_html import safe_html
from rocmlab.views.page import plot_html
from rocmlab.views.redaction import without_control_codes
from rocmlab.views.view import PLOTLY_MIME, WIDGET

SVG = "image/svg+xml"
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_HIDING_TAGS = {"papermill-error-cell-tag", "lab-only"}  # a cell with one of these is left out
_LEFT_OUT = '<p class="rl-dim">An interactive output is left out here.</p>'


def shareable_copy(saved: NotebookNode, name: str, redact: bool) -> tuple[NotebookNode, str]:
    """Return a harmless copy of a notebook, and its name. With `redact`, both are without private text."""
    notebook = copy.deepcopy(saved)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [
        cell for cell in notebook.cells if _HIDING_TAGS.isdisjoint(cell.metadata.get("tags", ()))
    ]
    as_nodes: Any = from_dict
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = as_nodes(list(_with_streams_joined(_harmless_outputs(cell.outputs))))
    if not redact:
        return notebook, name
    redactor = _redactor_of(notebook)
    _redact(notebook, redactor)
    return notebook, redactor(name)


def outputs_of(notebook: NotebookNode) -> Iterator[Any]:
    return (output for cell in notebook.cells for output in cell.get("outputs", ()))


def own_metadata(output: Any) -> Any:
    """Return what rocmlab put in an output's metadata, or None if the output is not rocmlab's."""
    return output.get("metadata", {}).get("rocmlab")


def prose_html(source: str, attachments: Any = None) -> Markup:
    """Return Markdown as safe HTML. `attachments` are the pictures that its cell holds."""
    markdown: Any = MarkdownWithMath
    renderer: Any = IPythonRenderer
    if not attachments:  # one that is missing would raise
        source = source.replace("attachment:", "")
    html = markdown(renderer(escape=False, attachments=attachments or {})).render(source)
    return safe_html(html, prose=True)


# One form for each output


def _harmless_outputs(outputs: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield the outputs that show something, each in one safe form. Streams are left for the next step."""
    for output in outputs:
        if output.output_type == "stream":
            yield output
        elif output.output_type == "error":  # colour codes would split a name that is to be removed
            yield {
                **output,
                "ename": without_control_codes(output.ename),
                "evalue": without_control_codes(output.evalue),
                "traceback": [without_control_codes("\n".join(output.traceback))],
            }
        else:
            metadata = own_metadata(output)
            if data := _richest_form(output.get("data", {}), metadata):
                yield {
                    "output_type": "display_data",
                    "data": data,
                    "metadata": {"rocmlab": metadata} if metadata else {},
                }


def _richest_form(data: Any, metadata: Any) -> dict[str, str]:
    """Return the richest of an output's forms that a page can show, by its MIME type. Empty if there is none.

    `metadata` is rocmlab's own, if the output is.
    """
    if metadata == {"kept": []}:  # a widget that was never used
        return {}
    if PLOTLY_MIME in data:
        return {"text/html": plot_html(data[PLOTLY_MIME])}
    if html := safe_html(data.get("text/html", "")) or prose_html(data.get("text/markdown", "")):
        return {"text/html": html}
    if WIDGET in data:  # a widget's text is only its repr
        return {}
    for mime in (*PICTURES, SVG):
        if mime in data:
            return {mime: data[mime]}
    if not metadata and _is_interactive(data):
        return {"text/html": _LEFT_OUT}
    if "application/json" in data:
        return {"text/plain": json.dumps(data["application/json"], indent=1, ensure_ascii=False)}
    if "text/html" in data:  # it shows nothing, and its text only stands in for it
        return {}
    text = without_control_codes(data.get("text/latex") or data.get("text/plain", ""))
    return {"text/plain": text} if text.strip() else {}


def _is_interactive(data: Any) -> bool:
    html = data.get("text/html", "")
    return "application/javascript" in data or "<iframe" in html or "<script" in html


# What a program printed, as a terminal would have been left by it

_CURSOR_UP = "\x1b[A"  # tqdm draws an inner bar on the next line, and comes back with this
_CURSOR_MOVES = re.compile(r"(\n|\r|\x08+|\x1b\[A)")
_PROGRESS_BAR = re.compile(r"\d%\||\dit \[\d")


def _with_streams_joined(outputs: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the outputs, with each stretch of printed text as one."""
    for is_stream, group in groupby(outputs, lambda output: output["output_type"] == "stream"):
        if not is_stream:
            yield from group
            continue
        chunks = [(output["name"], output["text"]) for output in group]
        if text := transcript(chunks):
            name = "stdout" if all(name == "stdout" for name, _ in chunks) else "stderr"
            yield {"output_type": "stream", "name": name, "text": text}


def transcript(chunks: Iterable[tuple[str, str]]) -> str:
    """Return what a terminal would show after these chunks, each a stream's name and its text.

    Each stream has its own cursor, so a progress bar on one does not overwrite the other's lines.
    """
    streams: defaultdict[str, _StreamLines] = defaultdict(_StreamLines)
    clock = count(1)
    for name, text in chunks:
        stream = streams[name]
        # JupyterLab saves each drawing of a bar without the carriage return before it.
        if _PROGRESS_BAR.search(stream.current_line):
            stream.is_at_line_start = True
        for piece in filter(None, _CURSOR_MOVES.split(text)):
            stream.write(piece, next(clock))
    lines = sorted((when, line) for stream in streams.values() for when, line in stream.lines if when)
    return "\n".join(without_control_codes(line).rstrip() for _, line in lines).strip("\n")


@dataclass
class _StreamLines:
    """The lines of one stream, and its cursor."""

    # Each is when it was last written, or 0 if it never was, and its text.
    lines: list[tuple[int, str]] = field(default_factory=lambda: [(0, "")])
    row: int = 0
    is_at_line_start: bool = False  # so the next text replaces the line

    @property
    def current_line(self) -> str:
        return self.lines[self.row][1]

    def write(self, piece: str, now: int) -> None:
        """Apply one move of the cursor, or write text that has none."""
        when, line = self.lines[self.row]
        if piece == "\n":
            if self.row == len(self.lines) - 1:
                self.lines[self.row] = (when or now, line)
                self.lines.append((0, ""))
            self.row += 1
            self.is_at_line_start = True
        elif piece == _CURSOR_UP:
            self.row = max(self.row - 1, 0)
            self.is_at_line_start = True
        elif piece == "\r":
            self.is_at_line_start = True
        elif piece.startswith("\b"):
            self.lines[self.row] = (now, line[: -len(piece)])
        else:
            self.lines[self.row] = (now, piece if self.is_at_line_start else line + piece)
            self.is_at_line_start = False


# Redaction


def _redactor_of(notebook: NotebookNode) -> Redactor:
    """Return a redactor that knows the names in all of a notebook's text, and its programs' arguments."""
    samples = [cell.source for cell in notebook.cells]
    command_lines = []
    for output in outputs_of(notebook):
        data = output.get("data", {})
        samples += [output.get("text", ""), output.get("evalue", ""), *output.get("traceback", ())]
        html = Markup(data.get("text/html") or data.get(SVG, ""))
        # Highlighting may put a name and the path that gives it away in different elements.
        samples += [data.get("text/plain", ""), html.unescape(), html.striptags()]
        for summary in view_summaries(own_metadata(output) or {}):
            command_lines += [list(map(str, words)) for words in summary.get("command_lines", ())]
    return Redactor(*map(str, samples), command_lines=command_lines)


def _redact(notebook: NotebookNode, redactor: Redactor) -> None:
    """Remove private text from each source and output, in place. Pictures cannot be redacted."""
    for cell in notebook.cells:
        cell.source = redactor(cell.source)
    for output in outputs_of(notebook):
        for key in output.keys() & {"text", "evalue", "traceback", "metadata"}:
            output[key] = redactor.data(output[key])
        for mime, content in output.get("data", {}).items():
            if mime == "text/plain":
                output.data[mime] = redactor(content)
            elif mime not in PICTURES:
                output.data[mime] = str(redactor.html(content))
