"""The box to paste a log into, or drop its file on, which `rocmlab.diagnose()` gives.

The page sends the log in slices (paste_box.js), because ipywidgets' own upload fails above 10 MiB.
"""

from __future__ import annotations

import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import traitlets
from markupsafe import Markup

from rocmlab.api.diagnose import diagnose_named
from rocmlab.diagnosis.reader import CHUNK, IN_MEMORY, MAX_BYTES, too_large
from rocmlab.engine import activity
from rocmlab.engine.stop import Stop
from rocmlab.lab.task_pane import TaskPane, TaskScreen
from rocmlab.lab.widgets.parts import JavaScriptWidget
from rocmlab.model.errors import LabError
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.view import View

_UPLOADING, _DIAGNOSING = "Reading", "Looking for the cause"


class LogSlice(NamedTuple):
    """One message's worth of a log."""

    data: bytes
    start: int
    log_size: int
    file_name: str  # empty for pasted text
    shell: str  # that the user has chosen for the commands, if any


class LogField(JavaScriptWidget):
    """The text area and the file picker.

    `on_slice` gets each slice of the newest log, and returns whether it wants the next.
    """

    script = Path(__file__).with_suffix(".js")
    form = traitlets.Unicode().tag(sync=True)
    shell = traitlets.Unicode().tag(sync=True)

    def __init__(self, shell: str, on_slice: Callable[[LogSlice], bool]) -> None:
        super().__init__(form=Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), shell=shell)
        self._on_slice = on_slice
        self._newest_id = None
        self.on_msg(self._receive)

    def _receive(self, _: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if message["start"] == 0:
            self._newest_id = message["id"]
        if message["id"] != self._newest_id:
            return
        part = LogSlice(
            b"".join(buffers), message["start"], message["size"], message["name"], message["shell"]
        )
        if self._on_slice(part):
            self.send({"id": self._newest_id, "next": part.start + len(part.data)})


class _FileWithProgress(io.RawIOBase):
    """A file that reports how far it has been read, and raises Stopped once a stop is requested."""

    def __init__(self, file: IO[bytes], size: int, stop: Stop) -> None:
        self._file, self._size, self._stop = file, size, stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._stop.check()
        activity.step(_DIAGNOSING, done=self._file.tell(), total=self._size)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _diagnose_upload(upload: IO[bytes], last: LogSlice, stop: Stop) -> LogDiagnosis:
    """Diagnose a log that has arrived whole, and close its file."""
    with upload:
        upload.seek(0)
        log = io.BufferedReader(_FileWithProgress(upload, last.log_size, stop), CHUNK)
        return diagnose_named(log, last.file_name, last.shell or None)


class PasteBox(TaskPane[LogDiagnosis]):
    """A box that diagnoses each log that it is given. `diagnosis` holds the last result."""

    placeholder = "The paste box works in a running notebook."

    def __init__(self, shell: str = "", on_change: Callable[[], None] | None = None) -> None:
        self._upload: IO[bytes] | None = None  # the log that is still arriving
        self.field = LogField(shell, self._take_slice)
        super().__init__(TaskScreen(self.field, on_stop=self.stop), on_change)

    @property
    def diagnosis(self) -> LogDiagnosis | None:
        """The diagnosis of the last log that the box was given."""
        return self.answer

    def _take_slice(self, part: LogSlice) -> bool:
        """Store a slice, and start the diagnosis after the last. Return whether more is wanted."""
        if part.start == 0:
            self.clear()
            if not (part.log_size or part.file_name):  # the text was deleted
                return False
            self._upload = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
            self.screen.begin(_UPLOADING)
        upload = self._upload
        if upload is None:  # Stop was pressed
            return False
        try:
            if part.log_size > MAX_BYTES:
                raise too_large(part.file_name or "the text", MAX_BYTES)
            upload.write(part.data)
        except (LabError, OSError) as error:
            self.clear(problem=str(error))
            return False
        if upload.tell() < part.log_size:
            self.screen.status.show_progress(_UPLOADING, upload.tell(), part.log_size)
            return True
        self._upload = None
        self._begin(_DIAGNOSING, partial(_diagnose_upload, upload, part))
        return False

    def clear(self, ending: str = "", problem: str = "") -> None:
        """Drop a log that is still arriving, as well as the work and its answer."""
        if self._upload is not None:
            self._upload.close()
        self._upload = None
        super().clear(ending, problem)

    def view(self) -> View:
        """Return the last diagnosis's view. An unused box has no finding, and passes `rocmlab.gate`."""
        if self.answer_view:
            return self.answer_view
        return View("No log was pasted.", (Markup('<p class="rl-dim">{}</p>').format(self.placeholder),))

    def __repr__(self) -> str:
        return f"<Paste box: {self.view().headline}>"
