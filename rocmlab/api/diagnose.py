"""From a log to its cause, for `rocmlab.diagnose`, the command and the paste box."""

from __future__ import annotations

import os
from dataclasses import replace

from rocmlab.diagnosis.advice import SHELLS
from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.reader import Source
from rocmlab.diagnosis.sources import as_log_source, example_log
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.progress import working


def require_known_shell(shell: str | None) -> None:
    """Raise unless rocmlab can write commands for `shell`. None leaves the choice to the log."""
    if shell and shell not in SHELLS:
        raise unknown_name("shell", shell, SHELLS)


def diagnose_named(log: Source, name: str, shell: str | None, is_example: bool = False) -> LogDiagnosis:
    """Diagnose a log that needs no more checking. `name` is what the result calls it, and may be empty."""
    diagnosis = diagnose_log(log, Facts(shell=shell))
    return LogDiagnosis.of(replace(diagnosis, source=name), example=is_example)


def diagnose(source: Source | None, *, example: str | None = None, shell: str | None = None) -> LogDiagnosis:
    """Name the known ROCm failures in `source`, or in the shipped log that `example` names."""
    require_known_shell(shell)
    if example and source is not None:
        raise LabError("give a log or an example, not both")
    if example:
        source, name = example_log(example), f"the written example {example!r}, not a real log"
    elif source is None:
        raise LabError("give a log or an example")
    else:
        source = as_log_source(source)
        name = os.fspath(source) if isinstance(source, os.PathLike) else ""
    with working("Reading the log"):
        return diagnose_named(source, name, shell, is_example=bool(example))
