"""A run in a sentence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rocmlab.investigation.analysis.separation import what_decides
from rocmlab.model.record import RunRecord, are_different_calls, calls_among, is_captured, name_of, tally
from rocmlab.model.result import Result
from rocmlab.views.phrases import as_sentence, count

MOST_NAMES = 3
MINOR = "no more than the call's narrowest dtype rounds anyway"
LONG_SEARCH = "does not finish MIOpen's kernel search"
_FAILURE_VERBS = {"error": "raised an error", "crash": "crashed", "timeout": "timed out"}


def run_headline(run: RunRecord) -> str:
    """Return all that must be said of a run: what its results show, and what it left unchecked."""
    return with_gaps(run, headline(run.results))


def headline(results: Sequence[Result]) -> str:
    """Return what these results show. A whole run may have gaps too, which `run_headline` adds."""
    return " ".join(filter(None, headline_parts(results)))


def headline_parts(results: Sequence[Result]) -> tuple[str, str]:
    """Return what matters most, and the rest: minor findings beside serious ones, and the unchecked."""
    if not results:
        return "Nothing was checked: no case has run.", ""
    if failed_script := next(filter(is_captured, results), None):
        return script_ending(failed_script), _about_calls(calls_among(results))
    serious = [result for result in results if result.is_serious]
    minor = [result for result in results if result.is_minor]
    rest = []
    if serious:
        lead = _serious_findings(serious, minor, results)
        if minor:
            rest.append(f"{len(minor):,} more {_have_minor_errors(minor)}.{known_among(minor)}")
    elif minor:
        lead = _only_minor_findings(minor, len(results))
    else:
        lead = _nothing_found(results)
    unsupported = [result for result in results if result.verdict == "unsupported"]
    if (serious or minor) and unsupported:
        rest.append(f"Of the rest: {tally(unsupported)}.")
    own_errors = sum(result.is_own_error for result in results)
    if len(results) > 1 and own_errors:
        rest.append(f"rocmlab's own code failed on {count(own_errors, 'case')}.")
    return lead, " ".join(rest)


def with_gaps(run: RunRecord, about_results: str) -> str:
    """Return a sentence about a run's results as it holds for the run: a part never reads as a pass."""
    has_passes = any(result.verdict == "pass" for result in run.results)
    if (run.left_out or run.gaps) and has_passes and not run.findings:
        about_results = f"Nothing was found in {count(len(run.results), 'case')} ({tally(run.results)})."
    if not run.missing:
        gaps = f"Incomplete: {'; '.join(run.gaps)}." if run.gaps and not run.serious else ""
        return " ".join(filter(None, (about_results, gaps, run.left_out)))
    planned = count(len(run.results) + run.missing, "case")
    gap = f"Incomplete: {len(run.results):,} of {planned} checked."
    if run.serious:
        return f"{about_results} {gap}"
    if run.findings:
        return f"{gap} {about_results}"
    return f"{gap} Nothing was found so far." if run.results else gap


def script_ending(result: Result) -> str:
    """Return a sentence that says how a captured script ended."""
    return as_sentence(f"{name_of(result.case)} {result.message}")


def known_among(findings: Sequence[Result]) -> str:
    """Return how many of these are known faults, as a sentence with a space before it, or nothing."""
    known = [result.known for result in findings if result.known]
    if not known:
        return ""
    if len(set(map(str, known))) == 1:
        how = str(known[0])
    elif all(fault.sources for fault in known):
        how = "known upstream"
    else:
        how = "known"
    if len(known) == len(findings):
        return f" {'It is' if len(known) == 1 else 'They are'} {how}."
    return f" {len(known):,} of them {'is' if len(known) == 1 else 'are'} {how}."


def _about_calls(calls: Sequence[Result]) -> str:
    """Return what follows the sentence about a captured script that failed."""
    if not calls:
        return ""
    if any(call.is_finding for call in calls):
        return f"Of its calls: {headline(calls)}"
    return f"Of its calls: {tally(calls)}."


def _nothing_found(results: Sequence[Result]) -> str:
    skipped = [result for result in results if result.verdict != "pass"]
    if not skipped:
        return "The case passes." if len(results) == 1 else f"All {len(results):,} cases pass."
    if len(results) == 1 and skipped[0].is_unjudged:
        whose = ", through an error in rocmlab" if skipped[0].is_own_error else ""
        return as_sentence(f"{skipped[0].case.label()} was not judged{whose}: {skipped[0].message}")
    why = next((result.message for result in skipped if not result.is_unjudged), "")
    return f"Nothing found in {count(len(results), 'case')}: {tally(results)}. {why}".strip()


def _have_minor_errors(minor: Sequence[Result]) -> str:
    return "has a minor error" if len(minor) == 1 else "have minor errors"


def _only_minor_findings(minor: Sequence[Result], total: int) -> str:
    which = f"{len(minor):,} of {total:,} cases" if total > 1 else minor[0].case.label()
    return f"Nothing serious was found. {which} {_have_minor_errors(minor)}: {MINOR}.{known_among(minor)}"


def _where_they_are(serious: Sequence[Result], results: Sequence[Result]) -> str:
    """Return what tells the serious findings from the other results."""
    first = serious[0]
    if are_different_calls(results) and len(serious) > 1:
        names = [name for name, _ in Counter(name_of(result.case) for result in serious).most_common()]
        more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
        return f"They are in {', '.join(names[:MOST_NAMES])}{more}."
    if (
        are_different_calls(results) or "count" in first.details
    ):  # a workload's cases also differ in everything
        return as_sentence(f"{'' if len(serious) == 1 else 'First: '}{first.case.label()}: {first.message}")
    return what_decides(results)


def _how_they_fail(serious: Sequence[Result], beside_minor: bool) -> str:
    verdicts = {result.verdict for result in serious}
    if len(verdicts) > 1:
        return f"failed ({tally(serious)})"
    if verdicts == {"wrong"}:
        return f"{'is' if len(serious) == 1 else 'are'} {'seriously ' if beside_minor else ''}wrong"
    return _FAILURE_VERBS[serious[0].verdict]


def _serious_findings(serious: Sequence[Result], minor: Sequence[Result], results: Sequence[Result]) -> str:
    first, fail = serious[0], _how_they_fail(serious, bool(minor))
    if len(results) == 1:
        return as_sentence(f"{first.case.label()} {fail}: {first.message}") + known_among(serious)
    how_many = f"{len(serious):,} of {len(results):,} cases {fail}."
    return f"{how_many}{known_among(serious)} {_where_they_are(serious, results)}".strip()
