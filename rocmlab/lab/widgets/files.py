"""Buttons that write a file into the notebook's folder, and then offer it for download."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import traitlets

from rocmlab.engine import filing
from rocmlab.lab.widgets.boxes import show_if
from rocmlab.lab.widgets.scripted import Scripted
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.views.view import View


class FileButton(Scripted):
    script = Path(__file__).with_name("files.js")
    words = traitlets.Dict().tag(sync=True)
    edition = traitlets.Int(0).tag(sync=True)  # a link to a file of an earlier one is withdrawn

    def __init__(self, name: str, about: str, write: Callable[[], Path], remark: str = "") -> None:
        super().__init__(words={"name": name, "about": about, "remark": remark})
        self._write = write
        self.on_msg(self._pressed)
        self.add_class("rl-holder")

    def renew(self, shown: object) -> None:
        """What it would write has changed."""
        self.edition += 1
        show_if(shown, self)

    def _pressed(self, *message: Any) -> None:
        try:
            path = self._write()
            self.send({"name": path.name, "folder": str(path.absolute().parent)}, [path.read_bytes()])
        except (LabError, OSError) as error:
            self.send({"problem": str(error)})


def share_button(shown: Callable[[], View]) -> FileButton:
    def write() -> Path:
        from rocmlab.views.page import view_page

        return filing.file("report.html", view_page(shown(), "Report", redact=True))

    about = "Write this result as one page that works offline. Nothing is uploaded."
    return FileButton("Share", about, write, "Names, home folders and tokens are removed.")


def save_button(name: str, words: str, shown: Callable[[], RunRecord]) -> FileButton:
    about = "Write a run file, for rocmlab.load, compare and report."
    return FileButton(words, about, lambda: filing.file_run(name, shown()))
