"""`rocmlab.diagnose`: from a log to its cause."""

from __future__ import annotations

import io
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocmlab.diagnosis import examples
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import SHELLS
from rocmlab.diagnosis.matching import diagnose_log
from rocmlab.diagnosis.reader import Source
from rocmlab.model.errors import LabError, unknown
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.progress import working

if TYPE_CHECKING:
    from rocmlab.api.paste import PasteBox

_LONGEST_PATH = 4096
_FILE_NAME = re.compile(r"(?:[A-Za-z]:)?[^:\n]*\.(?:log|txt|out|err|gz|bz2|xz|ipynb)")


def diagnose(
    source: Source | None = None, *, example: str | None = None, shell: str | None = None
) -> LogDiagnosis | PasteBox:
    """Name the known ROCm failures in a log, best first, each with its evidence and fixes.

    `source` is the log's text, its bytes, its path or an open file. A string that is nothing but
    a file's name stands for that file, and the result says so. With no source, this returns a box
    to paste a log into. `example` names one of the shipped logs instead. `shell` is bash, powershell
    or cmd; by default it is read from the log.
    """
    if shell and shell not in SHELLS:
        raise unknown("shell", shell, SHELLS)
    if example and source is not None:
        raise LabError("give a log or an example, not both")
    if example:
        source, name = examples.example(example), f"the written example {example!r}, not a real log"
    elif source is None:
        from rocmlab.api.paste import PasteBox

        return PasteBox(shell or "")
    else:
        source = readable(source)
        name = os.fspath(source) if isinstance(source, os.PathLike) else ""
    with working("Reading the log"):
        found = diagnose_log(source, Facts(shell=shell))
    return LogDiagnosis.of(replace(found, source=name), example=bool(example))


def readable(source: Any) -> Source:
    if isinstance(source, str):
        return _named_file(source) or source
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if isinstance(source, io.TextIOBase):  # its bytes, since the encoding that it assumed may be wrong
        return source.buffer if hasattr(source, "buffer") else source.read()
    if not isinstance(source, os.PathLike) and not hasattr(source, "read"):
        raise LabError(f"a log is text, bytes, a path or an open file, not {type(source).__name__}")
    readable: Source = source
    return readable


def _named_file(text: str) -> Path | None:
    """Diagnosing a mistyped file name as if it were the log would report that all is well."""
    if len(text) > _LONGEST_PATH or "\n" in text or not text.strip():
        return None
    path = os.path.expanduser(text)  # noqa: PTH111  Path raises for "~someone", which may be text
    exists = os.path.exists(path)  # noqa: PTH110  and for a name that is too long
    return Path(path) if exists or (_FILE_NAME.fullmatch(text) and len(text.split()) <= 3) else None
