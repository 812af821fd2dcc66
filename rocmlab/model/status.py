"""The overall status of a run, or of any other result. Every banner, report and exit code reads it here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rocmlab.model.errors import unknown_name
from rocmlab.model.result import NOT_RUN, Result

FAIL_ON = ("any", "serious")
OWN_ERROR = "rocmlab's own code failed on a case, which is therefore not judged; please report it"
NOTHING_CHECKED = "nothing was checked"


@dataclass(frozen=True)
class Status:
    """Whether a job found anything, and whether it did all that it was asked to."""

    finding: bool = False
    minor: bool = False  # every finding is minor
    gaps: tuple[str, ...] = ()  # why the job was not done, each as a clause
    # Something got no verdict: the build does not offer the call, the judge has no method for it, or it was
    # not asked for. That is no pass, but it fails no job, since running again cannot help.
    skipped: bool = False

    @property
    def state(self) -> str:
        """The status in one word: pass, minor, serious or incomplete."""
        if self.finding and not self.minor:
            return "serious"
        if self.gaps:
            return "incomplete"
        if self.finding:
            return "minor"
        return "incomplete" if self.skipped else "pass"

    @property
    def tone(self) -> str:
        """The class in base.css that colours a banner with this status."""
        unfinished = "warn" if self.gaps else "plain"
        return {"pass": "good", "minor": "minor", "serious": "bad", "incomplete": unfinished}[self.state]

    @property
    def complaint(self) -> str:
        """The line that goes with exit status 2."""
        return f"incomplete: {'; '.join(self.gaps)}"

    def exit_status(self, fail_on: str = "any") -> int:
        """Return 1 for a finding that counts; else 2 if the job was not done; else 0."""
        if self.finding and not (self.minor and fail_on == "serious"):
            return 1
        return 2 if self.gaps else 0


def status_of(results: Sequence[Result], missing: int = 0, partial: bool = False) -> Status:
    """Return the status of a set of results.

    `missing` is how many more were planned. `partial` says that they cover only part of a program.
    """
    serious = any(result.is_serious for result in results)
    minor = not serious and any(result.is_minor for result in results)
    gaps = []
    if missing:
        planned = len(results) + missing
        gaps.append(f"{missing:,} of {planned:,} planned cases {'has' if missing == 1 else 'have'} no result")
    if any(result.is_own_error for result in results):
        gaps.append(OWN_ERROR)
    if not gaps and all(result.is_unjudged or result.details.get(NOT_RUN) for result in results):
        gaps.append(NOTHING_CHECKED)
    skipped = partial or any(result.verdict == "unsupported" for result in results)
    return Status(serious or minor, minor, tuple(gaps), skipped)


def parse_fail_on(given: object) -> str:
    """Read which findings fail a job: one of FAIL_ON."""
    word = str(given).strip().lower()
    if word not in FAIL_ON:
        raise unknown_name("kind of finding to fail on", given, FAIL_ON)
    return word
