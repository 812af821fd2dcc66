"""The known failures in what a case printed."""

from __future__ import annotations

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.diagnosis.result import Diagnosis
from rocmlab.model.machine import Machine
from rocmlab.model.record import is_captured
from rocmlab.model.result import Result


def diagnosis_of(result: Result, machine: Machine) -> Diagnosis | None:
    if result.verdict == "pass" or not result.log:
        return None
    # A captured script may have used a GPU that none of its calls got to, and a broken torch names no device.
    unknown = result.case.is_script and (not machine.torch or (is_captured(result) and machine.kind == "cpu"))
    diagnosis = diagnose_text(result.log, Facts() if unknown else Facts.from_machine(machine))
    return diagnosis if diagnosis.findings else None
