"""A failed check that a vendor's known method accounts for. It stays failed, and the method is named.

A result's `details["explained"]` has the method for each such check. data/faults.toml matches on it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Callable

from rocmlab.model.result import Check, Result
from rocmlab.ops.core.trial import Trial

ONE_PASS_VARIANCE, SPLIT_SUMS = "one-pass variance", "bfloat16 split sums"
NOTES = {
    ONE_PASS_VARIANCE: "MIOpen's formula for the variance, E[x^2] - mean^2, accounts for the error.",
    SPLIT_SUMS: "Adding the parts of a split sum in bfloat16, as MIOpen may, accounts for the error.",
}


def explain(
    trial: Trial, checks: Sequence[Check], cause: str, judged_as_so: Callable[[], Sequence[Check]]
) -> list[Check]:
    """The checks again. Failures that `cause` does not account for come first, and so tell the result."""
    if all(check.passed for check in checks) or any(check.form for check in checks):
        return list(checks)
    fitting = {check.name for check in judged_as_so() if check.passed}
    failed = {check.name for check in checks if not check.passed}
    trial.details["explained"] = explained = dict.fromkeys(sorted(failed & fitting), cause)
    if failed <= fitting:
        trial.notes.append(NOTES[cause])
        return list(checks)
    return sorted(checks, key=lambda check: check.name in explained)


def by_check(result: Result) -> Mapping[str, str]:
    found = result.details.get("explained")  # from a run file, perhaps a stranger's
    return found if isinstance(found, dict) else {}


def cause_of(result: Result | None) -> str:
    """The one that accounts for every failed check, if there is one."""
    found = {str(by_check(result).get(name, "")) for name in result.failed_checks} if result else set()
    return found.pop() if len(found) == 1 else ""
