"""The known failures and the symptom in what a case printed."""

from __future__ import annotations

from functools import lru_cache

from rocmlab.diagnosis.diagnose import Diagnosis, diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.symptoms.symptom import Symptom
from rocmlab.model.machine import Machine
from rocmlab.model.record import is_captured
from rocmlab.model.result import Result

_diagnosed = lru_cache(maxsize=1)(diagnose_log)  # a view asks for both of one result


def diagnose_result(result: Result, machine: Machine) -> Diagnosis | None:
    if result.verdict == "pass" or not result.log:
        return None
    # A captured script may have used a GPU that none of its calls got to, and a broken torch names no device.
    machine_is_unknown = result.case.is_script and (
        not machine.torch or (is_captured(result) and machine.kind == "cpu")
    )
    return _diagnosed(result.log, Facts() if machine_is_unknown else Facts.from_machine(machine))


def diagnosis_of(result: Result, machine: Machine) -> Diagnosis | None:
    """Return the diagnosis of a failed result's log, or None if that names no cause."""
    diagnosis = diagnose_result(result, machine)
    return diagnosis if diagnosis and diagnosis.findings else None


def symptom_of(result: Result, machine: Machine) -> Symptom | None:
    """Return the kind of failure that a result's log shows, or None where its cause is certain."""
    diagnosis = diagnose_result(result, machine)
    return diagnosis.open_symptom if diagnosis else None
