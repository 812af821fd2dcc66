"""A box to paste a log into, or drop its file on. ipywidgets' own upload fails above 10 MiB."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from typing import IO, Any

import anywidget
import traitlets
from markupsafe import Markup

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.matching import diagnose_log
from rocmlab.diagnosis.reader import IN_MEMORY, MAX_BYTES, too_large
from rocmlab.model.errors import LabError
from rocmlab.views.diagnosis import LogDiagnosis, diagnosis_html
from rocmlab.views.view import TEMPLATES, View, boxed, render, style

_IDLE = "The paste box works in a running notebook."


class _Widget(anywidget.AnyWidget):
    _esm = (TEMPLATES / "paste_box.js").read_text(encoding="utf-8")
    form = traitlets.Unicode().tag(sync=True)
    shell = traitlets.Unicode().tag(sync=True)
    result = traitlets.Unicode().tag(sync=True)


class PasteBox:
    """`diagnosis` is that of the last log that it was given, or None."""

    def __init__(self, shell: str = "") -> None:
        self.diagnosis: LogDiagnosis | None = None
        self._upload: IO[bytes] | None = None
        self._upload_id: object = None
        self._widget = _Widget(form=str(style() + boxed(render("paste_box.html"))), shell=shell)
        self._widget.on_msg(self._receive)

    def _receive(self, _: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if message["start"] == 0:
            self._discard()
            self._upload, self._upload_id = tempfile.SpooledTemporaryFile(IN_MEMORY), message["id"]  # noqa: SIM115
        if self._upload is None or message["id"] != self._upload_id:
            return  # a slice of a log that a newer one has replaced
        self.diagnosis = None
        try:
            if message["size"] > MAX_BYTES:
                raise too_large(message["name"] or "the text", MAX_BYTES)
            self._upload.write(b"".join(buffers))
            if self._upload.tell() < message["size"]:
                self._widget.send({"id": message["id"], "next": self._upload.tell()})
                return
            html = self._diagnose(self._upload, message) if message["size"] or message["name"] else Markup()
        except (LabError, OSError) as error:
            html = Markup('<div class="rl-banner rl-bad"><strong>Not read:</strong> {}</div>').format(error)
        self._discard()
        self._widget.result = str(html)
        self._widget.send({"id": message["id"]})

    def _diagnose(self, upload: IO[bytes], message: dict[str, Any]) -> Markup:
        upload.seek(0)
        found = diagnose_log(upload, Facts(shell=message["shell"] or None))
        self.diagnosis = LogDiagnosis.of(replace(found, source=message["name"]))
        return diagnosis_html(self.diagnosis)

    def _discard(self) -> None:
        if self._upload is not None:
            self._upload.close()
        self._upload = None

    def view(self) -> View:
        if self.diagnosis is None:
            return View("No log was pasted.", (Markup('<p class="rl-dim">{}</p>').format(_IDLE),))
        return self.diagnosis.view()

    def __repr__(self) -> str:
        return f"<Paste box: {self.view().headline}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        show: Any = display
        widget = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        show({"text/plain": _IDLE, "application/vnd.jupyter.widget-view+json": widget}, raw=True)
