"""Preparing a run's text to leave the machine."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from rocmlab.engine.log import without_colour
from rocmlab.knowledge.variables import lookup
from rocmlab.model.case import PROGRAM_AXES, Case
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord
from rocmlab.privacy.redact import Redactor

EXAMPLE_LOG = "This log is a written example, not a recording."
# XML cannot even escape most.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def plain(text: str) -> str:
    """Without colour codes, which would also hide a name from redaction, and other control characters."""
    return _UNPRINTABLE.sub("\ufffd", re.sub(r"\r\n?", "\n", without_colour(text)))


def command_lines(cases: Iterable[Case]) -> tuple[tuple[str, ...], ...]:
    """Return what these cases' programs were given: arguments, a check, and unlisted variables."""
    lines: list[Sequence[str]] = []
    for case in (case for case in cases if case.is_script):
        for text in (str(case.get(name, "")) for name in ("args", "check")):
            try:
                lines.append(shlex.split(text))
            except ValueError:  # a quote that is not closed
                lines.append(text.split())
        lines += [[f"{name}={value}"] for name, value in case.env.items() if value and not lookup(name)]
    return tuple(dict.fromkeys(map(tuple, filter(None, lines))))


def command_lines_of(*runs: RunRecord) -> tuple[tuple[str, ...], ...]:
    return command_lines(result.case for run in runs for result in (*run.results, run.ending) if result)


def redactor_for(run: RunRecord, *more: str, arguments: Sequence[Sequence[str]] = ()) -> Redactor:
    """A name that one log gives away is then removed from all of them."""
    texts = {*more, *run.notes, *(machine.executable for machine in run.machines)}
    for env in (*(machine.env for machine in run.machines), *(result.case.env for result in run.results)):
        texts.update(f"{name}={value}" for name, value in env.items())
    for result in run.results:
        texts.update((result.log, result.message, *result.notes, Ending.of(result).stdout))
        texts.update(str(result.case.get(name, "")) for name in ("data", *PROGRAM_AXES))
    return Redactor(plain("\n".join(sorted(texts))), command_lines=(*command_lines_of(run), *arguments))
