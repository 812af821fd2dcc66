"""The box to paste a log into, which `rocmlab.diagnose()` gives."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

from markupsafe import Markup

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.matching import diagnose_log
from rocmlab.diagnosis.reader import CHUNK, IN_MEMORY, MAX_BYTES, too_large
from rocmlab.engine.stop import Stop
from rocmlab.lab.log_field import LogField, Slice
from rocmlab.lab.task import Task
from rocmlab.lab.task_screen import TaskScreen
from rocmlab.model.errors import LabError
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.view import View


class _Followed(io.RawIOBase):
    """A file that tells how far it has been read."""

    def __init__(self, file: IO[bytes], reached: Callable[[int], None]) -> None:
        self._file, self._reached = file, reached

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._reached(self._file.tell())
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class PasteBox(Task[LogDiagnosis]):
    absent = "The paste box works in a running notebook."

    def __init__(self, shell: str = "", changed: Callable[[], None] | None = None) -> None:
        self._upload: IO[bytes] | None = None
        self.field = LogField(shell, self._receive)
        self.screen = TaskScreen(self.field, stop=self.stop)
        super().__init__(changed)

    @property
    def diagnosis(self) -> LogDiagnosis | None:
        """That of the last log that it was given."""
        return self.outcome

    def _receive(self, part: Slice) -> bool:
        """Whether more of this log is wanted."""
        if part.start == 0:
            self.clear()
            if not (part.size or part.name):
                return False
            self._upload = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
            self.screen.begin("Reading")
        if (upload := self._upload) is None:
            return False
        try:
            if part.size > MAX_BYTES:
                raise too_large(part.name or "the text", MAX_BYTES)
            upload.write(part.data)
        except (LabError, OSError) as error:
            self.clear(problem=str(error))
            return False
        if upload.tell() < part.size:
            self.screen.say("Reading", "", upload.tell(), part.size)
            return True
        self._upload = None
        self._begin("Looking for the cause", lambda stop: self._diagnose(upload, part, stop))
        return False

    def _diagnose(self, upload: IO[bytes], last: Slice, stop: Stop) -> LogDiagnosis:
        def reached(position: int) -> None:
            stop.check()
            self._say("Looking for the cause", "", position, last.size)

        with upload:
            upload.seek(0)
            log = io.BufferedReader(_Followed(upload, reached), CHUNK)
            found = diagnose_log(log, Facts(shell=last.shell or None))
        return LogDiagnosis.of(replace(found, source=last.name))

    def clear(self, said: str = "", problem: str = "") -> None:
        if self._upload is not None:
            self._upload.close()
        self._upload = None
        super().clear(said, problem)

    def view(self) -> View:
        return self.shown or View(
            "No log was pasted.", (Markup('<p class="rl-dim">{}</p>').format(self.absent),)
        )

    def __repr__(self) -> str:
        return f"<Paste box: {self.view().headline}>"
