"""What must be taken out of a run's text before it leaves the machine."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from rocmlab.engine.log import without_colour
from rocmlab.knowledge.variables import find_variable
from rocmlab.model.case import PROGRAM_AXES, Case
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord
from rocmlab.privacy.redact import Redactor

# XML cannot even escape most of these.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def without_control_codes(text: str) -> str:
    """Return text without colour codes, which would hide a name from redaction, or other control codes."""
    return _UNPRINTABLE.sub("\ufffd", re.sub(r"\r\n?", "\n", without_colour(text)))


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # a quote that is not closed
        return text.split()


def command_lines(cases: Iterable[Case]) -> tuple[tuple[str, ...], ...]:
    """Return what these cases' programs were given: arguments, a check, and unlisted variables."""
    lines: list[Sequence[str]] = []
    for case in cases:
        if case.is_script:
            lines += [_shell_words(str(case.get(name, ""))) for name in ("args", "check")]
            lines += [
                [f"{name}={value}"] for name, value in case.env.items() if value and not find_variable(name)
            ]
    return tuple(dict.fromkeys(tuple(line) for line in lines if line))


def command_lines_of(*runs: RunRecord) -> tuple[tuple[str, ...], ...]:
    """Return the `command_lines` of every program in these runs."""
    return command_lines(result.case for run in runs for result in (*run.results, run.ending) if result)


def redactor_for(run: RunRecord, *more_texts: str, arguments: Sequence[Sequence[str]] = ()) -> Redactor:
    """Return a redactor that has read all of a run: a name that one log gives away is removed from all."""
    texts = {*more_texts, *run.notes, *(machine.executable for machine in run.machines)}
    for env in (*(machine.env for machine in run.machines), *(result.case.env for result in run.results)):
        texts.update(f"{name}={value}" for name, value in env.items())
    for result in run.results:
        texts.update((result.log, result.message, *result.notes, Ending.of(result).stdout))
        texts.update(str(result.case.get(name, "")) for name in ("data", *PROGRAM_AXES))
    everything = without_control_codes("\n".join(sorted(texts)))
    return Redactor(everything, command_lines=(*command_lines_of(run), *arguments))
