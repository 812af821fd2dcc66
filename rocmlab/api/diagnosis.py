"""`rocmlab.diagnose`: from a log to its cause."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from rocmlab.api.sources import readable
from rocmlab.diagnosis import examples
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import SHELLS
from rocmlab.diagnosis.matching import diagnose_log
from rocmlab.diagnosis.reader import Source
from rocmlab.model.errors import LabError, unknown
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.progress import working

if TYPE_CHECKING:
    from rocmlab.lab.paste_box import PasteBox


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
        from rocmlab.lab.paste_box import PasteBox

        return PasteBox(shell or "")
    else:
        source = readable(source)
        name = os.fspath(source) if isinstance(source, os.PathLike) else ""
    with working("Reading the log"):
        found = diagnose_log(source, Facts(shell=shell))
    return LogDiagnosis.of(replace(found, source=name), example=bool(example))
