"""Preparing a run's text to leave the machine."""

from __future__ import annotations

import re

from rocmlab.engine.log import without_colour
from rocmlab.model.case import PROGRAM_AXES
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord
from rocmlab.views.redact import Redactor

EXAMPLE_LOG = "This log is a written example, not a recording."
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
)  # XML cannot even escape most


def plain(text: str) -> str:
    """Without colour codes, which would also hide a name from redaction, and other control characters."""
    return _UNPRINTABLE.sub("\ufffd", re.sub(r"\r\n?", "\n", without_colour(text)))


def redactor_for(run: RunRecord, *more: str) -> Redactor:
    """A name that one log gives away is then removed from all of them."""
    texts = {*more, *run.notes, *(machine.executable for machine in run.machines)}
    for env in (*(machine.env for machine in run.machines), *(result.case.env for result in run.results)):
        texts.update(f"{name}={value}" for name, value in env.items())
    for result in run.results:
        texts.update((result.log, result.message, *result.notes, Ending.of(result).stdout))
        texts.update(str(result.case.get(name, "")) for name in ("data", *PROGRAM_AXES))
    return Redactor(plain("\n".join(sorted(texts))))
