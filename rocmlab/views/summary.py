"""A run in a sentence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rocmlab.investigation.analysis.separation import separation
from rocmlab.model.record import RunRecord, calls_among, is_captured, name_of, tally, unlike
from rocmlab.model.result import Result

EXAMPLE_LOG = "This log is a written example, not a recording."
MOST_NAMES = 3
MINOR = "no more than the call's narrowest dtype rounds anyway"
LONG_SEARCH = "does not finish MIOpen's kernel search"
_FAILS = {"wrong": "wrong", "error": "raised an error", "crash": "crashed", "timeout": "timed out"}


def micros(us: float) -> str:
    """Three digits, which is as many as the noise allows."""
    for limit, scale, unit in (999.5, 1, "µs"), (999.5e3, 1e3, "ms"):
        if us < limit:
            return f"{us / scale:.3g} {unit}"
    return f"{us / 1e6:.3g} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    return text.rstrip(".: ") + "."


def known_among(findings: Sequence[Result]) -> str:
    """How many of these are known faults, as a sentence with a space before it."""
    scopes = Counter(str(result.known) for result in findings if result.known)
    if not scopes:
        return ""
    known = scopes.total()
    upstream = all(result.known.sources for result in findings if result.known)
    how = next(iter(scopes)) if len(scopes) == 1 else "known upstream" if upstream else "known"
    if known == len(findings):
        return f" {'It is' if known == 1 else 'They are'} {how}."
    return f" {known:,} of them {'is' if known == 1 else 'are'} {how}."


def _nothing_found(results: Sequence[Result]) -> str:
    skipped = [result for result in results if result.verdict != "pass"]
    if not skipped:
        return "The case passes." if len(results) == 1 else f"All {len(results):,} cases pass."
    if len(results) == 1 and skipped[0].is_unjudged:
        whose = ", through an error in rocmlab" if skipped[0].is_own_error else ""
        return sentence(f"{skipped[0].case.label()} was not judged{whose}: {skipped[0].message}")
    why = next((result.message for result in skipped if not result.is_unjudged), "")
    return f"Nothing found in {count(len(results), 'case')}: {tally(results)}. {why}".strip()


def _have(minor: Sequence[Result]) -> str:
    return "has a minor error" if len(minor) == 1 else "have minor errors"


def _only_minor(minor: Sequence[Result], total: int) -> str:
    which = f"{len(minor):,} of {total:,} cases" if total > 1 else minor[0].case.label()
    return f"Nothing serious was found. {which} {_have(minor)}: {MINOR}.{known_among(minor)}"


def _where(serious: Sequence[Result], results: Sequence[Result]) -> str:
    first = serious[0]
    if unlike(results) and len(serious) > 1:
        names = [name for name, _ in Counter(name_of(result.case) for result in serious).most_common()]
        more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
        return f"They are in {', '.join(names[:MOST_NAMES])}{more}."
    if unlike(results) or "count" in first.details:  # a workload's cases too differ in everything
        return sentence(f"{'' if len(serious) == 1 else 'First: '}{first.case.label()}: {first.message}")
    return separation(results)


def _serious(serious: Sequence[Result], minor: Sequence[Result], results: Sequence[Result]) -> str:
    first = serious[0]
    kind = _FAILS[first.verdict] if len({result.verdict for result in serious}) == 1 else ""
    what = kind or f"failed ({tally(serious)})"
    if kind == "wrong":
        what = f"{'is' if len(serious) == 1 else 'are'} {'seriously ' if minor else ''}wrong"
    if len(results) == 1:
        return sentence(f"{first.case.label()} {what}: {first.message}") + known_among(serious)
    said = (
        f"{len(serious):,} of {len(results):,} cases {what}.{known_among(serious)} {_where(serious, results)}"
    )
    return said.strip()


def script_ending(result: Result) -> str:
    """Of a captured script."""
    return sentence(f"{name_of(result.case)} {result.message}")


def headline_parts(results: Sequence[Result]) -> tuple[str, str]:
    """What matters most, and the rest: minor findings beside serious ones, and what was not checked."""
    if not results:
        return "Nothing was checked: no case has run.", ""
    for failed in filter(is_captured, results):
        calls = calls_among(results)
        said = headline(calls) if any(call.is_finding for call in calls) else f"{tally(calls)}."
        return script_ending(failed), f"Of its calls: {said}" if calls else ""
    serious, minor = [r for r in results if r.is_serious], [r for r in results if r.is_minor]
    rest = []
    if serious:
        lead = _serious(serious, minor, results)
        if minor:
            rest.append(f"{len(minor):,} more {_have(minor)}.{known_among(minor)}")
    else:
        lead = _only_minor(minor, len(results)) if minor else _nothing_found(results)
    if (serious or minor) and (unchecked := tally([r for r in results if r.verdict == "unsupported"])):
        rest.append(f"Of the rest: {unchecked}.")
    if len(results) > 1 and (own := sum(result.is_own_error for result in results)):
        rest.append(f"rocmlab's own code failed on {count(own, 'case')}.")
    return lead, " ".join(rest)


def headline(results: Sequence[Result]) -> str:
    """Of these results alone. A run is told by `verdict`."""
    return " ".join(filter(None, headline_parts(results)))


def qualified(run: RunRecord, said: str) -> str:
    """What was `said` of a run's results, as it holds for the run: those of a part never read as a pass."""
    if (
        (run.left_out or run.gaps)
        and not run.findings
        and any(result.verdict == "pass" for result in run.results)
    ):
        said = f"Nothing was found in {count(len(run.results), 'case')} ({tally(run.results)})."
    if not run.missing:
        gaps = f"Incomplete: {'; '.join(run.gaps)}." if run.gaps and not run.serious else ""
        return " ".join(filter(None, (said, gaps, run.left_out)))
    planned = count(len(run.results) + run.missing, "case")
    gap = f"Incomplete: {len(run.results):,} of {planned} checked."
    if run.findings:
        return f"{said} {gap}" if run.serious else f"{gap} {said}"
    return f"{gap} Nothing was found so far." if run.results else gap


def verdict(run: RunRecord) -> str:
    return qualified(run, headline(run.results))
