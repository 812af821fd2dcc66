"""`rocmlab.diagnose`: the diagnosis of a log, or with no log a box to paste one into.

It stands apart from the paste box, so that diagnosing a log imports no widgets.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocmlab.api import diagnose as api
from rocmlab.diagnosis.reader import Source
from rocmlab.views.diagnosis import LogDiagnosis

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
    if source is not None or example:
        return api.diagnose(source, example=example, shell=shell)

    from rocmlab.lab.paste_box import PasteBox

    api.require_known_shell(shell)
    return PasteBox(shell or "")
