"""Whether what was found fails a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rocmlab.model.errors import unknown
from rocmlab.model.result import Result

FAIL_ON = ("any", "serious")
OWN_ERROR = "rocmlab's own code failed on a case, which is therefore not judged; please report it"


class Found(NamedTuple):
    finding: bool = False
    minor: bool = False  # every finding is
    own_error: bool = False


def found_in(results: Sequence[Result], failed: bool = False) -> Found:
    """`failed` is for a serious failure that is no result, such as a captured script's."""
    serious = failed or any(result.is_serious for result in results)
    minor = not serious and any(result.is_minor for result in results)
    return Found(serious or minor, minor, any(result.is_own_error for result in results))


def parse_fail_on(given: object) -> str:
    word = str(given).strip().lower()
    if word not in FAIL_ON:
        raise unknown("kind of finding to fail on", given, FAIL_ON)
    return word


def exit_status(found: Found, fail_on: str = "any") -> int:
    """1 for a finding that counts; else 2 if rocmlab failed to judge through its own fault; else 0."""
    if found.finding and not (found.minor and fail_on == "serious"):
        return 1
    return 2 if found.own_error else 0
